"""Gets this rank's CPU batches out of a loader that is sharded already, or has indices."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
)

from torch_xla_ext.data import columns, evidence, plan, randomness
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.prefetch import Feed
from torch_xla_ext.data.team import Team

# How many steps' indices rank 0 sends at once. A sampler may have no end.
_STEPS_PER_MESSAGE = 64


class Piece(NamedTuple):
    batch: Any
    share: Share


class Epoch(NamedTuple):
    """Any one thread may read `pieces`, as long as the training loop's thread steps the `feed`."""

    pieces: Iterator[Piece]
    feed: Feed[Any] | None = None


def is_plain(loader: Any) -> bool:
    """Whether a DataLoader with the same settings would do the same."""
    return type(loader).__iter__ is DataLoader.__iter__


def like(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    kept = (
        "collate_fn",
        "multiprocessing_context",
        "num_workers",
        "persistent_workers",
        "prefetch_factor",
        "timeout",
        "worker_init_fn",
    )
    settings = {name: getattr(loader, name) for name in kept}
    return DataLoader(loader.dataset, **settings | changes)


def make_piece(batch: Any, share: Share, batchdim: int | None) -> Piece:
    """With a `batchdim`, the share has counted ready-made batches, and not their samples."""
    if batchdim is None:
        return Piece(batch, share)
    rows = columns.count_rows(batch, batchdim)
    return Piece(batch, Share(rows, rows * share.real))


def _counting(collate: Callable[[Any], Any], items: Any) -> Piece:
    return Piece(collate(items), Share(len(items), len(items)))


class Source:
    """Every rank makes the same kind of source, and starts its epochs along with the others."""

    def __init__(self, loader: Any, team: Team, batchdim: int) -> None:
        self._loader, self._team, self._batchdim = loader, team, batchdim
        batcher = getattr(loader, "batch_sampler", None)
        self.drop_last = bool(getattr(loader if batcher is None else batcher, "drop_last", False))
        # Set if the data set's items are batches already.
        self._ready_made = None if is_plain(loader) and batcher is not None else batchdim

    def __len__(self) -> int:
        return plan.steps(len(self._loader), self._team.size, self.drop_last)

    def start(self, ahead: int) -> Epoch:
        """`ahead` is the number of batches that the caller prefetches."""
        raise NotImplementedError

    def abandon(self) -> None:
        """The last epoch was left before its end."""


class Own(Source):
    """Each rank has its own data already, and keeps its batches and their order."""

    def __init__(self, loader: Any, team: Team, batchdim: int) -> None:
        super().__init__(loader, team, batchdim)
        self._counted = None
        if self._ready_made is None:
            batching = {"batch_sampler": loader.batch_sampler}
            if isinstance(loader.dataset, IterableDataset):
                batching = {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
            self._counted = like(
                loader,
                collate_fn=functools.partial(_counting, loader.collate_fn),
                generator=loader.generator,
                in_order=loader.in_order or self._weaver() is not None,
                **batching,
            )
        self._measure()

    def _measure(self) -> None:
        self._lengths = self._team.exchange(evidence.length(self._loader))

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("The loader has no length, since its data set has none.")
        return int((min if self.drop_last else max)(self._lengths))

    def _weaver(self) -> Any:
        """The DistributedSampler, if that decides the order."""
        batcher = self._loader.batch_sampler
        if type(batcher) is not BatchSampler:
            return None
        is_stock = type(batcher.sampler).__iter__ is DistributedSampler.__iter__
        return batcher.sampler if is_stock else None

    def start(self, ahead: int) -> Epoch:
        self._measure()
        if self._counted is None:
            batches = iter(self._loader)
            return Epoch(make_piece(batch, Share(1, 1), self._batchdim) for batch in batches)
        pieces = iter(self._counted)
        return Epoch(pieces if (sampler := self._weaver()) is None else _woven(pieces, sampler))


def _woven(pieces: Iterator[Piece], sampler: Any) -> Iterator[Piece]:
    done, total = 0, len(sampler.dataset)
    for batch, share in pieces:
        yield Piece(batch, plan.woven(share.rows, done, sampler.rank, sampler.num_replicas, total))
        done += share.rows


def _plain(index: Any) -> Any:
    """A view of a tensor would be pickled with all of its storage."""
    return index.tolist() if isinstance(index, torch.Tensor) else index


class _Keys:
    """A sampler that is given new content for each epoch."""

    keys: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


class Indexed(Source):
    """A map-style data set. Rank 0's sampler sets the order, and each rank loads only its part."""

    def __init__(self, loader: DataLoader[Any], team: Team, batchdim: int) -> None:
        super().__init__(loader, team, batchdim)
        self._keys, self._generator = _Keys(), torch.Generator()
        batching: dict[str, Any] = {"batch_sampler": self._keys}
        if self._ready_made is not None:
            batching = {"sampler": self._keys, "batch_size": None}
        self._mine = like(loader, generator=self._generator, **batching)

    def _steps(self) -> Iterator[list[Any]]:
        """For each step, the indices of each rank that has any."""
        batcher, size = self._loader.batch_sampler, self._team.size
        batches = ([key] for key in self._loader.sampler) if batcher is None else batcher
        for step in plan.chunks(([_plain(i) for i in batch] for batch in batches), size):
            if self.drop_last and len(step) < size:
                return
            # Any other batch sampler may have a reason to keep its samples together.
            if type(batcher) is BatchSampler:
                yield plan.split([index for batch in step for index in batch], size)
            else:
                yield step

    def start(self, ahead: int) -> Epoch:
        loader, team = self._loader, self._team
        # Ranks that are seeded alike must still augment their samples differently.
        self._generator.manual_seed(randomness.draw_seed(loader.generator) + team.rank)
        # All ranks run the sampler, so that those seeded alike keep equal random states.
        messages = plan.chunks(self._steps(), _STEPS_PER_MESSAGE)
        shares: collections.deque[Share] = collections.deque()

        def refill() -> list[Any]:
            steps = team.broadcast(team.attempt(lambda: next(messages, [])), 0)
            mine = [plan.take(step, team.rank) for step in steps]
            shares.extend(share for _, share in mine)
            return [keys if self._ready_made is None else keys[0] for keys, _ in mine]

        in_workers = loader.num_workers * (loader.prefetch_factor or 0)
        feed = self._keys.keys = Feed(refill, ahead + in_workers + 1)
        batches = iter(self._mine)
        return Epoch((make_piece(b, shares.popleft(), self._ready_made) for b in batches), feed)
