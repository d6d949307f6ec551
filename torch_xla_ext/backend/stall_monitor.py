"""Notices a device that has stalled in a program for which no guarded call is waiting.

That covers fused, functional and `xm` collectives. A Python thread watches torch_xla's counts of
launched and finished programs, and feeds the native watchdog, which acts if that thread cannot.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Iterator

from torch_xla_ext._compat import xla
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.guard import _native, flight
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.guard.peers import Verdict
from torch_xla_ext.schedule import completion
from torch_xla_ext.schedule.rank import Rank
from torch_xla_ext.utils.futures import arrives, in_background

log = logging.getLogger("torch_xla_ext")

_TICK_SECONDS = 0.5
# A guarded call gets this long past its timeout to raise by itself.
_HEAD_START_SECONDS = 5.0
_GRACE_SECONDS = 5.0
# After an exception, a rank gets at least this long to save its work.
_SAVE_SECONDS = 120.0
# How long the device may go on when the process exits on an exception of its own.
_CRASH_SECONDS = 20.0


class StallMonitor(threading.Thread):
    def __init__(self, rank: Rank, guard: Guard) -> None:
        super().__init__(name="xlax-stall-monitor", daemon=True)
        peers = guard.peers
        self._rank, self.guard = rank, guard
        self._watchdog = _native.Watchdog(
            peers.contacts, peers.ranks, peers.global_rank, rank.activity
        )
        self._stopped = threading.Event()
        self._waiting = False

    def stop(self) -> None:
        """Stop once the device is idle: the group's last program may be one that stalls."""
        if not xla.runtime_started():
            return self._halt()
        try:
            halted = in_background(self._halt_when_idle)
        except RuntimeError:  # Called from an exit hook, so go on watching until the end.
            return
        arrives(halted, 1.0)

    def _halt_when_idle(self) -> None:
        try:
            xla.wait_for_device()
        finally:
            self._halt()

    def _halt(self) -> None:
        self._stopped.set()
        self.join()
        self._watchdog.stop()

    @contextlib.contextmanager
    def exiting(self) -> Iterator[None]:
        """The process has nothing left to save. It ends here if the block takes too long."""
        self._stopped.set()
        self.join()
        self._watchdog.feed(_GRACE_SECONDS if self.guard.failed else _CRASH_SECONDS, True)
        yield
        self._watchdog.stop()

    def _device_drains(self) -> bool:
        """Ask the device itself, as `clear_metrics()` skews the counts. This holds up launches."""
        return arrives(in_background(xla.wait_for_device), 1.0)

    def _report(self) -> None:
        guard = self.guard
        statuses = guard.census()
        cause, culprits = guard.peers.unreachable(statuses) or ("", [])
        me = guard.peers.global_rank
        summary = f"the XLA device of rank {me} has stalled for over {guard.timeout:g} s"
        text = f"{summary}{cause and ': '}{cause}\n{guard.peers.last_calls(statuses)}"
        self._rank.activity.save()
        shown = f"xlax: {text}{flight.whereabouts(self._rank.activity)}"
        log.error("%s", shown)
        guard.pronounce(Verdict(text, culprits))
        self._rank.completion.give_up(CollectiveError(shown, culprits), until_idle=True)

    def _show_waiting(self, waiting: bool) -> None:
        """To its peers, a rank that waits for its device may be a victim and not just late."""
        self._rank.activity.add_waiting(waiting - self._waiting)
        self._waiting = waiting

    def run(self) -> None:
        try:
            self._watch()
        finally:
            self._show_waiting(False)

    def _tick(self) -> bool:
        """Wait a moment. True once the monitor is stopped."""
        self._rank.failures.tell_peers()  # The rank's own thread may be waiting for them.
        return self._stopped.wait(_TICK_SECONDS)

    def _watch(self) -> None:
        while not xla.runtime_started():
            if self._tick():
                return
        stalled, skew, last_finished, reported = 0.0, 0, 0, False
        while True:
            launched, finished = completion.execution_counts()
            were_cleared = finished < last_finished
            skew = min(0 if were_cleared else skew, launched - finished)
            if finished != last_finished or launched - finished == skew:
                stalled, reported = 0.0, False
            last_finished = finished
            self._show_waiting(stalled > 0)

            limit = self.guard.timeout + _HEAD_START_SECONDS
            if stalled > limit and not reported:
                self._watchdog.feed(60.0, True)
                if self._device_drains():
                    stalled, skew = 0.0, launched - finished
                else:
                    self._report()
                    reported = True
            if self.guard.reported:
                limit += max(self.guard.timeout, _SAVE_SECONDS)
            self._watchdog.feed(limit + _GRACE_SECONDS - stalled, stalled > 0)

            start = time.monotonic()
            if self._tick():
                return
            stalled += min(time.monotonic() - start, 2 * _TICK_SECONDS)  # Not while suspended.
