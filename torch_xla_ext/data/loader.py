"""The public loader, and its loop over the steps of an epoch."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.profiler as xp
import torch_xla.runtime as xr
from torch.utils.data import Dataset
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext.data import position, randomness, sharding, sources, torch_loader
from torch_xla_ext.data.gather import Step
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.placement import Placement, SpmdPlacement
from torch_xla_ext.data.position import Position
from torch_xla_ext.data.steps import Steps
from torch_xla_ext.schedule.rank import current_rank


def _at_least(minimum: int, **values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or value < minimum:
            raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}.")


class ShardedDeviceLoader:
    """Gives each rank its own part of `loader`'s data, prefetched to `device`.

    All ranks take the same number of steps: where the data does not divide, samples are repeated,
    and `gather` drops them again. `loader`'s batch size is that of one rank. `group` has the ranks
    that the data is split over, and `sharded` says whether `loader` has split it already. The
    other keyword arguments are those of `MpDeviceLoader`. See docs/data.md.

    All ranks of the group must create it, take each step and `gather`, in the thread that traces.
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
        current_rank().require_own_process("ShardedDeviceLoader")
        is_wrapper = isinstance(loader, MpDeviceLoader | ShardedDeviceLoader)
        if is_wrapper or isinstance(loader, Dataset) or not isinstance(loader, Iterable):
            advice = "pass the loader that it wraps" if is_wrapper else "wrap a data set in one"
            raise TypeError(f"Expected a DataLoader, got {type(loader).__name__}; {advice}.")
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
        if (device := torch.device(device)).type != "xla":
            raise ValueError(f"Expected an XLA device, got {device}; pass torch_xla.device().")
        if input_sharding is not None and not xr.is_spmd():
            raise ValueError("input_sharding needs SPMD; call xr.use_spmd() first.")
        self._loader, self._group = loader, HostGroup(group)
        self._every, self._threads = batches_per_execution, host_to_device_transfer_threads
        self._depths = loader_prefetch_size, device_prefetch_size
        self._placement = Placement(torch_xla.device() if device.index is None else device)
        if xr.is_spmd():
            self._placement = SpmdPlacement(device, self._group, batchdim, input_sharding)
        kind = sources.Indexed if torch_loader.has_indices(loader) else sources.Stream
        sharded = sharding.is_sharded(loader, self._group, sharded)
        self._source = kind(loader, self._group, batchdim, sharded)
        self._lengths: Sequence[Any] = self._group.exchange(torch_loader.length(loader))
        self._steps: Steps | None = None
        self._step: Step | None = None
        self._position, self._resuming = Position(self._group.size), False

    def __len__(self) -> int:
        """The number of steps in an epoch, which is the same on all ranks."""
        if not self._source.sharded:
            steps, rest = divmod(len(self._source.loader), self._group.size)
            return steps + bool(rest and not self._source.drop_last)
        if None in self._lengths:
            raise TypeError("The loader has no length, since its data set has none.")
        return int((min if self._source.drop_last else max)(self._lengths))

    def gather(self, x: Any, *, dim: int | None = None, samples: bool = False) -> Any:
        """All ranks' results for the current batch, in the loader's order, without the padding.

        `x` is a tensor, an array or a list with one entry for each sample, or a dict, tuple or
        dataclass of those. `dim` is the dimension that runs over the samples, by default `batchdim`
        or 0. With `samples`, a list of tensors holds samples even if it looks like columns.
        """
        if self._step is None:
            raise RuntimeError("gather needs a current batch; call it inside the loop.")
        if dim is not None and type(dim) is not int:
            raise TypeError(f"gather expected a whole number as dim, got {dim!r}.")
        if self._source.hides_padding:
            raise ValueError(
                "gather cannot drop the samples that the DistributedSampler repeats: it is for "
                "other ranks, or an __iter__ other than torch's hides them. Leave the sampler out."
            )
        return self._step.gather(x, (self._source.batchdim, 0) if dim is None else (dim,), samples)

    def state_dict(self) -> dict[str, Any]:
        """The position after the last batch given out. It is equal on all ranks; no collective."""
        return self._position.to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next pass go on from a saved position. All ranks must load the same one."""
        at = Position.from_dict(state_dict, self._group.size)
        counters, epochs = torch_loader.epoch_counters(self._loader), json.loads(at.set_epochs)
        for name in counters.keys() & epochs.keys():
            counters[name].set_epoch(epochs[name])
        if not at.step:
            randomness.restore(torch_loader.generators(self._loader), at.record(self._group.rank))
        self._position, self._resuming, self._step = at, True, None

    def _begin(self, steps: Steps) -> Iterator[tuple[Step, Position]]:
        """Start an epoch, or the rest of one."""
        loader, group, at = self._loader, self._group, self._position
        if at.step and not self._resuming:  # The last pass was left early.
            at = self._position = Position(group.size, at.epoch + 1)
        places = group.exchange(f"epoch {at.epoch}, step {at.step} {at.checksum[:8]}")
        group.require_equal(places, "where to go on", "Load the same state on every rank.")
        # Peers in other groups cannot be asked for their seed, and need not have the same.
        seed = at.epoch * group.size + group.rank if group.is_subgroup else None
        record = at.record(group.rank) if at.step else None
        draws = randomness.Draws(torch_loader.generators(loader), seed, record)
        epochs = {name: part.epoch for name, part in torch_loader.epoch_counters(loader).items()}
        at = at if at.step else at._replace(sharded=self._source.sharded)
        marks, batches = self._source.start(at, draws, sum(self._depths))
        note = position.follow(b"", marks), draws.record, epochs, torch_loader.length(loader)
        trails, records, all_epochs, self._lengths = zip(*group.exchange(note), strict=True)
        if at.step and position.checksum(trails) != at.checksum:
            raise ValueError(
                f"ShardedDeviceLoader cannot resume epoch {at.epoch}: its first {at.step} steps "
                "now hold other samples than when the state was saved. Build the loader as before, "
                "with the same data, batch size, workers and number for set_epoch. An order from "
                "persistent workers, or from elsewhere than its generators, cannot be repeated."
            )
        at = at._replace(generators=json.dumps(records), set_epochs=json.dumps(all_epochs[0]))
        return steps.run(steps.prefetch(batches, self._depths), at, list(trails))

    def __iter__(self) -> Iterator[Any]:
        if self._steps:
            self._steps.stop(wait=True)
        steps = self._steps = Steps(self._source, self._placement, self._threads)
        self._step = None
        try:
            run, self._resuming = self._begin(steps), False
            for count in itertools.count():
                if xp.get_tracer_marked_step():  # The profiler's StepTrace has just synced.
                    xp.set_tracer_marked_step(False)
                elif count % self._every == 0:
                    torch_xla.sync()
                self._step, self._position = next(run, (None, self._position))
                if self._step is None:
                    break
                yield self._step.batch
                if self._steps is not steps or self._resuming:
                    why = "with load_state_dict" if self._resuming else "when another one began"
                    raise RuntimeError(f"This pass over the loader ended {why}; begin a new loop.")
            group, generators = self._group, torch_loader.generators(self._loader)
            records = json.dumps(group.exchange(randomness.save(generators)))
            self._position = Position(group.size, self._position.epoch + 1, generators=records)
            self._source.has_ended = True
            torch_xla.sync()
        finally:
            steps.stop()
