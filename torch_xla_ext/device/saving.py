"""Keeps `torch.save` from emptying a file before it has read the tensors that go into it.

A read is where a device reports a failure, such as a lost peer. torch reads all XLA tensors while
it pickles, and writes only afterwards, but it opens the file first.
"""

import contextlib
import functools
import io
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch

_WHY = "Once the XLA runtime has started, leaves the file as it was if a tensor cannot be read"


class _OpenedOnUse:
    def __init__(self, open_writer: Callable[[], Any]) -> None:
        self._writer = functools.cache(open_writer)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer(), name)


@contextlib.contextmanager
def _deferred(open_writer: Callable[[], Any]) -> Iterator[_OpenedOnUse]:
    with contextlib.ExitStack() as stack:
        yield _OpenedOnUse(lambda: stack.enter_context(open_writer()))


@patch("torch.serialization:_open_zipfile_writer", when.IMPORT_TORCH_XLA, _WHY, "name_or_buffer")
def _open_writer(original: Callable[[Any], Any], name_or_buffer: Any) -> Any:
    if not (xla.runtime_started() and isinstance(name_or_buffer, str)):
        return original(name_or_buffer)
    return _deferred(functools.partial(original, name_or_buffer))


@patch(
    "torch.serialization:save",
    when.IMPORT_TORCH_XLA,
    _WHY,
    "obj f pickle_module pickle_protocol _use_new_zipfile_serialization",
    "_open_zipfile_writer _legacy_save",
)
def _save(original: Callable[..., None], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """The old format writes as it pickles, so it goes through memory."""
    is_zip = args[2] if len(args) > 2 else kwargs.get("_use_new_zipfile_serialization", True)
    if is_zip or not (xla.runtime_started() and isinstance(f, str | os.PathLike)):
        return original(obj, f, *args, **kwargs)
    original(obj, written := io.BytesIO(), *args, **kwargs)
    Path(f).write_bytes(written.getbuffer())
