"""The places where torch_xla reads and sets the device's seed."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch_xla_ext._compat import xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device.random import follower
from torch_xla_ext.patching.registry import When, patch, rebind
from torch_xla_ext.schedule.scheduler import scheduler
from torch_xla_ext.schedule.seeds import mix

_Original = Callable[..., Any]
_WHY = "Makes random numbers follow `torch.manual_seed`, wherever xlax cuts the graph"
seeds = scheduler.seeds
follower.is_on = True


@patch("torch_xla:_XLAC._xla_get_rng_seed", When.IMPORT_TORCH_XLA, _WHY, how=rebind)
@opaque
def _get_seed(original: _Original, *args: Any, **kwargs: Any) -> Any:
    follower.before_use()
    return original(*args, **kwargs)


@patch("torch_xla:_XLAC._xla_set_rng_seed", When.IMPORT_TORCH_XLA, _WHY, how=rebind)
@opaque
def _set_seed(original: _Original, *args: Any, **kwargs: Any) -> None:
    follower.before_change()
    original(*args, **kwargs)
    seeds.note_new_base()
    # This also restores a rank's own seed, which must not replace one that the ranks share.
    if seeds.first_shared is None:
        seeds.shared = xla.get_seed("")


@patch(
    "torch_xla.torch_xla:manual_seed",
    When.IMPORT_TORCH_XLA,
    "Also seeds the random values of DTensors",
    "seed device",
)
def _manual_seed(original: _Original, seed: int, device: Any = None) -> None:
    original(seed, device)
    seeds.shared = int(seed)


@patch(
    "torch_xla:_XLAC._get_base_seed_as_tensor",
    When.IMPORT_TORCH_XLA,
    "Gives a `torch.compile` graph a seed of its own, where it would repeat the step's first draws",
    how=rebind,
)
@opaque
def _seed_of_compiled_graph(original: _Original, device: str) -> Any:
    follower.before_use()
    xla.set_seed(mix(xla.get_seed(device), 0), device)
    seeds.note_new_base()
    return original(device)


@contextlib.contextmanager
def state_kept() -> Iterator[None]:
    follower.before_use()
    state = seeds.state()
    try:
        yield
    finally:
        seeds.set_state(state)
