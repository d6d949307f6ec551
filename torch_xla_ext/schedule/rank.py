"""What one rank owns. A rank is one device, and the threads that trace for it."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext.guard import _native
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.schedule.completion import Completion
from torch_xla_ext.schedule.failures import Failures
from torch_xla_ext.schedule.in_flight import InFlight
from torch_xla_ext.schedule.scheduler import Scheduler
from torch_xla_ext.schedule.seeds import Seeds
from torch_xla_ext.schedule.steps import Steps

T = TypeVar("T")
EAGER = "torch_xla's eager mode"


class Rank:
    def __init__(self, thread: threading.Thread | None = None) -> None:
        """`thread` runs its program, if it shares the process with other ranks."""
        self.has_siblings = thread is not None
        self._has_ended = threading.Event()
        self.guards: list[Guard] = []  # Of its open groups that have other members.
        self.activity = _native.Activity()
        self.failures = Failures(self._fail_refused)
        self.completion = Completion(self.failures)
        self.in_flight = InFlight(self.failures, self.completion)
        self.seeds = Seeds(lambda: self.steps.before_seed())
        self.scheduler = Scheduler(self.failures, self.in_flight, self.seeds)
        self.steps: Steps = Steps(self.scheduler, thread or threading.main_thread())
        self._parts: dict[Any, Any] = {}
        self._endings: list[Callable[[BaseException | None], None]] = []

    def part(self, make: Callable[["Rank"], T]) -> T:
        """This rank's one `make(rank)`. It holds the state of a layer above, such as its groups."""
        if make not in self._parts:
            self._parts[make] = make(self)
        return self._parts[make]

    @functools.cached_property
    def launches_alone(self) -> bool | None:
        """Whether a subgroup can launch without the other devices. A probe sets it if unknown."""
        declared = getattr(xla.plugin(), "launches_alone", None)
        return declared() if declared else None

    def before_read(self, needs_collective: bool) -> None:
        """Launch the traced collectives if a read needs one, and wait for those in flight."""
        if needs_collective:
            self.scheduler.flush_for_read()
        self.in_flight.wait()

    def before_reading(self, tensors: Sequence[torch.Tensor]) -> None:
        """The same for these tensors. It raises if a stuck device would never deliver one."""
        self.steps.before_read(tensors)
        self.before_read(self.scheduler.needs_collective(tensors))
        self.failures.require_free_device(tensors)

    def at_end(self, ending: Callable[[BaseException | None], None]) -> None:
        self._endings.append(ending)

    def end(self, error: BaseException | None) -> None:
        """The rank's program has ended, well or with this error."""
        self._has_ended.set()
        for ending in self._endings:
            ending(error)

    def wait_for_siblings(self) -> None:
        """Call it before anything that may end the process, as they may be saving their work."""
        for rank in list(_by_device.values()):
            rank._has_ended.wait()

    def require_own_process(self, feature: str) -> None:
        if self.has_siblings:
            raise NotImplementedError(
                f"{feature} needs a process for each rank, but here the ranks are threads, as on "
                "TPU v2 and v3. See docs/tpu.md for what works there, or use a v4 or later."
            )

    def check_eager_mode(self) -> None:
        """Call it before tracing a program of ours, which turns the whole process's mode off."""
        if xla.is_eager():
            self.require_own_process(EAGER)

    def _fail_refused(self, number: int, error: Exception) -> None:
        """Otherwise this rank's next collective would meet the one that its peers are still in."""
        self.in_flight.fail_refused(number, error)
        if self.scheduler.may_hold_untracked(number):
            for guard in list(self.guards):
                guard.break_off("a program that may hold collectives", error)


_whole_process = Rank()
_by_device: dict[str, Rank] = {}
_setups: list[Callable[[Rank], None]] = []


def current_rank(device: torch.device | None = None) -> Rank:
    """That of this device, or else of the thread's, which autograd sets for its threads too."""
    if not _by_device:
        return _whole_process
    return _by_device[str(device or xla.default_device())]


def give_thread_a_rank() -> None:
    """For a process that drives each of its devices from a thread of its own."""
    rank = _by_device[xla.default_device()] = Rank(threading.current_thread())
    for setup in _setups:
        setup(rank)


def for_each_rank(setup: Callable[[Rank], None]) -> None:
    """Call it for the ranks of this process, and for those to come."""
    _setups.append(setup)
    for rank in [_whole_process, *_by_device.values()]:
        setup(rank)


@contextlib.contextmanager
def fused() -> Iterator[None]:
    """Make the tensor collectives in this block part of one graph with the work around them.

    You vouch that all ranks trace the same operators on the same shapes in it. Earlier work is
    launched when the outermost block begins, and its own when it ends. Any rank may read after it.
    """
    (rank := current_rank()).steps.before_work()
    with rank.scheduler.region(alike=True):
        yield
