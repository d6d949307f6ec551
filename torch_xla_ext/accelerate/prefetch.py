"""One pass over a DataLoader, loaded ahead by a thread."""

import atexit
import contextlib
import copy
import itertools
import pickle
import queue
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

_END = object()
_DEPTH = 8
# How long `close` waits for a batch that is being loaded. A stream may never deliver it.
_CLOSE_SECONDS = 5.0


def _global_generators() -> bytes:
    return pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state()))


class Prefetcher:
    """Stands in for the DataLoader, whose `state_dict()` it gives as of the last batch taken.

    One thread consumes it. The loading thread touches only the DataLoader's iterator and the queue.
    A loader that draws from the global generators gets no such thread, since the order of its draws
    and the training loop's would then be left to chance.
    """

    def __init__(self, loader: Any, upload: Callable[[Any], Any], threaded: bool) -> None:
        self._loader, self._upload, self._threaded = loader, upload, threaded
        self._ready: queue.Queue[tuple[Any, Any, BaseException | None]] = queue.Queue(_DEPTH)
        self._closed = threading.Event()
        self._thread: threading.Thread | None = None
        self._state: Any = None
        if hasattr(loader, "state_dict"):
            self.state_dict = lambda: copy.deepcopy(self._state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        # Here, so that workers fork from the consumer's thread, and seeds are drawn in its order.
        source = iter(self._loader)
        self._state = self._snapshot()
        return self._take(source)

    def _snapshot(self) -> Any:
        stateful = hasattr(self._loader, "state_dict")
        return copy.deepcopy(self._loader.state_dict()) if stateful else None

    def _take(self, source: Iterator[Any]) -> Iterator[Any]:
        """Loading starts with the first request, which only rank 0 makes if it dispatches."""
        # The second batch tells, as a sampler that only shuffles once draws for the first.
        for position in itertools.count():
            before = _global_generators() if position == 1 and self._threaded else None
            batch = _END if self._closed.is_set() else next(source, _END)
            quiet = before is not None and before == _global_generators()
            self._state = self._snapshot()
            if batch is _END:
                return
            if quiet:
                break
            yield self._upload(batch)
        yield from self._take_from_thread(self._upload(batch), source)

    def _take_from_thread(self, first: Any, source: Iterator[Any]) -> Iterator[Any]:
        self._thread = threading.Thread(
            target=self._load, args=(source,), name="xlax-prefetch", daemon=True
        )
        self._thread.start()
        atexit.register(self.close)  # An upload during the runtime's shutdown would crash.
        yield first
        while not self._closed.is_set():
            batch, self._state, error = self._ready.get()
            if isinstance(error, StopIteration):
                return
            if error is not None:
                raise error
            yield batch

    def _load(self, source: Iterator[Any]) -> None:
        try:
            for batch in source:
                if self._closed.is_set():
                    return
                self._ready.put((self._upload(batch), self._snapshot(), None))
                if self._closed.is_set():
                    return
            self._ready.put((None, self._snapshot(), StopIteration()))
        except BaseException as error:
            self._ready.put((None, None, error))

    def close(self) -> None:
        self._closed.set()
        atexit.unregister(self.close)
        with contextlib.suppress(queue.Empty):
            while True:
                self._ready.get_nowait()
        # The garbage collector may call this on any thread.
        if self._thread and self._thread is not threading.current_thread():
            self._thread.join(_CLOSE_SECONDS)
