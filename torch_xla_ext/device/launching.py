"""`torch_xla.launch`, `xmp.spawn` and `notebook_launcher`, as a launcher that watches its ranks.

torch_xla's own runs them in a pool and reads their results in order. So one rank's exception stays
hidden for as long as an earlier rank waits for it. It also runs a rank on a thread of the pool,
which can set no signal handler.
"""

import contextlib
import functools
import math
import multiprocessing.connection
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.device import threads, when
from torch_xla_ext.device.topology import require_libtpu
from torch_xla_ext.errors import CollectiveError, name_ranks
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank

# After a failure: how long the other ranks get to raise and save, and then to obey SIGTERM.
_GRACE_SECONDS = 10.0
_TERMINATE_SECONDS = 10.0
_DYING_SECONDS = 2.0


class RankTraceback(Exception):
    """The cause of an exception that a rank raised in its own process."""


class _Arrival(NamedTuple):
    ordinal: int
    ranks_in_process: int


class _Outcome(NamedTuple):
    results: dict[int, Any] | None = None  # By device ordinal.
    error: BaseException | None = None
    traceback: str = ""
    name: str = ""  # Of its rank, or else it is that of the whole process.

    @property
    def failed(self) -> bool:
        is_clean_exit = isinstance(self.error, SystemExit) and not self.error.code
        return self.error is not None and not is_clean_exit


def run_process(index: int, count: int, function: Callable[[], None]) -> None:
    """Start this process's devices and call the function for each: on this thread, if for one."""
    xla.start_replica(index, count)
    if xr.addressable_device_count() > 1:
        return threads.run_on_each_device(function)
    function()


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _serve(index: int, count: int, function: Callable[[], Any], pipe: Any) -> None:
    sending = threading.Lock()

    def send(news: _Arrival | _Outcome) -> None:
        with sending:
            pipe.send(news)

    def run_rank() -> None:
        rank, ordinal = current_rank(), xr.global_ordinal()
        try:
            send(_Arrival(ordinal, xr.addressable_device_count()))
            result = function()
            rank.failures.raise_unreported(settle=True)
            rank.end(None)
            rank.failures.raise_unreported(settle=True)
            send(_Outcome({ordinal: result}, name=f"rank {ordinal}"))
        except BaseException as error:
            outcome = _Outcome(None, _portable(error), traceback.format_exc(), f"rank {ordinal}")
            send(outcome)  # Before the peers hear of it, so that theirs come later.
            rank.end(error if outcome.failed else None)

    try:
        run_process(index, count, run_rank)
    except BaseException as error:
        send(_Outcome(None, _portable(error), traceback.format_exc()))
    # A peer's device may still need this one's, and a forked process runs no exit hooks.
    parent: Any = multiprocessing.parent_process()
    multiprocessing.connection.wait([pipe, parent.sentinel])


class _Process:
    """A process, as its parent sees it."""

    def __init__(self, context: Any, index: int, count: int, function: Callable[[], Any]) -> None:
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(index, count, function, theirs))
        self.process.start()
        theirs.close()
        self.outcomes: list[_Outcome] = []
        self._index, self._running = index, 1
        self._ordinals: list[int] = []

    @property
    def has_ended(self) -> bool:
        """Whether all its ranks have."""
        return not self._running

    def _note(self, news: _Arrival | _Outcome) -> None:
        if isinstance(news, _Arrival):
            self._ordinals.append(news.ordinal)
            self._running = news.ranks_in_process - len(self.outcomes)
        else:
            self._running = self._running - 1 if news.name else 0
            self.outcomes.append(news._replace(name=news.name or self._name()))

    def _name(self) -> str:
        return name_ranks(sorted(self._ordinals)) if self._ordinals else f"process {self._index}"

    def listen(self) -> list[_Outcome]:
        """The outcomes that are new."""
        is_alive, known = self.process.is_alive(), len(self.outcomes)
        try:
            while self._running and self.pipe.poll():
                self._note(self.pipe.recv())
        except (EOFError, ConnectionError):
            # A dying process closes its sockets first, so a peer may already have reported it.
            self.process.join(_DYING_SECONDS)
            is_alive = self.process.is_alive()
        if self._running and not is_alive:
            code = self.process.exitcode
            how = (
                f"exited with code {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
            )
            text = f"{self._name()} (pid {self.process.pid}) {how} before its function returned."
            self._note(_Outcome(error=RuntimeError(text)))
        return self.outcomes[known:]

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(None)


def _watch(ranks: list[_Process], deadline: float = math.inf) -> _Outcome | None:
    """Wait until all have ended, or for a while after one has failed. Returns that failure."""
    culprit = None
    while (running := [x for x in ranks if not x.has_ended]) and time.monotonic() < deadline:
        multiprocessing.connection.wait([rank.pipe for rank in running], 0.2)
        failed = [outcome for rank in running for outcome in rank.listen() if outcome.failed]
        if failed and deadline == math.inf:
            culprit = min(failed, key=lambda outcome: isinstance(outcome.error, CollectiveError))
            deadline = time.monotonic() + _GRACE_SECONDS
            cause = culprit.traceback or f"{culprit.error}\n"
            print(f"{culprit.name} failed, so the job ends:\n{cause}", end="", file=sys.stderr)
            sys.stderr.flush()
    return culprit


def _end(ranks: list[_Process]) -> None:
    """Processes that have done their work may take as long as they need to exit."""
    is_clean = all(rank.has_ended and not any(x.failed for x in rank.outcomes) for rank in ranks)
    for rank in ranks:
        if rank.has_ended:
            rank.release()
        else:
            rank.process.terminate()
    deadline = time.monotonic() + _TERMINATE_SECONDS
    try:
        for rank in ranks:
            rank.process.join(None if is_clean else max(deadline - time.monotonic(), 0))
    finally:
        for rank in ranks:
            rank.process.kill()
            rank.process.join()
            rank.pipe.close()


@patch(
    "torch_xla._internal.pjrt:run_multiprocess",
    when.IMPORT_TORCH_XLA,
    "One rank's exception is printed at once and ends the job. "
    "A rank with a process of its own runs on the main thread",
    "fn args start_method kwargs",
    "physical_chip_count _run_thread_per_device initialize_multiprocess",
)
def _run(
    original: Callable[..., Any], fn: Any, *args: Any, start_method: str = "spawn", **kwargs: Any
) -> dict[int, Any]:
    require_libtpu()  # The ranks would take the device that torch_xla fell back to for a choice.
    if xla.runtime_started() or (plugin := xla.plugin()) is None:
        return original(fn, *args, start_method=start_method, **kwargs)
    context, count = torch.multiprocessing.get_context(start_method), plugin.physical_chip_count()
    ranks: list[_Process] = []
    try:
        for index in range(count):
            ranks.append(_Process(context, index, count, functools.partial(fn, *args, **kwargs)))
        culprit = _watch(ranks)
    except KeyboardInterrupt:  # The ranks have had it too, and may be saving.
        _watch(ranks, time.monotonic() + _GRACE_SECONDS)
        raise
    finally:
        _end(ranks)
    results: dict[int, Any] = {}
    for outcome in [culprit] if culprit else [x for rank in ranks for x in rank.outcomes]:
        if error := outcome.error:
            if not (text := outcome.traceback):
                raise error
            error.add_note(f"Raised by {outcome.name}.")
            raise error from RankTraceback(f"\n{text}")
        results |= outcome.results or {}
    return results
