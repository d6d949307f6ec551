"""The ranks that share a loader. They talk on the host, so that no step waits for the device."""

import datetime
import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.backend import lifecycle, rendezvous
from torch_xla_ext.backend.object_transport import Move, ObjectTransport
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.errors import CollectiveError, CollectiveMismatchError, name_ranks, ranks_by_text
from torch_xla_ext.options import NAME
from torch_xla_ext.transport.routing import Route

T = TypeVar("T")

_HOST = Route("on the device, each step's message would wait for the last step's program")


class DisagreementError(CollectiveMismatchError, ValueError):
    """The ranks gave the loader different data or arguments."""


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
    return lifecycle.create_group(settings, None)


def _require_xlax(group: Any) -> None:
    if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError(
            "ShardedDeviceLoader expected a group that this rank is in, got one that it is not in; "
            "pass each rank its own data-parallel group."
        )
    if not isinstance(group, ProcessGroupXlax):
        raise TypeError(
            f"ShardedDeviceLoader expected an xlax process group, got {type(group).__name__}; pass "
            'dist.new_group(ranks, backend="xlax"), or mesh.get_group(name) of a DeviceMesh.'
        )


class HostGroup:
    """Only the thread that iterates over the loader may use it.

    `rank` and roots count within the group. `ranks` has the global ranks, which errors name.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        self._given = None if group is dist.group.WORLD else group
        if self._given is not None:
            _require_xlax(self._given)
        self.rank, self.size = self.process_group.rank(), self.process_group.size()
        self.ranks: Sequence[int] = self.process_group.engine.members.ranks
        self.is_subgroup = self._given is not None and self.size < dist.get_world_size()

    @property
    def process_group(self) -> Any:
        if self._given is not None:
            return self._given
        default = dist.group.WORLD
        return default if isinstance(default, ProcessGroupXlax) else _group_beside(default)

    def _move(self, detail: str, move: Move) -> list[Any]:
        engine = self.process_group.engine
        return ObjectTransport(engine, "ShardedDeviceLoader", detail, _HOST).run(move, sys.maxsize)

    def broadcast(self, value: Any, root: int) -> Any:
        got = self._move(f"src={root}", lambda exchange: exchange.broadcast_object(value, root))
        return value if self.rank == root else got[0]

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value."""
        return [value] if self.size == 1 else self._move("", lambda x: x.gather_object(value, None))

    def report(self, work: Callable[[], T], note: Callable[[T], Any]) -> tuple[T, list[Any]]:
        """This rank's result of `work`, and every rank's `note` on its own.

        If it fails on a rank, that rank raises its error and the others a CollectiveError.
        """
        try:
            result = work()
        except CollectiveError:
            raise
        except Exception as error:
            self.exchange((f"{type(error).__name__}: {error}", None))
            raise
        outcomes = self.exchange((None, note(result)))
        failed = {rank: why for rank, (why, _) in zip(self.ranks, outcomes, strict=True) if why}
        if failed:
            text = f"ShardedDeviceLoader failed on {name_ranks(failed)}: {failed[min(failed)]}"
            raise CollectiveError(text, failed)
        return result, [each for _, each in outcomes]

    def attempt(self, work: Callable[[], T]) -> T:
        return self.report(work, lambda _: None)[0]

    def ask(self, work: Callable[[], T]) -> list[T]:
        return self.report(work, lambda result: result)[1]

    def require_equal(self, notes: Sequence[Any], what: str, advice: str) -> None:
        ranks_by_note = ranks_by_text(zip(self.ranks, map(str, notes), strict=True))
        if len(ranks_by_note) > 1:
            culprits = set(self.ranks) - {*max(ranks_by_note.values(), key=len)}
            lines = "".join(f"  {name_ranks(who)}: {note}\n" for note, who in ranks_by_note.items())
            raise DisagreementError(f"The ranks disagree on {what}\n{lines}{advice}", culprits)
