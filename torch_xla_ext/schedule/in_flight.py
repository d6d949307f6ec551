"""The collectives that the device may still be running, though their calls have returned.

A read cannot be timed out or interrupted. So before one, the reader waits here for these
collectives, under their groups' deadlines, and a rank that is lost is named.
"""

import collections
import contextlib
import time
from typing import NamedTuple

import torch

from torch_xla_ext._compat import _executor
from torch_xla_ext.errors import CollectiveError, afresh
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.schedule.completion import Completion, Read
from torch_xla_ext.schedule.failures import Failures

# How many programs with collectives, and how many steps, the host may be ahead of the device. Each
# holds its outputs' memory. A runtime with 32 programs queued blocks where nothing can guard it.
LIMIT = 8
# How long the device gets to finish its work after the caller has been told of a failure.
_GRACE_SECONDS = 5.0


class _Launch(NamedTuple):
    read: Read  # Of one of its outputs.
    calls: dict[Guard, Call]  # For each group with a collective in the program, the last one.
    fused: bool
    number: int  # Among all launches.


def _group_to_ask(launch: _Launch) -> tuple[Guard, Call]:
    """Of several groups in one program, wait to see which has lost a member."""
    *others, last = launch.calls.items()
    end = time.monotonic() + last[0].timeout
    while others and time.monotonic() < end:
        if (ended := launch.read.wait(1.0)) and not launch.read.error:
            break
        time.sleep(0.5 * ended)  # A dying rank closes its sockets one by one.
        for guard, call in launch.calls.items():
            if guard.failed or guard.peers.unreachable(guard.census()):
                return guard, call
        if ended:
            break
    return last


def _wait(launch: _Launch) -> None:
    """Ctrl-C ends only the wait. The program runs on, so that its results can still be saved."""
    guard, call = _group_to_ask(launch)
    # A fused program may run on for long after a peer has done its part and left.
    guard.wait(call, launch.read.wait, notice_departures=not launch.fused)
    if launch.read.error:
        with guard.watching(call):
            raise launch.read.error


class InFlight:
    """The thread that traces adds to it. Any thread may wait."""

    def __init__(self, failures: Failures, completion: Completion) -> None:
        self._failures, self._completion = failures, completion
        self.loss: CollectiveError | None = None  # Why the device has dropped a program.
        self._launches: collections.deque[_Launch] = collections.deque()
        self._traced: dict[Guard, Call] = {}
        self._steps = 0

    def add(self, read: Read, guard: Guard, call: Call) -> None:
        self._launches.append(_Launch(read, {guard: call}, False, _executor.launches()))
        if len(self._launches) > LIMIT:
            self._catch_up()

    def add_traced(self, guard: Guard, call: Call) -> None:
        """It is in flight once the graph is launched."""
        self._traced[guard] = call

    def add_graph(self, token: torch.Tensor) -> None:
        calls, self._traced = self._traced, {}
        if calls := {guard: call for guard, call in calls.items() if not guard.closed}:
            self._launches.append(_Launch(Read(token), calls, True, _executor.launches()))
            if len(self._launches) > LIMIT:
                self._catch_up()

    def count_step(self) -> None:
        self._steps = self._steps + 1 if self._launches else 0
        if self._steps > LIMIT:
            self._steps = 0
            self.wait(keep=min(len(self._launches) - 1, LIMIT // 2))

    def _catch_up(self) -> None:
        self._steps = 0
        self.wait(keep=LIMIT // 2)

    def merge_ended(self) -> None:
        """The device is idle. So one read can stand for all, and tell whether they failed."""
        if len(launches := list(self._launches)) > 1:
            calls = {guard: call for launch in launches for guard, call in launch.calls.items()}
            launches[-1].calls.update(calls)
            for launch in launches[:-1]:
                self._remove(launch)
        self._steps = 0

    def _remove(self, launch: _Launch) -> None:
        with contextlib.suppress(ValueError):  # Another thread was first.
            self._launches.remove(launch)

    def wait(self, keep: int = 0) -> None:
        """Wait for all but the last `keep`. A failure is raised once, so that a rank can save."""
        if not self._launches:
            return
        self._failures.raise_unreported()
        launches = list(self._launches)
        due = launches[: len(launches) - keep]
        for launch in due:
            self._completion.submit(launch.read)
        if len(due) > 1:  # Programs end in order, so sleep only once.
            due[-1].read.wait(0.05)
        for launch in due:
            told = next((guard for guard in launch.calls if guard.reported), None)
            if told and not (launch.read.wait(_GRACE_SECONDS) and not launch.read.error):
                return self._abandon(launch, told.failure(launch.calls[told]))
            try:
                _wait(launch)
            except (CollectiveError, torch.OutOfMemoryError) as error:
                self._failures.raise_unreported()  # This rank's own failure is the cause.
                if isinstance(error, CollectiveError):
                    self._abandon(launch, error)
                raise
            self._remove(launch)

    def _abandon(self, launch: _Launch, error: CollectiveError) -> None:
        self.loss = afresh(error)
        for each in list(self._launches):
            self._completion.submit(each.read)
        self._launches.clear()
        if not launch.read.wait(0):
            self._completion.give_up(self.loss)

    def doubt(self, error: CollectiveError) -> None:
        """A group has failed, and its collectives in flight may never end."""
        launches = list(self._launches)
        if any(guard.failed for launch in launches for guard in launch.calls):
            for launch in launches:
                self._completion.submit(launch.read)
            self._completion.doubt(error)

    def fail_refused(self, number: int, error: Exception) -> None:
        """The device has run no launch from this one on, and peers may be waiting in them."""
        for launch in list(self._launches):
            if launch.number >= number:
                for guard, call in launch.calls.items():
                    guard.break_off(call, error)
                self._remove(launch)

    def fail_traced(self, error: Exception) -> None:
        calls, self._traced = self._traced, {}
        for guard, call in calls.items():
            guard.break_off(call, error)
