"""A call to a collective, as the ranks compare it and as errors show it."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

import torch

_OURS = os.path.dirname(os.path.dirname(__file__))
_LIBRARIES = f"{os.path.dirname(torch.__file__)}/", f"{_OURS}/", contextlib.__file__


def printable(text: str) -> str:
    """With escapes for all that a terminal would act on, or that UTF-8 cannot hold."""
    return text if text.isprintable() else ascii(text)[1:-1]


@functools.lru_cache(1024)
def _short_name(path: str) -> str:
    return printable(path.rpartition("/")[2])


def call_site() -> str:
    """The file and line of the innermost caller outside torch and this package.

    Only the stack can tell this, and errors need it to say where each rank made its call.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    if frame is None:
        return "a backward pass or callback"
    return f"{_short_name(frame.f_code.co_filename)}:{frame.f_lineno}"


def stack_of(thread: threading.Thread, depth: int = 100) -> str:
    """The innermost calls of a thread, one a line, for other ranks' errors and `xlax status`."""
    thread = thread if thread.is_alive() else threading.main_thread()
    frame = sys._current_frames().get(thread.ident or 0)
    calls = [(f.f_code, line) for f, line in traceback.walk_stack(frame)][:depth] if frame else []
    lines = [f"  {code.co_filename}:{line} in {code.co_name}" for code, line in reversed(calls)]
    return "\n".join(map(printable, lines))


class Operands(NamedTuple):
    """A call's tensors, for the flight record."""

    dtype: torch.dtype
    inputs: tuple[tuple[int, ...], ...]  # Their shapes.
    outputs: tuple[tuple[int, ...], ...]
    peer: int | None  # The root, or the other end of a message, by its rank in the group.


class Call(NamedTuple):
    name: str
    site: str
    detail: str = ""  # Must be equal on all ranks.
    own: str = ""  # Shown, but may differ.
    operands: Operands | None = None
    # Its place among the group's collectives; 0 until it begins, and for a message.
    number: int = 0

    def __str__(self) -> str:
        return f"{self.name}({', '.join(filter(None, [self.detail, self.own]))}) at {self.site}"
