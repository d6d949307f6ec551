"""Gets this rank's CPU batches out of a map-style data set, by giving a DataLoader their keys."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader

from torch_xla_ext.data import digests, plan, randomness, sources, torch_loader
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.prefetch import Feed
from torch_xla_ext.data.sources import Epoch, LocalBatch, Start

# How many steps' indices are drawn, and sent by rank 0, at once. A sampler may have no end.
_STEPS_AT_ONCE = 64
_END = object()


class _Task(NamedTuple):
    """What this rank loads for one step, or the error that its sampler raised in that place."""

    keys: Any
    share: Share
    error: Exception | None = None

    @property
    def mark(self) -> bytes:
        return digests.digest(digests.indices(self.keys))


class _Keys:
    """A sampler that is given new content for each epoch."""

    keys: Iterable[Any] = ()

    def __iter__(self) -> Iterator[Any]:
        yield from self.keys


class _Keyed(sources.Source):
    """The sampler runs in the training loop's thread, where its draws can be repeated."""

    def __init__(self, loader: DataLoader[Any], group: HostGroup, batchdim: int) -> None:
        super().__init__(loader, group, batchdim)
        self._keys, self._generator = _Keys(), torch.Generator()
        batching: dict[str, Any] = {"batch_sampler": self._keys}
        if self._ready_made is not None:
            batching = {"sampler": self._keys, "batch_size": None}
        self._mine = torch_loader.like(loader, generator=self._generator, **batching)

    def _batches_of_keys(self) -> Iterable[Any]:
        batcher = self._loader.batch_sampler
        return ([key] for key in self._loader.sampler) if batcher is None else batcher

    def _draw(self, steps: Iterator[Any], start: Start) -> Iterator[list[Any]]:
        """The steps, many at a time. It seeds the workers first, as a DataLoader does."""
        chunks = plan.chunks(steps, _STEPS_AT_ONCE)
        with start.draws.opening():
            seed = randomness.draw_seed(self._loader.generator)
            first = next(chunks, [])
        # Ranks that are seeded alike must still augment their samples differently.
        self._generator.manual_seed(seed + self._group.rank + start.skip * self._group.size)
        yield first
        if len(first) == _STEPS_AT_ONCE:
            yield from start.draws.later().lent_to(chunks)

    def _loads(self, task: _Task) -> list[Any]:
        """If the rows could move, the real samples are also loaded without their copies."""
        if task.error:
            return []
        if self._ready_made is not None:
            return [task.keys[0]]
        if self._may_reorder and task.share.is_mixed:
            return [task.keys[: task.share.real], task.keys]
        return [task.keys]

    def _read(self, loaded: Iterator[Any], tasks: collections.deque[_Task]) -> Iterator[LocalBatch]:
        while (batch := next(loaded, _END)) is not _END or tasks:
            task = tasks.popleft()
            if task.error:
                raise task.error
            is_double = len(self._loads(task)) == 2
            last = next(loaded, _END) if is_double and batch is not _END else batch
            if last is _END:
                yield LocalBatch(None, plan.NOTHING, task.mark, stopped=True)
                return
            if is_double:
                yield sources.from_both(batch, last, task.share, task.mark)
            else:
                yield sources.local_batch(batch, task.share, self._ready_made, task.mark)

    def _run(self, tasks: Iterator[_Task], start: Start) -> Epoch:
        skipped = [task.mark for task in itertools.islice(tasks, start.skip)]
        waiting: collections.deque[_Task] = collections.deque()

        def refill() -> list[list[Any]]:
            if (task := next(tasks, None)) is None:
                return []
            waiting.append(task)
            return [self._loads(task)]

        in_workers = self._loader.num_workers * (self._loader.prefetch_factor or 0)
        feed = Feed(refill, start.ahead + in_workers + 1)
        self._keys.keys = itertools.chain.from_iterable(feed)
        epoch = Epoch(self._read(iter(self._mine), waiting), (feed,), skipped)
        if self._group.is_subgroup and not self._in_workers:
            return epoch.read_here(randomness.Generators(randomness.draw_seed(self._generator)))
        return epoch


class Indexed(_Keyed):
    """Rank 0's sampler sets the order, and each rank loads only its part."""

    def _steps(self) -> Iterator[list[Any]]:
        """For each step, the indices of each rank that has any."""
        size = self._group.size
        batches = ([*map(torch_loader.plain_index, keys)] for keys in self._batches_of_keys())
        for step in plan.chunks(batches, size):
            if self.drop_last and len(step) < size:
                return
            # Any other batch sampler may have a reason to keep its samples together.
            if type(self._loader.batch_sampler) is BatchSampler:
                yield plan.split([index for batch in step for index in batch], size)
            else:
                yield step

    def start(self, start: Start) -> Epoch:
        # All ranks run the sampler, so that those seeded alike keep equal random states.
        group, messages = self._group, self._draw(self._steps(), start)

        def tasks() -> Iterator[_Task]:
            while steps := group.broadcast(group.attempt(lambda: next(messages, [])), 0):
                yield from (_Task(*plan.take(step, group.rank)) for step in steps)

        return self._run(tasks(), start)


class PreShardedIndexed(sources.PreSharded, _Keyed):
    """Each rank follows its own sampler."""

    def _tasks(self) -> Iterator[_Task]:
        is_dealt = self._interleaving and self._ready_made is None
        shares = self._interleaving.shares() if self._interleaving and is_dealt else iter(())
        try:
            for keys in self._batches_of_keys():
                if isinstance(keys, list) or not isinstance(keys, Sized):
                    keys = list(keys)  # The sampler may fill the same list again.
                share = next(shares, None) or Share(len(keys), len(keys))
                if self._may_reorder and 0 < share.real < share.rows:
                    keys = plan.cycle(keys[: share.real], share.rows)
                yield _Task(keys, share)
        except Exception as error:  # The other ranks hear of it in its step.
            yield _Task([], plan.NOTHING, error)

    def start(self, start: Start) -> Epoch:
        self._measure()
        epoch = self._run(itertools.chain.from_iterable(self._draw(self._tasks(), start)), start)
        return epoch._replace(batches=self._with_places(epoch.batches, start.skip), sharded=True)
