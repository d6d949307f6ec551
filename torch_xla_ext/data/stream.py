"""Gets this rank's CPU batches out of a loader that can only be read from start to end."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, get_worker_info

from torch_xla_ext.data import autodetect, digests, plan, randomness, sources, torch_loader
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.prefetch import from_this_thread
from torch_xla_ext.data.sources import Epoch, LocalBatch

# How many steps of a random stream the training loop's own thread reads ahead.
_RANDOM_STEPS_AHEAD = 2


@dataclasses.dataclass
class _StepCollator:
    """Collates this rank's part of a step's items. Each worker process has a copy."""

    rank: int
    size: int
    collate_fn: Callable[[Any], Any] | None
    ready_made: int | None
    generators: randomness.Generators | None = None

    def collate(self, items: list[Any], share: Share) -> LocalBatch:
        batch = items if self.ready_made is None else items[0]
        batch = self.collate_fn(batch) if self.collate_fn else batch
        return sources.local_batch(batch, share, self.ready_made)

    def take_part(self, items: list[Any]) -> LocalBatch:
        checksum = f"{len(items)} items, checksum {digests.glimpse(items[-1])[:4].hex()}"
        local = self.collate(*plan.take(plan.split(items, self.size), self.rank))
        return local._replace(checksum=checksum)

    def take_part_in_worker(self, items: list[Any]) -> tuple[LocalBatch, bytes | None]:
        """A worker's first batch comes with a digest of all ranks' items."""
        digest = None
        if self.generators is None:
            digest = digests.digest(items)
            self.generators = randomness.Generators(_worker_seed() + ((self.rank + 1) << 20))
        with self.generators.in_use():  # What collate_fn draws must not change the stream.
            return self.take_part(items), digest


def _worker_seed() -> int:
    info = get_worker_info()
    assert info is not None
    return info.seed


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    if worker_init_fn:
        worker_init_fn(worker)
        randomness.seed_all(_worker_seed())  # It may have seeded by rank.


class Stream(sources.Source):
    """All ranks read the same items under the same random seed, and each keeps its part.

    If the first items differ all the same, the data set shards itself, and is left alone.
    """

    def __init__(self, loader: Any, group: HostGroup, batchdim: int) -> None:
        super().__init__(loader, group, batchdim)
        self._is_plain = torch_loader.is_plain(loader)
        self._rows = loader.batch_size if self._ready_made is None else 1
        collate = loader.collate_fn if self._is_plain else None
        self._collator = _StepCollator(group.rank, group.size, collate, self._ready_made)
        self._generator = torch.Generator()
        self._reader: DataLoader[Any] | None = None
        self._pre_sharded: sources.PreSharded | None = None

    def __len__(self) -> int:
        return super().__len__() if self._pre_sharded is None else len(self._pre_sharded)

    def abandon(self) -> None:
        self._reader = None  # Persistent workers have read ahead by different amounts.

    def start(self, ahead: int) -> Epoch:
        if self._pre_sharded is not None:
            return self._pre_sharded.start(ahead)
        seed = self._group.exchange(randomness.draw_seed(getattr(self._loader, "generator", None)))[
            0
        ]
        self._generator.manual_seed(seed)
        if self._is_plain and self._loader.num_workers:
            return self._read_in_workers(ahead)
        return self._read_here(seed)

    def _differs(self, digest: bytes | None) -> bool:
        if len(set(self._group.exchange(digest))) == 1:
            return False
        autodetect.warn_of_different_data()
        self._pre_sharded = sources.PreSharded(self._loader, self._group, self._batchdim)
        return True

    def _steps_reader(self, **changes: Any) -> DataLoader[Any]:
        """A loader whose batches are whole steps."""
        size = self._rows * self._group.size
        return torch_loader.like(
            self._loader, batch_size=size, generator=self._generator, **changes
        )

    def _read_in_workers(self, ahead: int) -> Epoch:
        if self._reader is None:
            self._reader = self._steps_reader(
                collate_fn=self._collator.take_part_in_worker,
                drop_last=self.drop_last,
                worker_init_fn=functools.partial(_start_worker, self._loader.worker_init_fn),
            )
        results = iter(self._reader)
        head = self._group.attempt(lambda: list(itertools.islice(results, 1)))
        if self._differs(head[0][1] if head else None):
            self._reader = None
            return self.start(ahead)
        return Epoch(local for local, _ in itertools.chain(head, results))

    def _read_here(self, seed: int) -> Epoch:
        generators, full = randomness.Generators(seed), self._rows * self._group.size

        def all_steps() -> Iterator[list[Any]]:
            if self._is_plain:
                yield from self._steps_reader(collate_fn=list)
            else:
                yield from plan.chunks(self._loader, full)

        steps = all_steps()

        def read() -> list[Any]:
            with generators.in_use():
                return next(steps, [])

        head = self._group.attempt(read)
        if self._differs(digests.digest(head)):  # It may not be readable a second time.
            items = itertools.chain(head, itertools.chain.from_iterable(steps))
            return Epoch(
                self._collator.collate(batch, Share(len(batch), len(batch)))
                for batch in plan.chunks(items, self._rows)
                if len(batch) == self._rows or not self.drop_last
            )
        is_random = generators.were_drawn_from
        batches = (
            self._collator.take_part(items)
            for items in itertools.chain([head], iter(read, []) if is_random else steps)
            if len(items) >= (full if self.drop_last else 1)
        )
        if not is_random:
            return Epoch(batches)
        # The generators are global, so only this thread can lend them to the data set.
        return Epoch(*from_this_thread(batches, _RANDOM_STEPS_AHEAD))
