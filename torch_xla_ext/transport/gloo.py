"""The life of a group's Gloo context."""

import contextlib
import datetime
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.utils import versions

# Gloo's own timeout would name no rank, so the guard keeps the deadlines.
_NEVER = datetime.timedelta(days=365)
_UNUSED_TAG = 2**31 - 1


@contextlib.contextmanager
def _without_greeting() -> Iterator[None]:
    """Keep Gloo's "Rank 0 is connected" line off stdout. Other output is only delayed."""
    with contextlib.suppress(AttributeError, ValueError):
        sys.stdout.flush()
    try:
        stdout = os.dup(1)
    except OSError:  # There is no stdout.
        yield
        return
    with open(stdout, "wb") as real, tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 1)
        try:
            yield
        finally:
            os.dup2(stdout, 1)
            captured.seek(0)
            real.write(re.sub(rb"\[Gloo\] Rank .*\n", b"", captured.read()))


class _Quiet:
    """Threads that connect at the same time share one swap of stdout."""

    def __init__(self) -> None:
        self._lock, self._users, self._swap = threading.Lock(), 0, contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._swap.enter_context(_without_greeting())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._swap.close()


_quiet = _Quiet()


def connect(store: dist.Store, rank: int, size: int, address: str, seconds: float) -> Any:
    backend = c10d.bindings.ProcessGroupGloo
    devices = [backend.create_device(hostname=address, lazy_init=False)]
    # torch 2.8 keeps the timeout of connecting for all later calls. The ranks have just met.
    is_final = versions.is_torch_2_8()
    timeout = _NEVER if is_final else datetime.timedelta(seconds=seconds)
    with _quiet:
        gloo = backend(
            store, rank, size, c10d.options(c10d.GlooOptions, _devices=devices, _timeout=timeout)
        )
    if not is_final:
        gloo.set_timeout(_NEVER)
    return gloo


def disconnect(gloo: Any) -> None:
    """Close the connections, which ends the operations that wait on them.

    Gloo has no call for this, but does it when a receive times out.
    """
    for peer in range(gloo.size()):
        if peer != gloo.rank():
            with contextlib.suppress(RuntimeError):
                gloo.recv([torch.empty(1, device="cpu")], peer, _UNUSED_TAG).wait(
                    datetime.timedelta(milliseconds=1)
                )
