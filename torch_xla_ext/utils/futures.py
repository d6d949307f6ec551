"""Futures whose threads never keep the process from exiting.

concurrent.futures has no daemon threads, and would wait at exit for a call that no peer joins.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any


def resolve(future: Any, task: Callable[[], Any]) -> None:
    """Give a future, which may be torch's, the task's result or its error."""
    try:
        result = task()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def in_background(task: Callable[[], Any]) -> Future[Any]:
    """Run a blocking call on a thread of its own, so that the caller can keep a deadline."""
    future: Future[Any] = Future()
    threading.Thread(target=resolve, args=(future, task), name="xlax-wait", daemon=True).start()
    return future


def arrives(future: Future[Any], seconds: float | None) -> bool:
    """Whether the future is done, well or not, within this time."""
    with contextlib.suppress(TimeoutError):
        future.exception(seconds)
        return True
    return False


class SerialExecutor:
    """One thread that runs tasks in order. One thread at a time may submit them."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self.thread_id: int | None = None  # For callers that cannot afford a Python call.
        self.is_used = False  # Since `backlog` was last asked.

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        if self._thread.ident is None:
            self._thread.start()
            self.thread_id = self._thread.ident
        future: Future[Any] = Future()
        self.is_used = True
        self._tasks.put((future, task))
        return future

    def backlog(self) -> Future[Any] | None:
        """If tasks came since the last time that this was asked, a future of their end.

        The callbacks of a finished task count as its work, as they may submit tasks too.
        """
        if not self.is_used or self.is_current_thread():
            return None
        end = self.submit(lambda: None)
        self.is_used = False
        return end

    def _run(self) -> None:
        while item := self._tasks.get():
            resolve(*item)
            del item

    def close(self, *, wait: bool = True) -> None:
        if self._thread.is_alive() and not self.is_current_thread():
            self._tasks.put(None)
            self._thread.join(None if wait else 0)
