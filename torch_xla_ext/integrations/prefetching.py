"""Loads a DataLoader's batches ahead on a thread, for accelerate and Lightning."""

import copy
import itertools
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any

from torch_xla_ext.data import randomness
from torch_xla_ext.schedule.rank import Rank, current_rank
from torch_xla_ext.utils.prefetch import Prefetcher

_END = object()
_DEPTH = 8
# How long the end of a pass waits for a batch that is being loaded. A stream may never deliver it.
_CLOSE_SECONDS = 5.0


def _latest_passes(_rank: Rank) -> weakref.WeakValueDictionary[Any, Generator[Any, None, None]]:
    return weakref.WeakValueDictionary()


class PrefetchedLoader:
    """Stands in for the DataLoader, whose `state_dict()` it gives as of the last batch taken.

    One thread consumes it. The loading thread touches only the DataLoader's iterator.
    A loader that draws from the global generators gets no such thread, since the order of its draws
    and the training loop's would then be left to chance.
    """

    def __init__(self, loader: Any, upload: Callable[[Any], Any], threaded: bool) -> None:
        self._loader, self._upload, self._threaded = loader, upload, threaded
        self._state: Any = None
        if hasattr(loader, "state_dict"):
            self.state_dict = lambda: copy.deepcopy(self._state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        passes = current_rank().part(_latest_passes)
        # Persistent workers have one iterator for all passes, which an unfinished one must let go.
        if self._loader.persistent_workers and (unfinished := passes.get(self._loader)):
            unfinished.close()
        # Here, so that workers fork from the consumer's thread, and seeds are drawn in its order.
        source = iter(self._loader)
        self._state = self._snapshot()
        batches = passes[self._loader] = self._take(source)
        return batches

    def _snapshot(self) -> Any:
        stateful = hasattr(self._loader, "state_dict")
        return copy.deepcopy(self._loader.state_dict()) if stateful else None

    def _take(self, source: Iterator[Any]) -> Generator[Any, None, None]:
        """Loading starts with the first request, which only rank 0 makes if it dispatches."""
        loaded, prefetcher = self._load(source), None
        try:
            for position in itertools.count():
                # The second batch tells, as a sampler that only shuffles once draws for the first.
                before = randomness.save() if position == 1 and self._threaded else None
                batch, self._state = next(prefetcher or loaded, (_END, self._state))
                if batch is _END:
                    return
                if before is not None and before == randomness.save():
                    prefetcher = Prefetcher(loaded, _DEPTH)
                yield batch
        finally:
            if prefetcher:
                prefetcher.stop()
                prefetcher.join(_CLOSE_SECONDS)

    def _load(self, source: Iterator[Any]) -> Iterator[tuple[Any, Any]]:
        """Each batch on the device, with the loader's state after it."""
        while (batch := next(source, _END)) is not _END:
            yield self._upload(batch), self._snapshot()
        yield _END, self._snapshot()
