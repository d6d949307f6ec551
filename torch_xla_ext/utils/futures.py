"""Futures whose threads never keep the process from exiting.

concurrent.futures has no daemon threads, and would wait at exit for a call that no peer joins.
"""

import collections
import contextlib
import queue
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any


def _resolve(future: Future[Any], task: Callable[[], Any]) -> None:
    try:
        result = task()
    except Exception as error:
        future.set_exception(error)
    else:
        future.set_result(result)


def in_background(task: Callable[[], Any]) -> Future[Any]:
    """Run a blocking call on a thread of its own, so that the caller can keep a deadline."""
    future: Future[Any] = Future()
    threading.Thread(target=_resolve, args=(future, task), name="xlax-wait", daemon=True).start()
    return future


def arrives(future: Future[Any], seconds: float | None) -> bool:
    """Whether the future is done, well or not, within this time."""
    with contextlib.suppress(TimeoutError):
        future.exception(seconds)
        return True
    return False


class Lanes:
    """Runs the tasks of each key in order. A key has a thread only while it has tasks."""

    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._queues: dict[Hashable, collections.deque[tuple[Future[Any], Any]]] = {}

    def submit(self, key: Hashable, task: Callable[[], Any]) -> Future[Any]:
        future: Future[Any] = Future()
        with self._lock:
            if key not in self._queues:
                threading.Thread(
                    target=self._run, args=(key,), name=self._name, daemon=True
                ).start()
            self._queues.setdefault(key, collections.deque()).append((future, task))
        return future

    def _run(self, key: Hashable) -> None:
        while True:
            with self._lock:
                if not self._queues[key]:
                    del self._queues[key]
                    return
                item = self._queues[key].popleft()
            _resolve(*item)


class SerialExecutor:
    """One thread that runs tasks in order. One thread at a time may submit them."""

    def __init__(self, name: str) -> None:
        self._tasks: queue.SimpleQueue[tuple[Future[Any], Any] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)
        self._used = False

    def start(self) -> None:
        """The first task does this too."""
        if self._thread.ident is None:
            self._thread.start()

    def is_current_thread(self) -> bool:
        return self._thread.ident is not None and threading.current_thread() is self._thread

    def submit(self, task: Callable[[], Any]) -> Future[Any]:
        self.start()
        future: Future[Any] = Future()
        self._used = True
        self._tasks.put((future, task))
        return future

    def backlog(self) -> Future[Any] | None:
        """If tasks came since the last time that this was asked, a future of their end.

        The callbacks of a finished task count as its work, as they may submit tasks too.
        """
        if not self._used or self.is_current_thread():
            return None
        end = self.submit(lambda: None)
        self._used = False
        return end

    def _run(self) -> None:
        while item := self._tasks.get():
            _resolve(*item)
            del item

    def close(self) -> None:
        if self._thread.is_alive() and not self.is_current_thread():
            self._tasks.put(None)
            self._thread.join()
