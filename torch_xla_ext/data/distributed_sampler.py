"""Undoes a DistributedSampler, which deals the samples to the ranks in turn and pads the last."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DistributedSampler

from torch_xla_ext.data import plan
from torch_xla_ext.data.plan import Share

# More rows than any batch has.
_APART = 1 << 32


class Interleaving:
    """Without a `batcher`, each of the sampler's indices stands for a ready-made batch."""

    def __init__(self, sampler: Any, batcher: Any) -> None:
        self._sampler, self._batcher = sampler, batcher

    def _share(self, rows: int, done: int) -> Share:
        sampler = self._sampler
        return plan.interleaved_share(
            rows, done, sampler.rank, sampler.num_replicas, len(sampler.dataset)
        )

    def _shares(self) -> Iterator[Share]:
        count, size = len(self._sampler), self._batcher.batch_size if self._batcher else 1
        for step in range(count if self._batcher is None else len(self._batcher)):
            yield self._share(min(size, count - step * size), step * size)

    def __iter__(self) -> Iterator[list[int]]:
        """As a batch sampler, it pads with copies from the same batch, which survive a sort."""
        for indices, share in zip(self._batcher, self._shares(), strict=True):
            yield plan.cycle(indices[: share.real] or indices, share.rows)

    def warn(self, outcome: str) -> None:
        count = len(self._sampler)
        if not self._share(1, count - 1).real:
            warnings.warn(
                "The DistributedSampler pads this rank's part with one sample, but the loader "
                f"does not show where it is, so gather {outcome}. Leave the sampler out, or use a "
                "plain DataLoader with a batch_size.",
                stacklevel=2,
            )

    def mark(self, batches: Iterable[Any]) -> Iterator[tuple[Any, Share]]:
        """Each batch with its place. A subclass of DataLoader may not follow its sampler."""
        shares, follows = self._shares(), True
        for batch, found, *_ in batches:
            share = next(shares, None)
            if share and self._batcher is None:
                place = self._sampler.rank * _APART, 1
                share = Share(found.rows, found.rows * share.real, place)
            follows = follows and share is not None and share.rows == found.rows
            yield batch, share if share and follows else found
        if not follows or next(shares, None):
            self.warn("may keep it")


def find(loader: Any) -> Interleaving | None:
    """If a DistributedSampler decides the loader's order."""
    batcher = getattr(loader, "batch_sampler", None)
    sampler: Any = getattr(loader, "sampler", None) if batcher is None else batcher
    if type(sampler) is BatchSampler:
        batcher, sampler = sampler, sampler.sampler
    elif batcher is not None:
        return None
    is_stock = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
    return Interleaving(sampler, batcher) if is_stock else None
