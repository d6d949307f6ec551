"""The places where torch_xla reads and sets the device's seed."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch_xla_ext._compat import xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.device.random import follower
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.schedule.seeds import mix

_WHY = "Makes random numbers follow `torch.manual_seed`, wherever xlax cuts the graph"


@patch("torch_xla:_XLAC._xla_get_rng_seed", when.IMPORT_TORCH_XLA, _WHY, how=rebind)
@opaque
def _get_seed(original: Original, *args: Any, **kwargs: Any) -> Any:
    follower().before_use()
    return original(*args, **kwargs)


@patch("torch_xla:_XLAC._xla_set_rng_seed", when.IMPORT_TORCH_XLA, _WHY, how=rebind)
@opaque
def _set_seed(original: Original, *args: Any, **kwargs: Any) -> None:
    follower().before_change()
    original(*args, **kwargs)
    (seeds := current_rank().seeds).note_new_base()
    # This also restores a rank's own seed, which must not replace one that the ranks share.
    if seeds.first_shared is None:
        seeds.shared = xla.get_seed("")


@patch(
    "torch_xla.torch_xla:manual_seed",
    when.IMPORT_TORCH_XLA,
    "Also seeds the random values of DTensors",
    "seed device",
)
def _manual_seed(original: Original, seed: int, device: Any = None) -> None:
    original(seed, device)
    seeds = current_rank().seeds
    seeds.shared = seeds.initial = int(seed)


@patch(
    "torch_xla:_XLAC._get_base_seed_as_tensor",
    when.IMPORT_TORCH_XLA,
    "Gives a `torch.compile` graph a seed of its own, where it would repeat the step's first draws",
    how=rebind,
)
@opaque
def _seed_of_compiled_graph(original: Original, device: str) -> Any:
    follower().before_use()
    xla.set_seed(mix(xla.get_seed(device), 0), device)
    current_rank().seeds.note_new_base()
    return original(device)


@contextlib.contextmanager
def state_kept() -> Iterator[None]:
    follower().before_use()
    state = (seeds := current_rank().seeds).state()
    try:
        yield
    finally:
        seeds.set_state(state)
