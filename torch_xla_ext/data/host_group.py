"""The ranks that share a loader. They talk on the host, so that no step waits for the device."""

import datetime
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.backend import NAME, rendezvous
from torch_xla_ext.backend.object_transport import Move, ObjectTransport
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.errors import CollectiveError, CollectiveMismatchError, name_ranks, ranks_by_text
from torch_xla_ext.patches import registration
from torch_xla_ext.transport.routing import Route

T = TypeVar("T")

_HOST = Route("on the device, each step's message would wait for the last step's program")


def _timeout_of(group: Any) -> datetime.timedelta:
    """torch_xla's group keeps it in an attribute, and torch's own in their backends' options."""
    options = (getattr(backend, "options", None) for backend in c10d.backends_of(group))
    found = [getattr(group, "timeout", None), *(getattr(x, "_timeout", None) for x in options)]
    return next(filter(None, found), dist.default_pg_timeout)


@functools.cache
def _group_beside(default: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """An xlax group of all ranks, for a program whose default group is another one, or missing."""
    if default is not None:
        return dist.new_group(backend=NAME, timeout=_timeout_of(default))
    # torch does not learn of this group, so the program can still create a default one.
    timeout = dist.default_pg_timeout
    store, rank, size = rendezvous.rendezvous("env://", -1, -1, timeout)
    settings = types.SimpleNamespace(
        store=dist.PrefixStore("loader", store),
        group_rank=rank,
        group_size=size,
        global_ranks_in_group=list(range(size)),
        group_id="loader",
        timeout=timeout,
    )
    return registration.create_group(settings, None)


class HostGroup:
    """Only the thread that iterates over the loader may use it."""

    def __init__(self) -> None:
        self.rank, self.size = self.process_group.rank(), self.process_group.size()

    @property
    def process_group(self) -> Any:
        default = dist.group.WORLD
        return default if isinstance(default, ProcessGroupXlax) else _group_beside(default)

    def _move(self, detail: str, move: Move) -> list[Any]:
        engine = self.process_group.engine
        return ObjectTransport(engine, "ShardedDeviceLoader", detail, _HOST).run(move, sys.maxsize)

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value."""
        if self.size == 1:
            return [value]
        return self._move("", lambda exchange: exchange.gather_object(value, None))

    def broadcast(self, value: Any, root: int) -> Any:
        got = self._move(f"src={root}", lambda exchange: exchange.broadcast_object(value, root))
        return value if self.rank == root else got[0]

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
