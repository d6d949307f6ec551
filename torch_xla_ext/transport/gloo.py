"""The life of a group's Gloo context."""

import contextlib
import datetime
import functools
import os
import re
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d, torch_2_8
from torch_xla_ext.utils.futures import arrives, in_background

# Gloo's own timeout would name no rank, so the guard keeps the deadlines.
_NEVER = datetime.timedelta(days=365)
_UNUSED_TAG = 2**31 - 1
_SHORT_RECORDS = "GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER"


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


@contextlib.contextmanager
def _with_short_records() -> Iterator[None]:
    """Otherwise each rank's record, which all others fetch, has a number for every rank."""
    before = os.environ.get(_SHORT_RECORDS)
    os.environ[_SHORT_RECORDS] = "1"
    try:
        yield
    finally:
        del os.environ[_SHORT_RECORDS]
        if before is not None:
            os.environ[_SHORT_RECORDS] = before


class _Shared:
    """Threads that connect at the same time share one change of the process's state."""

    def __init__(self, change: Callable[[], contextlib.AbstractContextManager[None]]) -> None:
        self._change, self._made = change, contextlib.ExitStack()
        self._lock, self._users = threading.Lock(), 0

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._made.enter_context(self._change())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._made.close()


_quiet, _short_records = _Shared(_without_greeting), _Shared(_with_short_records)


def _create(
    store: dist.Store, rank: int, size: int, address: str, seconds: float, lazy: bool = False
) -> Any:
    backend = c10d.bindings.ProcessGroupGloo
    devices = [backend.create_device(hostname=address, lazy_init=lazy)]
    is_final = torch_2_8.GLOO_TIMEOUT_IS_FINAL  # It can do without one: the ranks have just met.
    timeout = _NEVER if is_final and not lazy else datetime.timedelta(seconds=seconds)
    options = c10d.options(c10d.GlooOptions, _devices=devices, _timeout=timeout)
    options._threads = 1 if lazy else options._threads
    gloo = backend(store, rank, size, options)
    if not (is_final or lazy):
        gloo.set_timeout(_NEVER)
    return gloo


def connect(
    store: dist.Store, rank: int, size: int, address: str, seconds: float, *, lazy: bool = False
) -> Any:
    """A `lazy` context opens a socket to a peer only when a call first needs it."""
    with _quiet, _short_records:
        return _create(store, rank, size, address, seconds, lazy)


class _Records(dist.Store):
    """Stands in for a store. Gloo sets one key, and then gets that of every rank."""

    def __init__(self) -> None:
        super().__init__()
        self.own: Future[tuple[str, str]] = Future()
        self.all: Future[dict[str, str]] = Future()

    def set(self, key: str, value: Any) -> None:
        self.own.set_result((key, value.hex()))

    def wait(self, *_: Any) -> None:
        self.all.result()

    def get(self, key: str) -> bytes:
        return bytes.fromhex(self.all.result()[key])


def connect_without_store(
    rank: int,
    size: int,
    address: str,
    seconds: float,
    *,
    share: Callable[[Any], list[Any]],
    wait: Callable[[Callable[[float], bool]], None],
) -> Any:
    """The store's host may have left by now. `share` gives every rank's JSON value.

    `wait` returns once its argument, which waits for the given seconds, is true.
    """
    records = _Records()
    try:
        with _short_records:
            context = in_background(lambda: _create(records, rank, size, address, seconds))
            while not arrives(records.own, 0.1):
                if context.done():
                    return context.result()
        everyones = dict(share(records.own.result()))
        with _quiet:  # Only now, when all ranks are here, so that it lasts a moment.
            records.all.set_result(everyones)
            wait(functools.partial(arrives, context))
    finally:
        records.all.cancel()  # Ends the thread, unless the records have come.
    return context.result()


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
