"""The ranks that share a loader. They talk on the host, so that no step waits for the device."""

import functools
import pickle
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from torch_xla_ext._compat import loader as compat
from torch_xla_ext._errors import (
    CollectiveError,
    CollectiveMismatchError,
    name_ranks,
    ranks_by_text,
)
from torch_xla_ext.backend import creation, rendezvous
from torch_xla_ext.backend.registration import NAME

T = TypeVar("T")

_FRAME_BYTES = 256
_LENGTH_BYTES = 8


@functools.cache
def _group_beside(default: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """An xlax group of all ranks, for a program whose default group is another one, or missing."""
    if default is not None:
        return dist.new_group(backend=NAME, timeout=compat.timeout_of(default))
    # torch does not learn of this group, so the program can still create a default one.
    timeout = dist.default_pg_timeout
    store, rank, size = rendezvous.rendezvous(dist.rendezvous, "env://", -1, -1, timeout)
    settings = types.SimpleNamespace(
        store=dist.PrefixStore("loader", store),
        group_rank=rank,
        group_size=size,
        global_ranks_in_group=list(range(size)),
        group_id="loader",
        timeout=timeout,
    )
    return creation.create_group(settings, None)


def _padded(data: bytes, size: int) -> torch.Tensor:
    return torch.frombuffer(bytearray(data[:size].ljust(size, b"\0")), dtype=torch.uint8)


class Team:
    """Only the thread that iterates over the loader may use it.

    It sends pickles in CPU tensors. The object collectives take the device route, where each
    step's message would queue behind the last step's program and keep the host from tracing ahead.
    """

    def __init__(self) -> None:
        self.rank, self.size = self.group.rank(), self.group.size()

    @property
    def group(self) -> dist.ProcessGroup:
        default = dist.group.WORLD
        if isinstance(default, creation.ProcessGroupXlax):
            return default
        return _group_beside(default)

    def _all_gather(self, data: bytes, size: int) -> list[bytes]:
        rows = torch.empty(self.size, size, dtype=torch.uint8, device="cpu")
        dist.all_gather_into_tensor(rows.view(-1), _padded(data, size), self.group)
        return [row.tobytes() for row in rows.numpy()]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value. Small ones take one round."""
        if self.size == 1:
            return [value]
        data = pickle.dumps(value)
        data = (_LENGTH_BYTES + len(data)).to_bytes(_LENGTH_BYTES) + data
        rows = self._all_gather(data, _FRAME_BYTES)
        if (longest := max(int.from_bytes(row[:_LENGTH_BYTES]) for row in rows)) > _FRAME_BYTES:
            rows = self._all_gather(data, longest)
        return [pickle.loads(row[_LENGTH_BYTES:]) for row in rows]

    def broadcast(self, value: Any, root: int) -> Any:
        data = pickle.dumps(value) if self.rank == root else b""
        buffer = _padded(data, max(self.exchange(len(data))))
        dist.broadcast(buffer, group=self.group, group_src=root)
        return value if self.rank == root else pickle.loads(buffer.numpy().data)

    def report(self, work: Callable[[], tuple[T, Any]]) -> tuple[T, list[Any]]:
        """`work` gives a result and a note. Returns the result and all ranks' notes.

        If it fails on a rank, that rank raises its error and the others a CollectiveError.
        """
        try:
            result, note = work()
        except CollectiveError:
            raise
        except Exception as error:
            self.exchange((f"{type(error).__name__}: {error}", None))
            raise
        outcomes = self.exchange((None, note))
        if failed := [rank for rank, (reason, _) in enumerate(outcomes) if reason]:
            raise CollectiveError(
                f"ShardedDeviceLoader failed on {name_ranks(failed)}: {outcomes[failed[0]][0]}",
                failed,
            )
        return result, [note for _, note in outcomes]

    def attempt(self, work: Callable[[], T]) -> T:
        return self.report(lambda: (work(), None))[0]

    def require_equal(self, notes: Sequence[Any], what: str, advice: str) -> None:
        ranks_by_note = ranks_by_text(enumerate(map(str, notes)))
        if len(ranks_by_note) > 1:
            usual = max(ranks_by_note.values(), key=len)
            lines = [f"  {name_ranks(ranks)}: {note}" for note, ranks in ranks_by_note.items()]
            raise CollectiveMismatchError(
                "\n".join([f"The ranks disagree on {what}", *lines, advice]),
                set(range(self.size)) - set(usual),
            )
