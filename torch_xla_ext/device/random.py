"""The device's random state, and its part in `torch.manual_seed` and `fork_rng`."""

import os
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torch_xla_ext.device.index import Device
from torch_xla_ext.device.startup import is_initialized, prepare
from torch_xla_ext.patching.registry import When, patch

# A state is saved in checkpoints. It holds its version and the three seeds of `Seeds.state`.
_STATE, _VERSION = struct.Struct("<QQQQ"), 1
_UNSEEDED = 101  # The seed with which torch_xla starts.


def _seeds() -> Any:
    prepare()
    from torch_xla_ext.schedule.scheduler import scheduler

    return scheduler.seeds


def manual_seed(seed: int) -> None:
    seed = int(seed) % 2**64
    _seeds().set_state(seed, seed, seed)


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    """A CPU tensor of bytes. Setting it again repeats all later draws, in later steps too."""
    packed = _STATE.pack(_VERSION, *_seeds().state())
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    fits = isinstance(new_state, torch.Tensor) and new_state.dtype == torch.uint8
    fits = fits and new_state.shape == (_STATE.size,)
    version, *seeds = _STATE.unpack(bytes(new_state.tolist())) if fits else [None]
    if version != _VERSION:
        raise ValueError(
            f"Expected a state from torch.xla.get_rng_state(), got {new_state!r}. To set a seed, "
            "call torch.xla.manual_seed."
        )
    _seeds().set_state(*seeds)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)


class _Follower:
    """In an xlax job the device follows torch's seed, as a GPU does. Elsewhere it is left alone."""

    def __init__(self) -> None:
        self._pid: int | None = None  # Of the process that made an xlax group.
        self._earlier: int | None = None  # A seed that came before the device could take it.
        self.is_paused = False

    def is_active(self) -> bool:
        """Not in a DataLoader worker or a prefetching thread, which seed only their own draws."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        return self._pid == os.getpid() and on_main_thread

    def seed(self, seed: int) -> None:
        if self.is_paused:
            return
        self._earlier = None
        if self.is_active() and is_initialized():
            manual_seed(seed)
        else:
            self._earlier = seed

    def catch_up(self) -> None:
        """Call it once an xlax group exists. A seed that the device was given directly stays."""
        self._pid = os.getpid()
        if self._earlier is not None and is_initialized():
            if _seeds().state()[:2] == (_UNSEEDED, _UNSEEDED):
                manual_seed(self._earlier)
            self._earlier = None


follower = _Follower()


@patch(
    "torch.random:_seed_custom_device",
    When.IMPORT_TORCH,
    "In an xlax job, `torch.manual_seed` also seeds the XLA device, as it does a GPU",
    "seed",
)
def _seed(original: Callable[[int], None], seed: int) -> None:
    original(seed)
    follower.seed(seed)


@patch(
    "torch.random:fork_rng",
    When.IMPORT_TORCH,
    "Keeps `torch.manual_seed` in its block from changing the XLA device's later draws",
    "devices enabled _caller _devices_kw device_type",
)
def _fork_rng(
    original: Callable[..., Iterator[None]],
    devices: Any = None,
    enabled: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Iterator[None]:
    if not enabled or len(args) > 2 or "device_type" in kwargs or not follower.is_active():
        yield from original(devices, enabled, *args, **kwargs)
        return
    only_cpu = devices is not None and not (devices := list(devices))
    state = get_rng_state() if is_initialized() and not only_cpu else None
    was_paused, follower.is_paused = follower.is_paused, state is None
    try:
        yield from original(devices, enabled, *args, **kwargs)
    finally:
        follower.is_paused = was_paused
        if state is not None:
            set_rng_state(state)
