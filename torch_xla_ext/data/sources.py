"""What all ways of reading a loader have in common: each gives this rank's CPU batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch_xla_ext.data import autodetect, distributed_sampler, padding, plan, torch_loader
from torch_xla_ext.data.draws import Draws
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.prefetch import Feed, from_this_thread
from torch_xla_ext.data.randomness import Generators

# How many steps the training loop's own thread reads ahead, if it has to do the reading.
_STEPS_AHEAD = 2


class LocalBatch(NamedTuple):
    batch: Any
    share: Share
    # Stands for the samples, so that a resumed epoch can tell that it has skipped the same ones.
    mark: bytes = b""
    # For a stream that all ranks read alike, it stands for the whole step.
    checksum: str | None = None
    # It was found to have a form that cannot be padded.
    stays_short: bool = False
    # There is no batch, because a map-style data set raised StopIteration.
    stopped: bool = False


class Epoch(NamedTuple):
    """Any one thread may read `batches`, as long as the training loop's thread steps the `feeds`.

    A source that can skip steps without reading them gives their marks in `skipped`.
    """

    batches: Iterator[LocalBatch]
    feeds: tuple[Feed[Any], ...] = ()
    skipped: list[bytes] | None = None
    sharded: bool = False

    def read_here(self, generators: Generators | None) -> "Epoch":
        """The generators are global, so only this thread can lend them to the data set."""
        batches = self.batches if generators is None else generators.lent_to(self.batches)
        batches, feed = from_this_thread(batches, _STEPS_AHEAD)
        return self._replace(batches=batches, feeds=(*self.feeds, feed))

    def discard(self, steps: int) -> list[bytes]:
        """Read that many batches, and return their marks."""
        marks = []
        for _ in range(steps):
            for feed in self.feeds:
                feed.step()
            if (local := next(self.batches, None)) is None:
                break
            marks.append(local.mark)
        return marks


class Start(NamedTuple):
    # The number of batches that the caller prefetches.
    ahead: int
    draws: Draws
    # For a resumed epoch: the steps that are done, and its `Epoch.sharded`.
    skip: int = 0
    sharded: bool = False


def local_batch(batch: Any, share: Share, batchdim: int | None, mark: bytes) -> LocalBatch:
    """With a `batchdim`, the share has counted ready-made batches, and not their samples."""
    if batchdim is not None:
        rows = autodetect.count_rows(batch, batchdim)
        share = Share(rows, rows * share.real)
    return LocalBatch(batch, share, mark)


def from_both(real: Any, padded: Any, share: Share, mark: bytes) -> LocalBatch:
    batch, found = padding.from_both(real, padded, share)
    return LocalBatch(batch, found, mark, stays_short=found != share)


class Source:
    """Every rank makes the same kind of source, and starts its epochs along with the others."""

    def __init__(self, loader: Any, group: HostGroup, batchdim: int) -> None:
        self._loader, self._group, self._batchdim = loader, group, batchdim
        batcher = getattr(loader, "batch_sampler", None)
        self.drop_last = bool(getattr(loader if batcher is None else batcher, "drop_last", False))
        is_plain = torch_loader.is_plain(loader)
        # Set if the data set's items are batches already.
        self._ready_made = None if is_plain and batcher is not None else batchdim
        self._in_workers = is_plain and loader.num_workers > 0
        self._may_reorder = self._ready_made is None and torch_loader.may_reorder(loader)

    def __len__(self) -> int:
        return plan.steps(len(self._loader), self._group.size, self.drop_last)

    def start(self, start: Start) -> Epoch:
        raise NotImplementedError

    def abandon(self) -> None:
        """The last epoch was left before its end."""

    def check_padding(self) -> None:
        """At the end of an epoch, raise if its shares may have misplaced the padding."""


class PreSharded(Source):
    """Each rank has its own data already, and keeps its batches and their order."""

    def __init__(self, loader: Any, group: HostGroup, batchdim: int) -> None:
        super().__init__(loader, group, batchdim)
        self._interleaving = distributed_sampler.find(loader)
        self._measure()

    def _measure(self) -> None:
        self._lengths = self._group.exchange(torch_loader.length(self._loader))

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError("The loader has no length, since its data set has none.")
        return int((min if self.drop_last else max)(self._lengths))

    def check_padding(self) -> None:
        if self._interleaving:
            self._interleaving.check_padding()

    def _with_places(self, batches: Iterator[LocalBatch], skipped: int) -> Iterator[LocalBatch]:
        """Tell ready-made batches where a DistributedSampler has put their rows."""
        if self._interleaving is None or self._ready_made is None:
            return batches
        placed = self._interleaving.place(((local, local.share) for local in batches), skipped)
        return (local._replace(share=share) for local, share in placed)
