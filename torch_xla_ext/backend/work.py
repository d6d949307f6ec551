"""The handles that asynchronous calls return."""

import datetime
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d


class Work(dist.Work):
    """A call that `ready(seconds)` finds over, and that `complete(timeout)` waits for and ends.

    `complete` runs once, on the first thread that needs the outcome. `background` is the future of
    a call that makes progress by itself. With no arguments the work is already done.
    """

    def __init__(
        self,
        result: Any,
        ready: Callable[[float], bool] | None = None,
        complete: Callable[[float | None], Any] | None = None,
        background: "Future[Any] | None" = None,
    ) -> None:
        super().__init__()
        self._result, self._ready, self._complete = result, ready, complete
        self._background = background
        self._lock = threading.RLock()
        self._error: Exception | None = None
        self._source: int | None = None
        self._future: torch.futures.Future[Any] | None = None

    @classmethod
    def of_all(cls, works: Sequence["Work"], result: Any) -> "Work":
        def complete(timeout: float | None) -> None:
            for work in works:
                work.wait(datetime.timedelta(seconds=timeout or 0))

        return cls(result, lambda _: all(work.is_completed() for work in works), complete)

    def _settle(self, timeout: float | None = None) -> None:
        with self._lock:
            if self._complete:
                try:
                    self._source = self._complete(timeout)
                except Exception as error:
                    self._error = error
                self._complete = None

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        self._settle(timeout.total_seconds() if timeout else None)
        if self._error:
            raise self._error
        return True

    def is_completed(self) -> bool:
        if self._complete and self._ready and self._ready(0):
            self._settle()
        return self._complete is None

    def is_success(self) -> bool:
        self.is_completed()
        return self._error is None

    def exception(self) -> Exception | None:
        self.is_completed()
        return self._error

    def result(self) -> Any:
        self.wait()
        return self._result

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int:
        self.wait()
        if self._source is None:
            raise RuntimeError("source_rank() is only for the work of a receive.")
        return self._source

    _source_rank = source_rank

    def get_future(self) -> "torch.futures.Future[Any]":
        """On the device route this waits, so that callbacks trace on the caller's thread."""
        if self._future is None:
            future: torch.futures.Future[Any] = torch.futures.Future()

            def resolve(_: object = None) -> None:
                self._settle()
                if self._error:
                    future.set_exception(self._error)
                else:
                    future.set_result(self._result)

            # DDP's C++ takes an exception that Python set for a value, but not one that is raised.
            in_backward = c10d.backward_pass() is not None
            self._future = future.then(lambda done: done.value()) if in_backward else future
            if self._background:
                self._background.add_done_callback(resolve)
            else:
                resolve()
        return self._future
