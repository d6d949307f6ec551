"""The arithmetic of a step: which rank gets which samples, and how to undo that."""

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


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def split(items: Sequence[T], ranks: int) -> list[Sequence[T]]:
    """Cut a step's samples into one run for each rank, so that the longest is the shortest."""
    rows = -(-len(items) // ranks)
    return [items[rank * rows : (rank + 1) * rows] for rank in range(ranks)]


def take(batches: Sequence[Sequence[Any]], rank: int) -> tuple[list[Any], Share]:
    """A rank's batch, as long as the longest. It repeats its own samples, or else another's."""
    longest = max(batches, key=len)
    mine = batches[rank] if rank < len(batches) else ()
    repeated = itertools.islice(itertools.cycle(mine or longest), len(longest))
    return list(repeated), Share(len(longest), len(mine))


def dealt_share(rows: int, done: int, sampler: Any) -> Share:
    """The share that a DistributedSampler gives a rank after its first `done` rows, if any."""
    if sampler is None:
        return Share(rows, rows)
    rank, ranks = sampler.rank, sampler.num_replicas
    real = len(range(done * ranks + rank, len(sampler.dataset), ranks))
    return Share(rows, min(rows, real), (rank, ranks))


def order(shares: Sequence[Share], rows: int) -> list[int]:
    """Where the real samples are, in order, among all ranks' `rows` rows laid end to end."""
    found = []
    interleaved = all(share.interleave for share in shares if share.real)
    for rank, share in enumerate(shares):
        first, stride = share.interleave if interleaved and share.interleave else (rank * rows, 1)
        found += [(first + row * stride, rank * rows + row) for row in range(share.real)]
    return [index for _, index in sorted(found)]
