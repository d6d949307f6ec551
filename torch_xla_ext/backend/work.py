"""The handle that a call returns, and the one place that waits for a transfer."""

import datetime
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import autograd
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.errors import WaitTimeoutError
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.schedule.failures import Failures
from torch_xla_ext.transport.transfer import OVER, Flight
from torch_xla_ext.utils.futures import resolve


def wait_and_finish(
    failures: Failures,
    guard: Guard,
    call: Call,
    flight: Flight,
    patience: float | None = None,
    deadline: float | None = None,
) -> int | None:
    """If the flight fails or outlasts the deadline, so does the group, naming the rank at fault."""
    try:
        with guard.watching(call, flight.peers):
            guard.wait(
                call,
                flight.wait,
                suspects=flight.peers,
                notice_departures=not flight.notices_departures,
                timeout=deadline,
                patience=patience,
            )
            return flight.finish()
    except BaseException:
        if guard.failed and not flight.wait(0):
            flight.abort(guard.failure(call))
        failures.raise_unreported()  # This rank's own failure is the cause.
        raise


class _AllOf(Flight):
    def __init__(self, works: Sequence["Work"]) -> None:
        self.works = works

    @opaque
    def wait(self, seconds: float) -> bool:
        return all(work.is_completed() for work in self.works)


class _Future(torch.futures.Future[Any]):
    """Ctrl-C can interrupt its wait, and that of the futures that follow from it."""

    @opaque
    def wait(self) -> Any:
        if not self.done():
            done = threading.Event()
            self.add_done_callback(lambda _: done.set())
            done.wait()
        return super().wait()

    @opaque
    def then(self, callback: Callable[[Any], Any]) -> "_Future":
        follower = _Future()
        super().then(callback).add_done_callback(lambda done: resolve(follower, done.value))
        return follower


class Work(dist.Work):
    """`finish(call, flight, timeout)` runs to its end once, on the first thread that needs it."""

    _error: Exception | None = None
    _source: int | None = None
    _future: "torch.futures.Future[Any] | None" = None

    def __init__(self, result: Any, call: Any, flight: Flight, finish: Callable[..., Any]) -> None:
        super().__init__()
        self.call = call
        self._result, self._flight, self._finish = result, flight, finish
        if flight is not OVER:
            self._lock = threading.RLock()

    @classmethod
    def of_all(cls, works: Sequence["Work"], result: Any) -> "Work":
        def finish(call: None, flight: Flight, timeout: float | None) -> None:
            for work in works:
                work.wait(datetime.timedelta(seconds=timeout or 0))

        return cls(result, None, _AllOf(works), finish)

    def _settle(self, timeout: float | None = None) -> None:
        if self._flight is OVER:
            return
        with self._lock:
            if self._flight is not OVER:
                try:
                    self._source = self._finish(self.call, self._flight, timeout)
                except WaitTimeoutError:
                    raise
                except Exception as error:
                    self._error = error
                self._flight = OVER

    @opaque
    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self._flight is not OVER:
            self._settle(timeout.total_seconds() if timeout else None)
        if self._error:
            raise self._error
        return True

    @opaque
    def is_completed(self) -> bool:
        if self._flight.wait(0):
            self._settle()
        return self._flight is OVER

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

    @opaque
    def get_future(self) -> "torch.futures.Future[Any]":
        """On the device route this waits, so that callbacks trace on the caller's thread."""
        if self._future is None:
            future = _Future()
            # DDP's C++ takes an exception that Python set for a value, but not one that is raised.
            raising = functools.partial(
                torch.futures.Future.then, future, lambda done: done.value()
            )
            self._future = raising() if autograd.in_backward() else future
            if on_end := self._flight.on_end:
                on_end(lambda: resolve(future, self.result))
            else:
                resolve(future, self.result)
        return self._future
