"""Gets this rank's CPU batches out of a loader: by index if it has indices, or else as a stream."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DistributedSampler, default_collate, get_worker_info

from torch_xla_ext.data import columns, digests, plan, randomness, sharding, torch_loader
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.position import Position
from torch_xla_ext.data.randomness import Draws, Generators

# How many steps' indices are drawn, and sent by rank 0, at once. A sampler may have no end.
_STEPS_AT_ONCE = 64


class LocalBatch(NamedTuple):
    batch: Any
    share: plan.Share | None  # None if a map-style data set raised StopIteration instead.
    mark: bytes  # Stands for the samples, so that a resumed epoch knows that it skips the same.
    checksum: str = ""  # Stands for the whole step of a stream that all ranks must read alike.
    form: str = ""  # What must be equal on all ranks under SPMD.
    upload: Any = None  # The future of the batch on the device.


# The marks of the steps that a resumed epoch skips, and the batches of the others.
Epoch = tuple[list[bytes], Iterator[LocalBatch]]


def _counted(local: Any, batchdim: int) -> LocalBatch:
    """For a ready-made batch, whose share so far counts it as one sample."""
    rows, place = columns.count_rows(local.batch, batchdim), local.share.interleave
    # Its rows stay together, far from those of the next rank.
    share = plan.Share(rows, rows * local.share.real, place and (place[0] << 32, 1))
    return local._replace(share=share)


class Source:
    """Every rank makes the same kind of source, and starts its epochs along with the others."""

    def __init__(self, loader: Any, group: HostGroup, batchdim: int, sharded: bool) -> None:
        self.loader, self.group, self.batchdim, self.sharded = loader, group, batchdim, sharded
        batcher, sampler = getattr(loader, "batch_sampler", None), torch_loader.sampler(loader)
        self.drop_last = bool(getattr(loader if batcher is None else batcher, "drop_last", False))
        # A sampler that deals the indices to the ranks in turn, and pads the last round.
        deals = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        deals = deals and sharded and sampler.num_replicas == group.size
        self.dealer: Any = sampler if deals else None
        inner = sharding.distributed_sampler(loader) if sharded else None
        pads = inner and not inner.drop_last and len(inner.dataset) % inner.num_replicas
        self.hides_padding = bool(pads) and not (self.dealer and torch_loader.is_plain(loader))
        self._is_ready_made = batcher is None or not torch_loader.is_plain(loader)
        self._in_workers = torch_loader.is_plain(loader) and loader.num_workers > 0
        # Whether another thread may read the batches. It could not be lent the global generators.
        is_free = torch_loader.has_indices(loader) and not group.is_subgroup
        self.reads_ahead = self._in_workers or is_free
        self._generator = torch.Generator()
        self._reader: Any = None
        self.has_ended = False  # Whether the training loop has taken all steps of the last epoch.

    def start(self, at: Position, draws: Draws, ahead: int) -> Epoch:
        """The rest of an epoch, of which `ahead` batches may be read before the first `step`."""
        raise NotImplementedError

    def step(self) -> None:
        """Allow one more batch to be read. This may be a collective."""


class _Keys:
    """A sampler that is fed with tasks: LocalBatches that hold keys, and None at the end."""

    def __init__(self) -> None:
        self.drawn: collections.deque[Any] = collections.deque()
        self.loading: collections.deque[Any] = collections.deque()

    def __iter__(self) -> Iterator[Any]:
        for task in iter(self.drawn.popleft, None):
            self.loading.append(task)
            yield task.batch


class Indexed(Source):
    """The sampler runs in the training loop's thread, where its draws can be repeated."""

    def __init__(self, loader: Any, group: HostGroup, batchdim: int, sharded: bool) -> None:
        super().__init__(loader, group, batchdim, sharded)
        self._keys, self._may_reorder = _Keys(), torch_loader.may_reorder(loader)
        batching = {"sampler": self._keys, "batch_size": None}
        batching = batching if self._is_ready_made else {"batch_sampler": self._keys}
        self._reader = torch_loader.like(loader, generator=self._generator, **batching)
        # With batch_size=None a key stands for a whole batch, unless a dealer's padding is in it.
        self._has_batch_keys = self._is_ready_made and self.dealer in (None, loader.sampler)

    def _steps(self) -> Iterator[Any]:
        """For each step the keys of all ranks, or if it is sharded this rank's and their share."""
        loader, size, done = self.loader, self.group.size, 0
        drawn = loader.sampler if self._is_ready_made else loader.batch_sampler
        batches = (torch_loader.plain_keys([x] if self._has_batch_keys else x) for x in drawn)
        for step in plan.chunks(batches, 1 if self.sharded else size):
            if self.sharded:
                rows = len(keys := step[0])
                share = plan.dealt_share(rows, done, self.dealer)
                done += rows
                if self._may_reorder and share.real:
                    keys = plan.take([keys[: share.real], keys], 0)[0]
                yield keys, share
            elif len(step) == size or not self.drop_last:
                # Any other batch sampler may have a reason to keep its samples together.
                is_stock = type(loader.batch_sampler) is BatchSampler
                yield plan.split([*itertools.chain(*step)], size) if is_stock else step

    def _draw(self, skip: int, draws: Draws) -> Iterator[list[Any]]:
        """The steps, many at a time. It seeds the workers first, as a DataLoader does."""
        chunks = plan.chunks(self._steps(), _STEPS_AT_ONCE)
        with draws.opening():
            seed = randomness.draw_seed(self.loader.generator)
            first = next(chunks, [])
        # Ranks that are seeded alike must still augment their samples differently.
        self._generator.manual_seed(seed + self.group.rank + skip * self.group.size)
        yield first
        yield from randomness.each_within(draws.later().in_use, chunks)

    def _share_out(self, chunks: Iterator[list[Any]]) -> Iterator[LocalBatch | None]:
        """All ranks run the sampler, so that those seeded alike keep equal random states."""
        while True:
            steps = self.group.attempt(lambda: next(chunks, []))
            if not self.sharded:
                steps = [plan.take(x, self.group.rank) for x in self.group.broadcast(steps, 0)]
            for keys, share in steps:
                mark = digests.digest(digests.indices(keys))
                if self._may_reorder and 1 < share.real < share.rows:  # Pad after collating.
                    keys, share = keys[: share.real], share._replace(rows=share.real)
                yield LocalBatch(keys[0] if self._has_batch_keys else keys, share, mark)
            yield from [None] * (_STEPS_AT_ONCE - len(steps))  # Other shards may go on.

    def _load(self, batches: Iterator[Any]) -> Iterator[LocalBatch]:
        for batch in batches:
            local = self._keys.loading.popleft()._replace(batch=batch)
            yield _counted(local, self.batchdim) if self._has_batch_keys else local
        if self._keys.loading:  # The DataLoader has ended before its keys.
            yield LocalBatch(None, None, self._keys.loading[0].mark)

    def start(self, at: Position, draws: Draws, ahead: int) -> Epoch:
        self._tasks = self._share_out(self._draw(at.step, draws))
        skipped = [task.mark for task in itertools.islice(self._tasks, at.step) if task]
        ahead += self.loader.num_workers * (self.loader.prefetch_factor or 0)
        self._keys.drawn = collections.deque(itertools.islice(self._tasks, ahead))
        self._keys.loading.clear()
        batches = self._load(self.group.attempt(lambda: iter(self._reader)))
        if self._in_workers:
            return skipped, batches
        if self.reads_ahead:
            return skipped, randomness.each_within(randomness.turn, batches)
        generators = Generators(randomness.draw_seed(self._generator))  # The peers augment alike.
        return skipped, randomness.each_within(generators.in_use, batches)

    def step(self) -> None:
        self._keys.drawn.append(next(self._tasks))


@dataclasses.dataclass
class _Collator:
    """Collates a rank's part of a step's items. Each worker process has a copy."""

    rank: int
    size: int
    collate_fn: Callable[[Any], Any]
    batchdim: int | None  # Set if each item is a ready-made batch.
    seed: int | None  # Set if the ranks read under a common seed, which collate_fn must not use.
    generators: Generators | None = None

    def __call__(self, items: list[Any]) -> LocalBatch:
        mark, checksum = digests.glimpse(items[-1]), ""
        if self.size > 1:
            some = [items[i] for i in digests.spread(len(items), 8)]
            checksum = f"{len(items)} items, checksum {digests.glimpse([mark, *some])[:4].hex()}"
        mine, share = plan.take(plan.split(items, self.size), self.rank)
        if self.collate_fn is not default_collate and share.real:  # Pad after collating.
            mine, share = mine[: share.real], plan.Share(share.real, share.real)
        if self.seed is not None and self.generators is None:
            seed = getattr(get_worker_info(), "seed", self.seed)
            self.generators = Generators(seed + ((self.rank + 1) << 20))
        with self.generators.in_use() if self.generators else contextlib.nullcontext():
            batch = self.collate_fn(mine if self.batchdim is None else mine[0])
        local = LocalBatch(batch, share, mark, checksum)
        return local if self.batchdim is None else _counted(local, self.batchdim)


class Stream(Source):
    """Unless it is sharded, all ranks read the same items under one seed, and each keeps a part."""

    def _open(self, seed: int | None) -> Iterator[LocalBatch]:
        loader, batchdim = self.loader, self.batchdim if self._is_ready_made else None
        rank, size = (0, 1) if self.sharded else (self.group.rank, self.group.size)
        if not torch_loader.is_plain(loader) or (self.sharded and self._is_ready_made):
            steps = (x for x in plan.chunks(loader, size) if len(x) == size or not self.drop_last)
            is_dealt = self.dealer and loader.batch_sampler
            place = (self.dealer.rank, self.group.size) if is_dealt else None
            for local in map(_Collator(rank, size, lambda batch: batch, batchdim, None), steps):
                yield local._replace(share=local.share and local.share._replace(interleave=place))
            return
        # Persistent workers that were left within an epoch have read ahead by different amounts.
        if not (self.has_ended and loader.persistent_workers):
            start = functools.partial(randomness.start_worker_alike, loader.worker_init_fn)
            self._reader = torch_loader.like(
                loader,
                batch_size=(loader.batch_size or 1) * size,
                collate_fn=_Collator(rank, size, loader.collate_fn, batchdim, seed),
                drop_last=self.drop_last,
                generator=loader.generator if seed is None else self._generator.manual_seed(seed),
                worker_init_fn=loader.worker_init_fn if seed is None else start,
            )
        self.has_ended = False
        yield from self._reader

    def start(self, at: Position, draws: Draws, ahead: int) -> Epoch:
        seed = None
        if not at.sharded:
            with draws.opening():
                seed = randomness.draw_seed(getattr(self.loader, "generator", None))
            seed = self.group.broadcast(seed, 0)
        rest, common = self._open(seed), None if seed is None else Generators(seed)
        with common.in_use() if common else draws.opening():
            head = self.group.attempt(lambda: list(itertools.islice(rest, 1)))
        if not self._in_workers:
            rest = randomness.each_within((common or draws.later()).in_use, rest)
        batches = itertools.chain(head, rest)
        skipped = itertools.islice(batches, at.step)
        return self.group.attempt(lambda: [local.mark for local in skipped]), batches
