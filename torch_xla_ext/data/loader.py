"""The public loader, and its loop over the steps of an epoch."""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr
from torch.utils.data import Dataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext.data import draws, position
from torch_xla_ext.data.autodetect import Sighting
from torch_xla_ext.data.choice import choose_source
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.placement import Placement, SpmdPlacement
from torch_xla_ext.data.position import Position
from torch_xla_ext.data.results import Step
from torch_xla_ext.data.sources import Start
from torch_xla_ext.data.steps import Steps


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


class ShardedDeviceLoader:
    """Gives each rank its own part of `loader`'s data, prefetched to `device`.

    All ranks take the same number of steps, with batches of the same size: where the data does not
    divide, samples are repeated, and `gather` drops them again. `loader`'s batch size is that of
    one rank. Under SPMD a rank is a process, and the batch that it gets is the global one.

    The data is split over `group`, by default all ranks. Ranks with the same place in different
    groups, such as tensor-parallel peers, get the same batches. `sharded` says whether `loader`
    gives each rank its own part already; by default the ranks compare their loaders to find out.
    The other keyword arguments are those of `MpDeviceLoader`.

    Creating it, each step and `gather` are collective: all ranks of the group must do them, in the
    thread that traces.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device | str,
        *,
        group: dist.ProcessGroup | None = None,
        sharded: bool | None = None,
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
        if sharded is not None and not isinstance(sharded, bool):
            raise TypeError(f"sharded must be True, False or None, got {sharded!r}.")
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
        self._loader, self._group = loader, HostGroup(group)
        if xr.is_spmd():
            self._placement: Placement = SpmdPlacement(
                device, self._group, batchdim, input_sharding
            )
        else:
            self._placement = Placement(torch_xla.device() if device.index is None else device)
        self._source = choose_source(loader, self._group, batchdim, sharded)
        self._steps: Steps | None = None
        self._finished = self._has_gathered = False
        self._step: Step | None = None
        self._position, self._resuming = Position(self._group.size), False

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on all ranks."""
        return len(self._source)

    def gather(self, x: Any, *, dim: int | None = None) -> Any:
        """All ranks' results for the current batch, in the loader's order, without the padding.

        `x` is a tensor, an array or a list with one entry for each sample of the batch, or dicts,
        tuples, lists and dataclasses of those. Every rank gets the result, in the same structure.
        `dim` is the dimension of its tensors that runs over the samples: by default `batchdim`, or
        0 where only that one has the batch's length.
        """
        if self._step is None:
            raise RuntimeError(
                "gather needs a current batch, but the loader is not being iterated; "
                "call it inside the loop, on each step's results."
            )
        self._has_gathered = True
        return self._step.collect(x, dim)

    def state_dict(self) -> dict[str, Any]:
        """The position after the batch that was given out last, whatever has been prefetched.

        This is no collective. The state is equal on all ranks, so one can save it for all.
        """
        return self._position.to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. All ranks must load the same one."""
        at = Position.from_dict(state_dict, self._group.size)
        if at.step:
            position.restore_set_epochs(self._loader, at.set_epochs)
        else:
            draws.restore(draws.private_generators(self._loader), at.record(self._group.rank))
        self._position, self._resuming, self._step = at, True, None

    def _begin(self) -> tuple[Steps, Position]:
        """Start an epoch, or the rest of one."""
        group, at = self._group, self._position
        if at.step and not self._resuming:  # The last pass was left early.
            at = self._position = Position(group.size, at.epoch + 1)
        group.require_equal(
            group.exchange(str(at)),
            "where the loader goes on",
            "Call load_state_dict on every rank, with the state of one step.",
        )
        # Peers in other groups cannot be asked for their seed, and need not have the same.
        seed = at.epoch * group.size + group.rank if group.is_subgroup else None
        random = draws.Draws(self._loader, seed, at.record(group.rank) if at.step else None)
        set_epochs = position.save_set_epochs(self._loader)
        epoch = self._source.start(Start(sum(self._depths), random, at.step, at.sharded))

        def skip() -> tuple[None, Any]:
            marks = epoch.discard(at.step) if epoch.skipped is None else epoch.skipped
            return None, (position.follow(b"", marks), random.record, set_epochs)

        trails, records, everyones_epochs = map(list, zip(*group.report(skip)[1], strict=True))
        if at.step and position.checksum(trails) != at.checksum:
            raise ValueError(
                f"ShardedDeviceLoader cannot resume epoch {at.epoch}: its first {at.step} steps "
                "now hold other samples than when the state was saved, so some would be lost and "
                "others repeated. Build the loader as before, with the same data, batch size and "
                "workers, and give set_epoch the same number. An order that comes from elsewhere "
                "than its generators, or from persistent workers, cannot be repeated."
            )
        opened = dataclasses.replace(
            at,
            generators=json.dumps(records),
            set_epochs=everyones_epochs[0],
            sharded=epoch.sharded,
        )
        steps = Steps(
            epoch,
            trails,
            group,
            self._placement,
            batchdim=self._batchdim,
            drop_last=self._source.drop_last,
            depths=self._depths,
            threads=self._threads,
        )
        steps.stopped = at.stopped
        return steps, opened

    def _end(self) -> None:
        records = self._group.exchange(draws.save(draws.private_generators(self._loader)))
        at = self._position
        self._position = Position(at.ranks, at.epoch + 1, generators=json.dumps(records))
        self._step, self._finished = None, True

    def __iter__(self) -> Iterator[Any]:
        if self._steps:
            self._steps.pipeline.join()
        if not self._finished:
            self._source.abandon()
        self._steps, self._step, self._finished = None, None, False
        steps, opened = self._begin()
        self._steps, self._resuming, self._has_gathered = steps, False, False
        seen: set[Sighting] = set()
        try:
            for count in itertools.count():
                if xp.get_tracer_marked_step():  # The profiler's StepTrace has just synced.
                    xp.set_tracer_marked_step(False)
                elif count % self._batches_per_execution == 0:
                    torch_xla.sync()
                if (found := steps.next()) is None:
                    break
                batch, shares = found
                self._step = Step(self._group, batch, shares, self._batchdim, seen)
                self._position = dataclasses.replace(
                    opened,
                    step=opened.step + steps.taken,
                    checksum=position.checksum(steps.trails),
                    stopped=steps.stopped,
                )
                yield batch
                if self._steps is not steps:
                    raise RuntimeError(
                        "This pass over the loader ended when another one began; "
                        "use a second ShardedDeviceLoader for a nested loop."
                    )
                if self._resuming:
                    raise RuntimeError(
                        "This pass over the loader ended with load_state_dict; "
                        "leave the loop, and begin a new one."
                    )
            self._end()
            if self._has_gathered:
                self._group.attempt(self._source.check_padding)
            torch_xla.sync()
        finally:
            steps.pipeline.stop()
