"""The errors that collectives raise."""

import contextlib
from collections.abc import Iterable

import torch.distributed as dist


class CollectiveError(dist.DistError):
    """A collective failed. `culprits` is the sorted list of the global ranks at fault."""

    def __init__(self, message: str, culprits: Iterable[int] = ()) -> None:
        dist.DistError.__init__(self, message)
        self.culprits = sorted(set(culprits))


def afresh(error: CollectiveError) -> CollectiveError:
    """A copy to keep or to raise again. It has no traceback, which would keep tensors alive."""
    return CollectiveError(str(error), error.culprits)


def also_like(
    cause: BaseException | None, message: str, culprits: Iterable[int]
) -> CollectiveError:
    """An error that handlers for this rank's own exception catch too, as on other backends."""
    if cause is not None:
        with contextlib.suppress(TypeError):  # The two types may not mix.
            members = {"__reduce__": lambda self: (CollectiveError, (message, self.culprits))}
            mixed = type("CollectiveError", (CollectiveError, type(cause)), members)
            error: CollectiveError = mixed(message, culprits)
            return error
    return CollectiveError(message, culprits)


class CollectiveMismatchError(CollectiveError):
    """The ranks made different calls. Nothing was sent, and the group is still usable."""


class CollectiveArgumentError(CollectiveError, ValueError):
    """This rank's arguments are wrong. Nothing was sent, and the group is still usable."""


class WaitTimeoutError(CollectiveError):
    """`Work.wait(timeout)` ran out. The call goes on, and can be waited for again."""


class NestedCallError(CollectiveError):
    """A call interrupted another on its thread. If this is caught there, the other goes on."""


def ranks_by_text(rows: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    """Each distinct text, with the ranks that have it."""
    found: dict[str, list[int]] = {}
    for rank, text in rows:
        found.setdefault(text, []).append(rank)
    return found


def name_ranks(ranks: Iterable[int]) -> str:
    """Such as "rank 2", "ranks 0, 1, 3" or "ranks 0-63, 65"."""
    runs: list[list[int]] = []
    for rank in sorted(ranks):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    parts = [f"{run[0]}-{run[-1]}" if len(run) > 4 else ", ".join(map(str, run)) for run in runs]
    return f"rank{'s' if sum(map(len, runs)) != 1 else ''} {', '.join(parts)}"
