"""Queues between the training loop and the threads that work ahead of it."""

import concurrent.futures
import queue
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from torch_xla_ext.data import randomness
from torch_xla_ext.utils.prefetch import Prefetcher

T = TypeVar("T")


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


class Pipeline(Generic[T]):
    """An epoch's threads: one reads the items, and others `prepare` them, keeping their order."""

    def __init__(
        self,
        items: Iterator[Any],
        feeds: Sequence[Feed[Any]],
        prepare: Callable[[Any], T],
        depths: tuple[int, int],
        threads: int,
    ) -> None:
        self._feeds = feeds
        self._pool = pool = concurrent.futures.ThreadPoolExecutor(threads, "xlax-upload")
        self._read = Prefetcher(randomness.in_turns(items), depths[0])
        self._prepared = Prefetcher((pool.submit(prepare, item) for item in self._read), depths[1])

    def step(self) -> None:
        """Call this before each `next`."""
        for feed in self._feeds:
            feed.step()

    def next(self) -> T | None:
        future = next(self._prepared, None)
        return None if future is None else future.result()

    def stop(self) -> None:
        """This does not wait, as a data set may be stuck in a read."""
        self._prepared.stop()
        self._read.stop()
        for feed in self._feeds:
            feed.stop()
        self._pool.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        self.stop()
        self._read.join()
        self._prepared.join()
        self._pool.shutdown()
