"""Random values in a DTensor: the same on its replicas, and different on each shard.

torch gives each shard an offset into one Philox stream. XLA's generator has only a seed, so each
operator takes the next of a sequence of seeds that the ranks share, and mixes in the shard's index.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext.device import when
from torch_xla_ext.device.random import follower
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.schedule.seeds import State, mix

_TRACKER = "torch.distributed.tensor._random:OffsetBasedRNGTracker"
_WHY = "Gives the replicas of an XLA DTensor the same random values, and its shards different ones"


def _shard_number(spec: Any) -> int:
    number, mesh = 0, spec.mesh
    for placement, index, size in zip(
        spec.placements, mesh.get_coordinate() or (), mesh.shape, strict=False
    ):
        if placement.is_shard():
            number = number * size + index
    return number


@patch(f"{_TRACKER}.__init__", when.FIRST_GROUP, _WHY, "self device_mesh run_state_sync")
def _start(original: Original, tracker: Any, device_mesh: Any, run_state_sync: bool = True) -> None:
    if device_mesh.device_type != "xla":
        return original(tracker, device_mesh, run_state_sync)
    tracker._device, tracker._use_distribute_region = torch.device("xla"), True
    follower().before_use()
    shared = [current_rank().seeds.state().shared]
    if run_state_sync:  # As on GPUs, all ranks start from the state of rank 0.
        dist.broadcast_object_list(shared, 0)
    current_rank().seeds.shared = current_rank().seeds.first_shared = shared[0]


@patch(f"{_TRACKER}._distribute_region", when.FIRST_GROUP, _WHY, "self spec generator")
def _draw(
    original: Original, tracker: Any, spec: Any, generator: torch.Generator | None = None
) -> Iterator[None]:
    on_xla = spec.mesh.device_type == "xla"
    if not on_xla and tracker._device.type != "xla":
        yield from original(tracker, spec, generator)
        return
    if not (on_xla and tracker.distribute_region_enabled):  # A process has only one tracker.
        yield
        return
    follower().before_use()
    state = current_rank().seeds.state()
    if generator is None:
        seed, state = state.shared, state._replace(shared=mix(state.shared, 0))
    else:
        seed = int(torch.randint(2**62, (), generator=generator, device=generator.device))
    seed = mix(seed, 1 + _shard_number(spec))
    current_rank().seeds.set_state(State(seed, seed, state.shared))
    try:
        yield
    finally:
        current_rank().seeds.set_state(state)
