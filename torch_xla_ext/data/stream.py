"""Gets this rank's CPU batches out of a loader that can only be read from start to end."""

import copy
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
from torch_xla_ext.data.sources import Epoch, LocalBatch, Start


@dataclasses.dataclass
class _StepCollator:
    """Collates this rank's part of a step's items. Each worker process has a copy."""

    rank: int
    size: int
    collate_fn: Callable[[Any], Any] | None
    ready_made: int | None
    may_reorder: bool
    generators: randomness.Generators | None = None

    def _collate(self, items: list[Any]) -> Any:
        batch = items if self.ready_made is None else items[0]
        return self.collate_fn(batch) if self.collate_fn else batch

    def _batch(self, items: list[Any], share: Share, mark: bytes) -> LocalBatch:
        if not (self.may_reorder and 0 < share.real < share.rows):
            return sources.local_batch(self._collate(items), share, self.ready_made, mark)
        real = items[: share.real]
        try:
            copies = [copy.deepcopy(item) for item in items]  # collate_fn may change its samples.
        except (TypeError, RuntimeError):  # Such as an open file.
            return LocalBatch(self._collate(real), Share(share.real, share.real), mark)
        if not share.is_mixed:
            return LocalBatch(self._collate(copies), share, mark)
        return sources.from_both(self._collate(real), self._collate(copies), share, mark)

    def take_all(self, items: list[Any]) -> LocalBatch:
        return self._batch(items, Share(len(items), len(items)), digests.glimpse(items[-1]))

    def take_part(self, items: list[Any]) -> LocalBatch:
        mark = digests.glimpse(items[-1])
        local = self._batch(*plan.take(plan.split(items, self.size), self.rank), mark)
        return local._replace(checksum=f"{len(items)} items, checksum {mark[:4].hex()}")

    def take_part_in_worker(self, items: list[Any]) -> tuple[LocalBatch, bytes | None]:
        """A worker's first batch comes with a digest of all ranks' items."""
        digest = None
        if self.generators is None:
            digest = digests.digest(items)
            self.generators = self.generators_for(_worker_seed())
        with self.generators.in_use():
            return self.take_part(items), digest

    def generators_for(self, seed: int) -> randomness.Generators:
        """What collate_fn draws must not change the stream, and must differ between ranks."""
        return randomness.Generators(seed + ((self.rank + 1) << 20))


def _worker_seed() -> int:
    info = get_worker_info()
    assert info is not None
    return info.seed


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    if worker_init_fn:
        worker_init_fn(worker)
        randomness.seed_all(_worker_seed())  # It may have seeded by rank.


class PreShardedStream(sources.PreSharded):
    """Each rank reads all of its own stream."""

    def __init__(self, loader: Any, group: HostGroup, batchdim: int) -> None:
        super().__init__(loader, group, batchdim)
        self._collated = None
        if self._ready_made is None:
            collator = _StepCollator(group.rank, group.size, loader.collate_fn, None, False)
            self._collated = torch_loader.like(
                loader,
                batch_size=loader.batch_size,
                collate_fn=collator.take_all,
                drop_last=loader.drop_last,
                generator=loader.generator,
                in_order=loader.in_order,
            )
        elif self._interleaving and torch_loader.has_own_collate(loader):
            self._interleaving.may_be_sorted = True

    def _open(self) -> Iterator[LocalBatch]:
        if self._collated is not None:
            return iter(self._collated)
        batches = (
            sources.local_batch(batch, Share(1, 1), self._batchdim, digests.glimpse(batch))
            for batch in self._loader
        )
        return self._with_places(batches, 0)

    def start(self, start: Start) -> Epoch:
        self._measure()

        def begin() -> tuple[Iterator[LocalBatch], bool]:
            with start.draws.opening():
                batches = self._open()
                before = randomness.fingerprint()
                head = list(itertools.islice(batches, 1))
                return itertools.chain(head, batches), randomness.fingerprint() != before

        batches, is_random = self._group.attempt(begin)
        epoch = Epoch(batches, sharded=True)
        if (is_random or self._group.is_subgroup) and not self._in_workers:
            return epoch.read_here(start.draws.later())
        return epoch


class Stream(sources.Source):
    """All ranks read the same items under the same random seed, and each keeps its part.

    It is an error if the first items differ all the same. Only a saved position may come from such
    a stream that was read as sharded, and its checksum then shows whether that holds again.
    """

    def __init__(self, loader: Any, group: HostGroup, batchdim: int, may_be_sharded: bool) -> None:
        super().__init__(loader, group, batchdim)
        self._is_plain, self._may_be_sharded = torch_loader.is_plain(loader), may_be_sharded
        self._rows = loader.batch_size if self._ready_made is None else 1
        collate = loader.collate_fn if self._is_plain else None
        self._collator = _StepCollator(
            group.rank, group.size, collate, self._ready_made, self._may_reorder
        )
        self._generator = torch.Generator()
        self._reader: DataLoader[Any] | None = None
        self._pre_sharded: PreShardedStream | None = None

    def __len__(self) -> int:
        return super().__len__() if self._pre_sharded is None else len(self._pre_sharded)

    def abandon(self) -> None:
        self._reader = None  # Persistent workers have read ahead by different amounts.

    def _as_pre_sharded(self) -> PreShardedStream:
        if self._pre_sharded is None:
            self._pre_sharded = PreShardedStream(self._loader, self._group, self._batchdim)
        return self._pre_sharded

    def start(self, start: Start) -> Epoch:
        if start.sharded if start.skip else self._pre_sharded is not None:
            return self._as_pre_sharded().start(start)
        with start.draws.opening():
            seed = randomness.draw_seed(getattr(self._loader, "generator", None))
        seed = self._group.exchange(seed)[0]
        self._generator.manual_seed(seed)
        return self._read_in_workers(start) if self._in_workers else self._read_here(seed, start)

    def _differs(self, digest: bytes | None, start: Start) -> bool:
        digests_of_ranks = self._group.exchange(digest)
        if not self._may_be_sharded:
            self._group.require_equal(
                [f"checksum {each[:4].hex()}" if each else "none" for each in digests_of_ranks],
                "the first items of the stream",
                "With sharded=False every rank must read the same items. Seed the stream's private "
                "generators alike on all ranks, or pass sharded=True if it shards itself.",
            )
        if len(set(digests_of_ranks)) == 1:
            return False
        if not start.skip:
            autodetect.refuse_different_data()
        self._as_pre_sharded()
        return True

    def _steps_reader(self, **changes: Any) -> DataLoader[Any]:
        """A loader whose batches are whole steps."""
        size = self._rows * self._group.size
        return torch_loader.like(
            self._loader, batch_size=size, generator=self._generator, **changes
        )

    def _read_in_workers(self, start: Start) -> Epoch:
        if self._reader is None:
            self._reader = self._steps_reader(
                collate_fn=self._collator.take_part_in_worker,
                drop_last=self.drop_last,
                worker_init_fn=functools.partial(_start_worker, self._loader.worker_init_fn),
            )
        results = iter(self._reader)
        head = self._group.attempt(lambda: list(itertools.islice(results, 1)))
        if self._differs(head[0][1] if head else None, start):
            self._reader = None
            return self._as_pre_sharded().start(start)
        return Epoch(local for local, _ in itertools.chain(head, results))

    def _read_here(self, seed: int, start: Start) -> Epoch:
        generators, full = randomness.Generators(seed), self._rows * self._group.size

        def all_steps() -> Iterator[list[Any]]:
            if self._is_plain:
                yield from self._steps_reader(collate_fn=list)
            else:
                yield from plan.chunks(self._loader, full)

        steps = all_steps()
        lent = generators.lent_to(steps)
        head: list[Any] = self._group.attempt(lambda: next(lent, []))
        must_lend = generators.were_drawn_from or self._group.is_subgroup
        parts = itertools.chain([head], lent if must_lend else steps)
        if self._differs(digests.digest(head), start):  # It may not be readable a second time.
            take, least = self._collator.take_all, self._rows
            runs: Iterator[list[Any]] = plan.chunks(itertools.chain.from_iterable(parts), least)
        else:
            take, least, runs = self._collator.take_part, full, parts
        epoch = Epoch(take(run) for run in runs if len(run) >= (least if self.drop_last else 1))
        if self._group.is_subgroup:
            return epoch.read_here(self._collator.generators_for(seed))
        return epoch.read_here(None) if must_lend else epoch
