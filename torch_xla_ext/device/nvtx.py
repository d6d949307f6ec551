"""`torch.xla.nvtx`: named ranges, which appear in the traces of `torch.profiler`."""

import threading
from typing import Any

from torch.autograd.profiler import record_function


class _Open(threading.local):
    def __init__(self) -> None:
        self.ranges: list[record_function] = []


_open = _Open()


def range(msg: str, *args: Any, **kwargs: Any) -> record_function:
    """A context manager, or a decorator."""
    return record_function(msg.format(*args, **kwargs))


def range_push(msg: str) -> int:
    """Open a range, and return its depth from 0."""
    _open.ranges.append(record_function(msg).__enter__())
    return len(_open.ranges) - 1


def range_pop() -> int:
    """Close the innermost range, and return its depth, or -1 if none is open."""
    if not _open.ranges:
        return -1
    _open.ranges.pop().__exit__(None, None, None)
    return len(_open.ranges)


def mark(msg: str) -> None:
    range_push(msg)
    range_pop()
