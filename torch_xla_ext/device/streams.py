"""Streams and events for a device that runs all its work in the order in which it was traced.

All streams are that one queue. So whatever a stream is told to wait for is already ahead of it.
"""

import contextlib
import contextvars
import time
from collections.abc import Iterator
from typing import Any

from torch_xla_ext.device.index import Device, check_device
from torch_xla_ext.device.startup import is_initialized, prepare


def synchronize(device: Device = None) -> None:
    """Launch all traced work and wait for it. Unlike `torch_xla.sync()`, it ends no step."""
    check_device(device)
    if not is_initialized():
        return
    prepare()
    import torch_xla
    import torch_xla.core.xla_model as xm

    from torch_xla_ext._compat import xla
    from torch_xla_ext.schedule.rank import current_rank

    if xla.functionalizes():
        current_rank().scheduler.flush()
    else:  # A flush would launch nothing.
        torch_xla.sync()
    current_rank().in_flight.wait()
    xm.wait_device_ops()


class Event:
    """A point in the queue. One that keeps time waits for the device when it is recorded."""

    def __init__(
        self, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False
    ) -> None:
        if interprocess:
            raise NotImplementedError("An XLA event cannot be shared; use dist.barrier().")
        self._keeps_time = enable_timing
        self._time: float | None = None
        self._is_ahead = False  # Whether the device may not have reached it yet.

    def record(self, stream: "Stream | None" = None) -> None:
        self._is_ahead = True
        if self._keeps_time:
            self.synchronize()
            self._time = time.perf_counter()

    def wait(self, stream: "Stream | None" = None) -> None:
        """Later work follows it in any case."""

    def synchronize(self) -> None:
        if self._is_ahead:
            synchronize()
            self._is_ahead = False

    def query(self) -> bool:
        """It waits, since traced work would never finish while a loop polls for it."""
        self.synchronize()
        return True

    def elapsed_time(self, end_event: "Event") -> float:
        """In milliseconds. This includes the time for tracing and compiling."""
        if self._time is None or end_event._time is None:
            raise ValueError("Both events must be made with enable_timing=True, and be recorded.")
        return (end_event._time - self._time) * 1e3


class Stream:
    def __init__(self, device: Device = None, priority: int = 0) -> None:
        check_device(device)
        self.priority = priority
        self._outer: list[Stream] = []

    def __enter__(self) -> "Stream":
        self._outer.append(current_stream())
        set_stream(self)
        return self

    def __exit__(self, *_: Any) -> None:
        set_stream(self._outer.pop())

    def wait_event(self, event: Event) -> None:
        """Later work follows it in any case."""

    def wait_stream(self, stream: "Stream") -> None:
        """Later work follows it in any case."""

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        synchronize()

    def query(self) -> bool:
        return self.record_event().query()


_default = Stream()
_current = contextvars.ContextVar("stream", default=_default)  # Each thread has one, as on CUDA.


def default_stream(device: Device = None) -> Stream:
    return _default


def current_stream(device: Device = None) -> Stream:
    return _current.get()


def set_stream(stream: Stream) -> None:
    _current.set(stream)


@contextlib.contextmanager
def stream(stream: Stream | None) -> Iterator[None]:
    with stream or contextlib.nullcontext():
        yield
