"""Finds out when launched programs end, and frees a device on which one never does."""

import queue
import threading

import torch

from torch_xla_ext._compat import _executor, xla
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.schedule.failures import Failures


class Read:
    """The CPU copy of an output that nothing else uses. Any thread may wait for it.

    It is lighter than a `Future`, whose cost would show in a small collective.
    """

    __slots__ = ("_latch", "done", "error", "output", "started", "value")

    def __init__(self, output: torch.Tensor | None) -> None:
        self.output, self.started, self.done = output, False, False
        self.value: torch.Tensor | None = None
        self.error: Exception | None = None
        self._latch = threading.Lock()
        self._latch.acquire()

    def run(self) -> None:
        if self.done:  # Two threads started it.
            return
        try:
            self._wait_for_device()
        except Exception as error:
            self.error = error
        self.output, self.done = None, True
        self._latch.release()

    def _wait_for_device(self) -> None:
        assert self.output is not None
        try:
            [self.value] = xla.download_launched([self.output])
        except RuntimeError:
            if not _executor.has_dropped():
                raise
            self.value = xla.read(self.output)

    def wait(self, seconds: float | None) -> bool:
        """Whether it has ended, well or not, within this time."""
        if not self.done and self._latch.acquire(timeout=-1 if seconds is None else seconds):
            self._latch.release()
        return self.done


class _End(Read):
    """Ends after the reads before it. With `idle`, it also waits for all other programs."""

    def __init__(self, failures: Failures, *, idle: bool) -> None:
        super().__init__(None)
        self._failures, self._idle = failures, idle

    def _wait_for_device(self) -> None:
        try:
            if self._idle:
                xla.wait_for_device()
        finally:
            self._failures.unstick()


class Completion:
    """Waits for programs by reading an output of each, on one thread, as they run in order.

    Only a read reports a failed execution, and a read can be neither timed out nor interrupted.
    torch_xla's completion callback is no substitute: it needs the GIL on one of the runtime's
    threads, and torch_xla holds the GIL in several of its waits for those threads.
    """

    def __init__(self, failures: Failures) -> None:
        self._failures = failures
        self._reads: queue.SimpleQueue[Read] = queue.SimpleQueue()
        # Made later: Python 3.13 cannot start a `Thread` that was made before a fork.
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """The first read does this too, but Python 3.12 starts no thread at exit."""
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="xlax-reader", daemon=True)
            self._thread.start()

    def _run(self) -> None:
        _executor.mark_helper_thread(True)
        while True:
            self._reads.get().run()

    def submit(self, read: Read) -> None:
        """Start a read, unless it has been started."""
        if not read.started:
            read.started = True
            self.start()
            self._reads.put(read)

    def doubt(self, error: CollectiveError, *, until_idle: bool = False) -> None:
        """A collective may never end. Nothing may wait for the device until its read has ended.

        One that nothing reads counts as ended once the device is idle.
        """
        if not self._failures.may_be_stuck:
            self._failures.stick(error)
            self.submit(_End(self._failures, idle=until_idle))

    def give_up(self, error: CollectiveError, *, until_idle: bool = False) -> None:
        """The same, but free the device if it can cancel."""
        if not abort_collectives(str(error)):
            self.doubt(error, until_idle=until_idle)

    def drain(self, grace: float | None) -> None:
        """Wait for every read, since one that returns during shutdown aborts the process."""
        if self._thread and self._thread.is_alive():
            self.submit(end := _End(self._failures, idle=True))
            if not end.wait(grace):
                abort_collectives("the process is exiting")
                end.wait(None)


def execution_counts() -> tuple[int, int]:
    """How many programs were launched and how many finished, since the metrics were cleared."""

    def samples(*names: str) -> int:
        return sum((xla.metric(name) or [0])[0] for name in names)

    finished = samples("ExecuteTime", "EagerOpExecuteTime", "ExecuteReplicatedTime")
    lazy = sum(xla.counter(name) or 0 for name in ("ExecuteComputation", "ExecuteReplicated"))
    return lazy + samples("RunCachedGraphInputData"), finished


def abort_collectives(reason: str) -> bool:
    """Free a stalled device, if its plugin offers a way. The TPU's does not."""
    abort = getattr(xla.plugin(), "abort_collectives", None)
    return bool(abort and abort(reason))
