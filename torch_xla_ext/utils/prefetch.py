"""Reads an iterator ahead on a thread."""

import atexit
import collections
import threading
from collections.abc import Iterable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

_EXIT_SECONDS = 2.0


class Prefetcher(Generic[T]):
    """Reads up to `depth` items ahead in a thread. An error arrives in the place of its item.

    One thread iterates, and any thread may call `stop`.
    """

    def __init__(self, items: Iterable[T], depth: int) -> None:
        self._depth = depth
        self._ready: collections.deque[T] = collections.deque()
        self._error: BaseException | None = None
        self._ended = False
        self._changed = threading.Condition()
        self._thread = threading.Thread(
            target=self._run, args=(items,), name="xlax-prefetch", daemon=True
        )
        # A thread that is inside torch when the interpreter ends can abort the process.
        atexit.register(self._stop_at_exit)
        self._thread.start()

    def _run(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                with self._changed:
                    if not self._ended:
                        self._ready.append(item)
                    self._changed.notify_all()
                    self._changed.wait_for(lambda: self._ended or len(self._ready) < self._depth)
                    if self._ended:
                        break
        except BaseException as error:
            self._error = error
        with self._changed:
            self._ended = True
            self._changed.notify_all()
        atexit.unregister(self._stop_at_exit)

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        with self._changed:
            self._changed.wait_for(lambda: self._ended or self._ready)
            if not self._ready:
                error, self._error = self._error, None
                raise error or StopIteration
            self._changed.notify_all()
            return self._ready.popleft()

    def stop(self) -> None:
        """This does not wait, as a data set may be stuck in a read."""
        with self._changed:
            self._ended = True
            self._ready.clear()
            self._changed.notify_all()

    def join(self, seconds: float | None = None) -> None:
        if self._thread is not threading.current_thread():  # The garbage collector runs anywhere.
            self._thread.join(seconds)

    def _stop_at_exit(self) -> None:
        self.stop()
        self.join(_EXIT_SECONDS)
