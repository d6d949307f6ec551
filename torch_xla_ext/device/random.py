"""The device's random state, and its part in `torch.manual_seed` and `fork_rng`."""

import contextlib
import dataclasses
import os
import struct
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from torch_xla_ext.device import when
from torch_xla_ext.device.index import Device
from torch_xla_ext.device.startup import is_initialized, prepare
from torch_xla_ext.patching.registry import patch

if TYPE_CHECKING:
    from torch_xla_ext.schedule.rank import Rank
    from torch_xla_ext.schedule.seeds import Seeds, State

# A state is saved in checkpoints. It holds its version and then the fields of a `State`.
_FORMATS = {1: struct.Struct("<QQQQ"), 2: struct.Struct("<QQQQ?")}
_VERSION = 2


def _seeds() -> "Seeds":
    from torch_xla_ext.schedule.rank import current_rank

    return current_rank().seeds


def manual_seed(seed: int) -> None:
    prepare()
    follower().adopt_thread()
    follower().seed(seed)


def seed() -> None:
    manual_seed(int.from_bytes(os.urandom(8)))


manual_seed_all, seed_all = manual_seed, seed


def initial_seed() -> int:
    """The seed that the device was last given."""
    get_rng_state()  # A seed may be waiting.
    return _seeds().initial


def get_rng_state(device: Device = None) -> torch.Tensor:
    """A CPU tensor of bytes. Setting it again repeats all later draws, in later steps too."""
    prepare()
    follower().before_use()
    packed = _FORMATS[_VERSION].pack(_VERSION, *_seeds().state())
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


def _unpack(state: object) -> "State":
    from torch_xla_ext.schedule.seeds import State

    if isinstance(state, torch.Tensor) and state.dtype == torch.uint8 and state.dim() == 1:
        packed = bytes(state.tolist())
        form = _FORMATS.get(int.from_bytes(packed[:8], "little"))
        if form and form.size == len(packed):
            return State(*form.unpack(packed)[1:])
    raise ValueError(
        f"Expected a state from torch.xla.get_rng_state(), got {state!r}. To set a seed, call "
        "torch.xla.manual_seed."
    )


def set_rng_state(new_state: torch.Tensor, device: Device = None) -> None:
    prepare()
    state = _unpack(new_state)
    follower().before_change()
    _seeds().set_state(state)


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)


@dataclasses.dataclass(eq=False)
class _Fork:
    """An open `fork_rng`. It takes the device's state only once its thread uses the device."""

    thread: threading.Thread
    seed: int | None  # The one that was waiting when it began.
    state: "State | None" = None
    initial: int = 0


class _Follower:
    """Makes a rank's device follow torch's seed, as a GPU does.

    The rank's threads are the main one and any that makes a group, draws on the device or ends a
    step. Another thread may be one that loads data, and seeds only its own draws. So its seed waits
    until it proves to be the rank's. Any seed waits for the runtime, which seeding must not start.
    """

    def __init__(self) -> None:
        self.is_on = False  # Whether the patches that call `before_use` are in place.
        self._has_group = False
        self._threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        # The main thread stands for all of the rank's threads here.
        self._waiting: weakref.WeakKeyDictionary[threading.Thread, int]
        self._waiting = weakref.WeakKeyDictionary()
        self._forks: list[_Fork] = []
        os.register_at_fork(after_in_child=self._after_process_fork)

    def turn_on(self) -> None:
        self.is_on = True

    def for_rank(self, rank: "Rank") -> "_Follower":
        """Ranks that share the process each begin with the seed that was set before the launch."""
        if not rank.has_siblings:
            return self
        own = _Follower()
        own.is_on = self.is_on
        own._waiting.update(self._waiting)
        return own

    def _after_process_fork(self) -> None:
        """A DataLoader's worker must not touch the runtime that it has inherited."""
        self.is_on = self.is_on and not is_initialized()

    def _caller(self) -> threading.Thread:
        thread = threading.current_thread()
        return threading.main_thread() if thread in self._threads else thread

    def _can_act(self) -> bool:
        return self.is_on and self._caller() is threading.main_thread() and is_initialized()

    def _waiting_seed(self, thread: threading.Thread) -> int | None:
        return self._waiting.get(thread, self._waiting.get(threading.main_thread()))

    def _give(self, seed: int | None) -> None:
        import torch_xla.runtime as xr

        # Under SPMD all processes must draw alike, and outside an xlax job their seeds may differ.
        if seed is not None and (self._has_group or not xr.is_spmd() or xr.process_count() == 1):
            _seeds().seed(seed)
            _seeds().initial = seed

    def seed(self, seed: int) -> None:
        if (caller := self._caller()) is threading.main_thread():
            self._waiting.clear()
        self._waiting[caller] = int(seed) % 2**64
        if self._can_act():
            self.before_use()

    def adopt_thread(self) -> None:
        """Take the calling thread for one of the rank's."""
        thread, main = threading.current_thread(), threading.main_thread()
        if thread in self._threads:
            return
        self._threads.add(thread)
        if (seed := self._waiting.pop(thread, None)) is not None:
            self._waiting[main] = seed
        for fork in tuple(self._forks):
            if fork.thread is thread:
                fork.thread = main

    def before_use(self) -> None:
        """Call it before a draw, the end of a step, or a look at the device's state."""
        self.adopt_thread()
        main = threading.main_thread()
        for fork in tuple(self._forks):
            if fork.thread is main and fork.state is None:
                self._give(fork.seed)
                fork.state, fork.initial = _seeds().state(), _seeds().initial
        self._give(self._waiting.pop(main, None))

    def before_change(self) -> None:
        """Call it before the device's state is set, which outdates all earlier seeds."""
        self.before_use()
        self._waiting.clear()

    def catch_up(self) -> None:
        """Call it once an xlax job has begun."""
        self._has_group = True
        self.adopt_thread()
        if self._can_act():
            self.before_use()

    @contextlib.contextmanager
    def forked(self) -> Iterator[None]:
        caller = self._caller()
        own_seed = self._waiting.get(caller)
        self._forks.append(fork := _Fork(caller, self._waiting_seed(caller)))
        try:
            if self._can_act():
                self.before_use()
            yield
        finally:
            self._forks.remove(fork)
            if fork.state is not None:
                _seeds().set_state(fork.state)
                _seeds().initial = fork.initial
            elif own_seed is not None:
                self._waiting[fork.thread] = own_seed
            elif fork.seed is not None and fork.thread is not caller:
                self._waiting[fork.thread] = fork.seed
            else:
                self._waiting.pop(fork.thread, None)


_before_ranks = _Follower()  # A program may set a seed before it imports torch_xla.


def follower() -> _Follower:
    """That of the current rank."""
    if not _before_ranks.is_on:
        return _before_ranks
    from torch_xla_ext.schedule.rank import current_rank

    return current_rank().part(_before_ranks.for_rank)


@patch(
    "torch.random:_seed_custom_device",
    when.IMPORT_TORCH,
    "`torch.manual_seed` also seeds the XLA device, as it does a GPU",
    "seed",
)
def _seed(original: Callable[[int], None], seed: int) -> None:
    original(seed)
    follower().seed(seed)


@patch(
    "torch.random:fork_rng",
    when.IMPORT_TORCH,
    "Also restores the XLA device's random state, where it would restore a GPU's",
    "devices enabled _caller _devices_kw device_type",
)
def _fork_rng(
    original: Callable[..., Iterator[None]],
    devices: Any = None,
    enabled: bool = True,
    *args: Any,
    **kwargs: Any,
) -> Iterator[None]:
    forks_xla = enabled and len(args) <= 2 and "device_type" not in kwargs
    if forks_xla and devices is not None:
        # torch would take the devices for GPUs.
        devices = list(devices)
        forks_xla = bool(devices) and follower().is_on and not torch.cuda.is_available()
        devices = [] if forks_xla else devices
    with follower().forked() if forks_xla else contextlib.nullcontext():
        yield from original(devices, enabled, *args, **kwargs)
