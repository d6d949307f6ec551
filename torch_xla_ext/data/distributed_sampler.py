"""Undoes a DistributedSampler, which deals the samples to the ranks in turn and pads the last."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from torch.utils.data import BatchSampler, DistributedSampler

from torch_xla_ext.data import plan
from torch_xla_ext.data.plan import Share

T = TypeVar("T")

# More rows than any batch has.
_APART = 1 << 32


class Interleaving:
    """Without a `batcher`, each of the sampler's indices stands for a ready-made batch."""

    def __init__(self, sampler: Any, batcher: Any) -> None:
        self._sampler, self._batcher = sampler, batcher
        self.rank, self.replicas = sampler.rank, sampler.num_replicas
        # Whether a collate_fn that is out of reach may move the padding from the last row.
        self.may_be_sorted = False
        self._was_followed = True

    def _share(self, rows: int, done: int) -> Share:
        total = len(self._sampler.dataset)
        return plan.interleaved_share(rows, done, self.rank, self.replicas, total)

    def shares(self) -> Iterator[Share]:
        count, size = len(self._sampler), self._batcher.batch_size if self._batcher else 1
        for step in range(count if self._batcher is None else len(self._batcher)):
            yield self._share(min(size, count - step * size), step * size)

    def check_padding(self) -> None:
        """After an epoch, raise if `gather` may have taken the sampler's padding for a sample."""
        count = len(self._sampler)
        if not count or self._share(1, count - 1).real:
            return
        if not self._was_followed:
            cause = "the loader has yielded other batches than the sampler implies"
        elif self.may_be_sorted and any(0 < share.real < share.rows for share in self.shares()):
            cause = "the loader's collate_fn may have sorted its batch"
        else:
            return
        raise ValueError(
            "The DistributedSampler pads this rank's part with one sample, which gather cannot "
            f"drop for certain, since {cause}. Leave the sampler out, or use a plain DataLoader "
            "with a batch_size."
        )

    def place(self, batches: Iterable[tuple[T, Share]], skipped: int) -> Iterator[tuple[T, Share]]:
        """Each batch with its place. A subclass of DataLoader may not follow its sampler."""
        shares, follows = itertools.islice(self.shares(), skipped, None), True
        for batch, found in batches:
            share = next(shares, None)
            if share and self._batcher is None:
                place = self.rank * _APART, 1
                share = Share(found.rows, found.rows * share.real, place)
            follows = follows and share is not None and share.rows == found.rows
            yield batch, share if share and follows else found
        self._was_followed = follows and next(shares, None) is None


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
