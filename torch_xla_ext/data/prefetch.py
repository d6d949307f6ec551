"""Queues between the training loop and the threads that work ahead of it."""

import atexit
import collections
import concurrent.futures
import functools
import queue
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, TypeVar

from torch_xla_ext.data import randomness

T = TypeVar("T")

_EXIT_SECONDS = 2.0
_running: "weakref.WeakSet[Run[Any]]" = weakref.WeakSet()


def _stop_all() -> None:
    """A thread that is inside torch when the interpreter ends can abort the process."""
    for run in list(_running):
        run.join(_EXIT_SECONDS)


@functools.cache
def _register_exit() -> None:
    atexit.register(_stop_all)


class Ahead(Generic[T]):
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
            target=self._run, args=(items,), name="xlax-loader", daemon=True
        )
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
        with self._changed:
            self._ended = True
            self._ready.clear()
            self._changed.notify_all()

    def join(self, seconds: float | None = None) -> None:
        self._thread.join(seconds)


class Feed(Generic[T]):
    """Items that only the training loop's thread may make, for another thread to use.

    `refill` gives the next few, and none at the end. When it is called depends only on the number
    of steps taken, so it may be a collective.
    """

    def __init__(self, refill: Callable[[], list[T]], ahead: int) -> None:
        self._refill, self._ahead = refill, ahead
        self._queue: queue.SimpleQueue[list[T]] = queue.SimpleQueue()
        self._stock, self._ended = 0, False
        self._top_up()

    def _top_up(self) -> None:
        while not self._ended and self._stock <= self._ahead:
            items = self._refill()
            self._queue.put(items)
            self._stock += len(items)
            self._ended = not items

    def step(self) -> None:
        self._stock -= 1
        self._top_up()

    def stop(self) -> None:
        self._queue.put([])

    def __iter__(self) -> Iterator[T]:
        while True:
            with randomness.idle():
                items = self._queue.get()
            if not items:
                return
            yield from items


def from_this_thread(items: Iterator[T], ahead: int) -> tuple[Iterator[T], Feed[Any]]:
    """An iterator for another thread, over items that this one makes when it steps the feed."""

    def refill() -> list[concurrent.futures.Future[T]]:
        outcome: concurrent.futures.Future[T] = concurrent.futures.Future()
        try:
            outcome.set_result(next(items))
        except StopIteration:
            return []
        except Exception as error:
            outcome.set_exception(error)
        return [outcome]

    feed = Feed(refill, ahead)
    return (outcome.result() for outcome in feed), feed


class Run(Generic[T]):
    """An epoch's threads: one reads the items, and others `prepare` them, keeping their order."""

    def __init__(
        self,
        items: Iterator[Any],
        feed: Feed[Any] | None,
        prepare: Callable[[Any], T],
        depths: tuple[int, int],
        threads: int,
    ) -> None:
        self._feed = feed
        self._pool = pool = concurrent.futures.ThreadPoolExecutor(threads, "xlax-loader")
        self._read = Ahead(randomness.in_turns(items), depths[0])
        self._prepared = Ahead((pool.submit(prepare, item) for item in self._read), depths[1])
        _register_exit()
        _running.add(self)

    def step(self) -> None:
        """Call this before each `next`."""
        if self._feed:
            self._feed.step()

    def next(self) -> T | None:
        future = next(self._prepared, None)
        return None if future is None else future.result()

    def stop(self) -> None:
        """This does not wait, as a data set may be stuck in a read."""
        self._prepared.stop()
        self._read.stop()
        if self._feed:
            self._feed.stop()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def join(self, seconds: float | None = None) -> None:
        self.stop()
        self._read.join(seconds)
        self._prepared.join(seconds)
        self._pool.shutdown()
