"""Gets this rank's CPU batches out of a loader that is sharded already, or has indices."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
)

from torch_xla_ext.data import autodetect, distributed_sampler, plan, randomness, torch_loader
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.prefetch import Feed

# How many steps' indices rank 0 sends at once. A sampler may have no end.
_STEPS_PER_MESSAGE = 64


class LocalBatch(NamedTuple):
    batch: Any
    share: Share
    # Whether the padding is copies of the batch's own samples, which were collated with them.
    has_copies: bool = True
    # For a stream that all ranks read alike, it stands for the whole step.
    checksum: str | None = None


class Epoch(NamedTuple):
    """Any one thread may read `batches`, as long as the training loop's thread steps the `feed`."""

    batches: Iterator[LocalBatch]
    feed: Feed[Any] | None = None


def local_batch(batch: Any, share: Share, batchdim: int | None) -> LocalBatch:
    """With a `batchdim`, the share has counted ready-made batches, and not their samples."""
    if batchdim is None:
        return LocalBatch(batch, share)
    rows = autodetect.count_rows(batch, batchdim)
    return LocalBatch(batch, Share(rows, rows * share.real))


def _counting(collate: Callable[[Any], Any], items: Any) -> LocalBatch:
    return LocalBatch(collate(items), Share(len(items), len(items)))


class Source:
    """Every rank makes the same kind of source, and starts its epochs along with the others."""

    def __init__(self, loader: Any, group: HostGroup, batchdim: int) -> None:
        self._loader, self._group, self._batchdim = loader, group, batchdim
        batcher = getattr(loader, "batch_sampler", None)
        self.drop_last = bool(getattr(loader if batcher is None else batcher, "drop_last", False))
        # Set if the data set's items are batches already.
        self._ready_made = (
            None if torch_loader.is_plain(loader) and batcher is not None else batchdim
        )

    def __len__(self) -> int:
        return plan.steps(len(self._loader), self._group.size, self.drop_last)

    def start(self, ahead: int) -> Epoch:
        """`ahead` is the number of batches that the caller prefetches."""
        raise NotImplementedError

    def abandon(self) -> None:
        """The last epoch was left before its end."""


class PreSharded(Source):
    """Each rank has its own data already, and keeps its batches and their order."""

    def __init__(self, loader: Any, group: HostGroup, batchdim: int) -> None:
        super().__init__(loader, group, batchdim)
        self._interleaving = distributed_sampler.find(loader)
        self._counted = None
        if self._ready_made is None:
            batching = {"batch_sampler": loader.batch_sampler}
            if isinstance(loader.dataset, IterableDataset):
                batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            elif self._interleaving and torch_loader.may_reorder(loader):
                batching = {"batch_sampler": self._interleaving}
            self._counted = torch_loader.like(
                loader,
                collate_fn=functools.partial(_counting, loader.collate_fn),
                generator=loader.generator,
                in_order=loader.in_order or self._interleaving is not None,
                **batching,
            )
        elif self._interleaving and torch_loader.may_reorder(loader):
            self._interleaving.warn("takes it for the last row, which is wrong if collate_fn sorts")
        self._measure()

    def _measure(self) -> None:
        self._lengths = self._group.exchange(autodetect.length(self._loader))

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("The loader has no length, since its data set has none.")
        return int((min if self.drop_last else max)(self._lengths))

    def start(self, ahead: int) -> Epoch:
        self._measure()
        if self._counted is None:
            source = iter(self._loader)
            batches: Iterator[LocalBatch] = (
                local_batch(b, Share(1, 1), self._batchdim) for b in source
            )
        else:
            batches = iter(self._counted)
        if self._interleaving is None:
            return Epoch(batches)
        has_copies = self._counted is not None
        return Epoch(
            LocalBatch(batch, share, has_copies)
            for batch, share in self._interleaving.mark(batches)
        )


class _Keys:
    """A sampler that is given new content for each epoch."""

    keys: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


class Indexed(Source):
    """A map-style data set. Rank 0's sampler sets the order, and each rank loads only its part."""

    def __init__(self, loader: DataLoader[Any], group: HostGroup, batchdim: int) -> None:
        super().__init__(loader, group, batchdim)
        self._keys, self._generator = _Keys(), torch.Generator()
        batching: dict[str, Any] = {"batch_sampler": self._keys}
        if self._ready_made is not None:
            batching = {"sampler": self._keys, "batch_size": None}
        self._mine = torch_loader.like(loader, generator=self._generator, **batching)

    def _steps(self) -> Iterator[list[Any]]:
        """For each step, the indices of each rank that has any."""
        batcher, size = self._loader.batch_sampler, self._group.size
        batches = ([key] for key in self._loader.sampler) if batcher is None else batcher
        for step in plan.chunks(
            ([torch_loader.plain_index(i) for i in batch] for batch in batches), size
        ):
            if self.drop_last and len(step) < size:
                return
            # Any other batch sampler may have a reason to keep its samples together.
            if type(batcher) is BatchSampler:
                yield plan.split([index for batch in step for index in batch], size)
            else:
                yield step

    def start(self, ahead: int) -> Epoch:
        loader, group = self._loader, self._group
        # Ranks that are seeded alike must still augment their samples differently.
        self._generator.manual_seed(randomness.draw_seed(loader.generator) + group.rank)
        # All ranks run the sampler, so that those seeded alike keep equal random states.
        messages = plan.chunks(self._steps(), _STEPS_PER_MESSAGE)
        shares: collections.deque[Share] = collections.deque()

        def refill() -> list[Any]:
            steps = group.broadcast(group.attempt(lambda: next(messages, [])), 0)
            mine = [plan.take(step, group.rank) for step in steps]
            shares.extend(share for _, share in mine)
            return [keys if self._ready_made is None else keys[0] for keys, _ in mine]

        in_workers = loader.num_workers * (loader.prefetch_factor or 0)
        feed = self._keys.keys = Feed(refill, ahead + in_workers + 1)
        batches = iter(self._mine)
        return Epoch((local_batch(b, shares.popleft(), self._ready_made) for b in batches), feed)
