"""The arithmetic of a step: which rank gets which samples, and how to undo that. Pure."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")


class Share(NamedTuple):
    """One rank's batch has `rows` rows, of which the first `real` are not padding."""

    rows: int
    real: int
    # If the ranks' rows interleave: the place of the first in the step, and their distance.
    interleave: tuple[int, int] | None = None

    @property
    def is_mixed(self) -> bool:
        """Whether the order of the rows matters: there is padding, and more than one sample."""
        return 1 < self.real < self.rows


NOTHING = Share(0, 0)


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def cycle(items: Sequence[T], count: int) -> list[T]:
    return [items[i % len(items)] for i in range(count)]


def split(items: Sequence[T], ranks: int) -> list[Sequence[T]]:
    """Cut a step's samples into one run for each rank, so that the longest is the shortest."""
    rows = -(-len(items) // ranks)
    return [items[rank * rows : (rank + 1) * rows] for rank in range(ranks)]


def take(batches: Sequence[Sequence[Any]], rank: int) -> tuple[list[Any], Share]:
    """A rank's batch, as long as the longest. It repeats its own samples, or else another's."""
    longest = max(batches, key=len)
    mine = batches[rank] if rank < len(batches) else ()
    return cycle(mine or longest, len(longest)), Share(len(longest), len(mine))


def steps(batches: int, ranks: int, drop_last: bool) -> int:
    return batches // ranks if drop_last else -(-batches // ranks)


def interleaved_share(rows: int, done: int, rank: int, ranks: int, total: int) -> Share:
    """The share of a DistributedSampler over `total` samples, after `done` rows on this rank."""
    real = len(range(done * ranks + rank, total, ranks))
    return Share(rows, min(rows, real), (rank, ranks))


def order(shares: Sequence[Share], rows: int) -> list[int]:
    """Where the real samples are, in order, among all ranks' `rows` rows laid end to end."""
    found: dict[int, int] = {}
    interleaved = all(share.interleave for share in shares if share.real)
    for rank, share in enumerate(shares):
        first, stride = share.interleave if interleaved and share.interleave else (rank * rows, 1)
        for row in range(share.real):
            found.setdefault(first + row * stride, rank * rows + row)
    return [found[place] for place in sorted(found)]
