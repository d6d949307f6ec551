"""Keeps a group's calls in order while some of them run in the background."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch_xla_ext._futures import resolve

_Task = tuple["Future[Any]", Callable[[], Any]]


class Lane:
    """One thread that runs tasks in order. It starts with the first task.

    concurrent.futures has no daemon threads, and would wait at exit for a call that no peer joins.
    """

    def __init__(self) -> None:
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._last: Future[Any] | None = None

    def is_current_thread(self) -> bool:
        return threading.current_thread() is self._thread

    def submit(self, task: Callable[[], Any]) -> "Future[Any]":
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="xlax-lane", daemon=True)
            self._thread.start()
        future: Future[Any] = Future()
        self._last = future
        self._tasks.put((future, task))
        return future

    def backlog(self) -> "Future[Any] | None":
        """If the lane has work that a call must follow, a future of its end.

        The callbacks of a finished task count as its work, as they may make calls too.
        """
        if self._last is None or self.is_current_thread():
            return None
        end = self.submit(lambda: None)
        self._last = None
        return end

    def _run(self) -> None:
        while item := self._tasks.get():
            resolve(*item)
            del item

    def close(self) -> None:
        if self._thread and not self.is_current_thread():
            self._tasks.put(None)
            self._thread.join()
