"""The public loader, and its loop over the steps of an epoch."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch_xla
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr
from torch.utils.data import Dataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext.data import autodetect, sources, torch_loader
from torch_xla_ext.data.autodetect import Layout, Sighting
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.placement import Placement, SpmdPlacement
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.prefetch import Pipeline
from torch_xla_ext.data.results import Step
from torch_xla_ext.data.sources import LocalBatch
from torch_xla_ext.data.stream import Stream

_NOTHING = Share(0, 0)


class _Ready(NamedTuple):
    local: LocalBatch
    on_device: Any
    form: str


def _require_loader(loader: Any) -> None:
    if isinstance(loader, MpDeviceLoader | ShardedDeviceLoader):
        advice = "pass the DataLoader that it wraps"
    elif isinstance(loader, Dataset) or not isinstance(loader, Iterable):
        advice = "wrap a data set in torch.utils.data.DataLoader"
    else:
        return
    raise TypeError(
        "ShardedDeviceLoader expected a DataLoader or another iterable of CPU batches, got "
        f"{type(loader).__name__}; {advice}."
    )


def _at_least(minimum: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < minimum:
            raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


def _choose_source(loader: Any, group: HostGroup, batchdim: int) -> sources.Source:
    if autodetect.is_sharded(loader, group):
        return sources.PreSharded(loader, group, batchdim)
    if torch_loader.has_indices(loader):
        return sources.Indexed(loader, group, batchdim)
    return Stream(loader, group, batchdim)


class ShardedDeviceLoader:
    """Gives each rank its own part of `loader`'s data, prefetched to `device`.

    All ranks take the same number of steps, with batches of the same size: where the data does not
    divide, samples are repeated, and `gather` drops them again. `loader`'s batch size is that of
    one rank. Under SPMD a rank is a process, and the batch that it gets is the global one.

    Creating it, each step and `gather` are collective: all ranks must do them, in the thread that
    traces. The keyword arguments are those of `MpDeviceLoader`.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str,
        *,
        batchdim: int = 0,
        batches_per_execution: int = 1,
        loader_prefetch_size: int = 16,
        device_prefetch_size: int = 8,
        host_to_device_transfer_threads: int = 1,
        input_sharding: Any = None,
    ) -> None:
        _require_loader(loader)
        _at_least(0, batchdim=batchdim)
        _at_least(
            1,
            batches_per_execution=batches_per_execution,
            loader_prefetch_size=loader_prefetch_size,
            device_prefetch_size=device_prefetch_size,
            host_to_device_transfer_threads=host_to_device_transfer_threads,
        )
        device = torch.device(device)
        if device.type != "xla":
            raise ValueError(
                f"ShardedDeviceLoader expected an XLA device, got {device}; "
                "pass torch_xla.device()."
            )
        if input_sharding is not None and not xr.is_spmd():
            raise ValueError(
                "input_sharding needs SPMD; call xr.use_spmd() first, or leave it out."
            )
        self._batchdim, self._batches_per_execution = batchdim, batches_per_execution
        self._depths = loader_prefetch_size, device_prefetch_size
        self._threads = host_to_device_transfer_threads
        self._group = HostGroup()
        if xr.is_spmd():
            self._placement: Placement = SpmdPlacement(device, self._group, input_sharding)
        else:
            self._placement = Placement(torch_xla.device() if device.index is None else device)
        self._source = _choose_source(loader, self._group, batchdim)
        self._may_reorder = torch_loader.may_reorder(loader)
        self._run: Pipeline[_Ready] | None = None
        self._finished = False
        self._step: Step | None = None

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on all ranks."""
        return len(self._source)

    def gather(self, x: Any) -> Any:
        """All ranks' results for the current batch, in the loader's order, without the padding.

        `x` is a tensor, an array or a list with one entry for each sample of the batch, or dicts,
        tuples, lists and dataclasses of those. Every rank gets the result, in the same structure.
        """
        if self._step is None:
            raise RuntimeError(
                "gather needs a current batch, but the loader is not being iterated; "
                "call it inside the loop, on each step's results."
            )
        return self._step.collect(x)

    def _prepare(self, local: LocalBatch) -> _Ready:
        layout = Layout((local.share.rows,), self._batchdim)
        with torch.no_grad():
            on_device = self._placement.upload(local.batch, layout)
        return _Ready(local, on_device, self._placement.form(local.batch, layout))

    def _level(self, ready: _Ready | None, shares: list[Share]) -> _Ready:
        """Ranks with their own data can differ. Make this one's batch as long as the longest."""
        lengths = [share.rows for share in shares]
        rows, mine = max(lengths), shares[self._group.rank]
        batch = ready.local.batch if ready else None
        if 0 in lengths:
            lent = self._group.broadcast(batch, lengths.index(rows))
            batch = batch if mine.rows else lent
        if set(lengths) - {0, rows}:
            layout, root = Layout((mine.rows,), self._batchdim), lengths.index(rows)
            paths = set(layout.fitting(batch)) if self._group.rank == root else None
            paths = self._group.exchange(paths)[root]
            batch = layout.resize(batch, rows, paths) if 0 < mine.rows < rows else batch
        if ready and mine.rows == rows:
            return ready
        return self._prepare(LocalBatch(batch, Share(rows, mine.real)))

    def _real_rows(self, local: LocalBatch) -> Callable[[], list[int]] | None:
        """The search for them waits for a `gather`, since training has no use for it."""
        if not (self._may_reorder and local.has_copies and 0 < local.share.real < local.share.rows):
            return None
        return functools.cache(
            lambda: autodetect.real_rows(local.batch, local.share, self._batchdim)
        )

    def _next(self, run: Pipeline[_Ready], seen: set[Sighting]) -> tuple[Any, Step] | None:
        """Settle the next step with the other ranks. None at the end of the epoch."""

        def fetch() -> tuple[_Ready | None, Any]:
            if (ready := run.next()) is None:
                return None, None
            return ready, (tuple(ready.local.share), ready.form, ready.local.checksum)

        run.step()
        ready, notes = self._group.report(fetch)
        if not any(notes) or (self._source.drop_last and not all(notes)):
            return None
        shares = [Share(*note[0]) if note else _NOTHING for note in notes]
        usual = next(filter(None, notes))
        _, forms, checksums = zip(*(note or usual for note in notes), strict=True)
        self._group.require_equal(
            checksums,
            "the items of the stream, which began alike",
            "Splitting it would lose samples. Seed its private generators alike on all ranks. If "
            "it shuffles with the global ones, set num_workers to 1 or more.",
        )
        self._group.require_equal(
            forms,
            "the form of the batch",
            "Under SPMD they are parts of one batch; make collate_fn pad to a fixed length.",
        )
        batch = self._placement.finish(self._level(ready, shares).on_device)
        real_rows = self._real_rows(ready.local) if ready else None
        return batch, Step(self._group, shares, self._batchdim, real_rows, seen)

    def __iter__(self) -> Iterator[Any]:
        if self._run:
            self._run.join()
            if not self._finished:
                self._source.abandon()
        self._step, self._finished = None, False
        epoch = self._source.start(sum(self._depths))
        run = self._run = Pipeline(
            epoch.batches, epoch.feed, self._prepare, self._depths, self._threads
        )
        del epoch  # The workers end when the run lets go of them.
        seen: set[Sighting] = set()
        try:
            for count in itertools.count():
                if xp.get_tracer_marked_step():  # The profiler's StepTrace has just synced.
                    xp.set_tracer_marked_step(False)
                elif count % self._batches_per_execution == 0:
                    torch_xla.sync()
                if (found := self._next(run, seen)) is None:
                    break
                batch, self._step = found
                yield batch
                if self._run is not run:
                    raise RuntimeError(
                        "This pass over the loader ended when another one began; "
                        "use a second ShardedDeviceLoader for a nested loop."
                    )
            self._step, self._finished = None, True
            torch_xla.sync()
        finally:
            run.stop()
