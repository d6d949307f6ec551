"""Waits for launched programs by reading an output of theirs on another thread.

Only a read reports a failed execution, and a read can be neither timed out nor interrupted.
torch_xla's completion callback is no substitute: it needs the GIL on one of the runtime's threads,
and torch_xla holds the GIL in several of its waits for those threads.
"""

import functools
import queue
import threading

import torch

from torch_xla_ext._compat import xla


class Read:
    """The read of one output that nothing else uses. Any thread may wait for it."""

    def __init__(self, output: torch.Tensor) -> None:
        global _last
        self.value = output  # A CPU tensor once `finish` has returned.
        self._error: Exception | None = None
        self._running = threading.Lock()
        self._running.acquire()
        _last = self._running
        start().put(self)

    def _run(self) -> None:
        try:
            [self.value] = xla.download_launched([self.value])
        except Exception as error:
            self._error = error
        self._running.release()

    def wait(self, seconds: float) -> bool:
        """Whether the program has ended, well or not, within this time."""
        return _is_released(self._running, seconds)

    def finish(self) -> None:
        if self._error:
            raise self._error


_last = threading.Lock()


def _is_released(lock: "threading.Lock", seconds: float) -> bool:
    if not lock.acquire(timeout=seconds):
        return False
    lock.release()
    return True


def all_end(seconds: float = -1) -> bool:
    """Wait for every read. One that returns while the interpreter shuts down aborts the process."""
    return _is_released(_last, seconds)


@functools.cache
def start() -> "queue.SimpleQueue[Read]":
    """One thread serves all reads, since a device runs its programs in order."""
    reads: queue.SimpleQueue[Read] = queue.SimpleQueue()

    def serve() -> None:
        while True:
            reads.get()._run()

    threading.Thread(target=serve, name="xlax-reader", daemon=True).start()
    return reads
