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
import time
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.device.topology import require_libtpu
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank, give_each_device_a_rank

# After a failure: how long the other ranks get to raise and save, and then to obey SIGTERM.
_GRACE_SECONDS = 10.0
_TERMINATE_SECONDS = 10.0
_DYING_SECONDS = 2.0


class RankTraceback(Exception):
    """The cause of an exception that a rank raised in its own process."""


class _Outcome(NamedTuple):
    results: dict[int, Any] | None = None  # By device ordinal.
    error: BaseException | None = None
    traceback: str = ""

    @property
    def failed(self) -> bool:
        is_clean_exit = isinstance(self.error, SystemExit) and not self.error.code
        return self.error is not None and not is_clean_exit


def run_process(index: int, count: int, function: Callable[[], Any]) -> dict[int, Any]:
    """Start this process's devices and call the function for each, with one on this thread."""
    xla.start_replica(index, count)
    if xr.addressable_device_count() > 1:
        give_each_device_a_rank()
        return xla.run_on_each_device(function)
    results = {xr.global_ordinal(): function()}
    current_rank().failures.raise_unreported(settle=True)
    return results


def _portable(error: BaseException) -> BaseException:
    try:
        return pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")


def _serve(index: int, count: int, function: Callable[[], Any], pipe: Any) -> None:
    def announced() -> Any:
        if xr.addressable_device_count() == 1:
            pipe.send(xr.global_ordinal())
        return function()

    try:
        results = run_process(index, count, announced)
        current_rank().end(None)
        current_rank().failures.raise_unreported(settle=True)
        pipe.send(_Outcome(results))
    except BaseException as error:
        outcome = _Outcome(None, _portable(error), traceback.format_exc())
        pipe.send(outcome)  # Before the peers hear of it, so that theirs come later.
        current_rank().end(error if outcome.failed else None)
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
        self.name = f"process {index}"
        self.outcome: _Outcome | None = None

    def listen(self) -> None:
        is_alive = self.process.is_alive()
        try:
            while self.outcome is None and self.pipe.poll():
                if isinstance(news := self.pipe.recv(), int):
                    self.name = f"rank {news}"
                else:
                    self.outcome = news
        except (EOFError, ConnectionError):
            # A dying process closes its sockets first, so a peer may already have reported it.
            self.process.join(_DYING_SECONDS)
            is_alive = self.process.is_alive()
        if self.outcome is None and not is_alive:
            code = self.process.exitcode
            how = (
                f"exited with code {code}" if code >= 0 else f"died of {signal.Signals(-code).name}"
            )
            text = f"{self.name} (pid {self.process.pid}) {how} before its function returned."
            self.outcome = _Outcome(error=RuntimeError(text))

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self.pipe.send(None)


def _watch(ranks: list[_Process], deadline: float = math.inf) -> _Process | None:
    """Wait until all have ended, or for a while after one has failed. Returns that one."""
    culprit = None
    while (running := [rank for rank in ranks if not rank.outcome]) and time.monotonic() < deadline:
        multiprocessing.connection.wait([rank.pipe for rank in running], 0.2)
        for rank in running:
            rank.listen()
        failed = [rank for rank in running if rank.outcome and rank.outcome.failed]
        if failed and deadline == math.inf:
            culprit = min(failed, key=_is_victim)
            deadline = time.monotonic() + _GRACE_SECONDS
            assert culprit.outcome
            cause = culprit.outcome.traceback or f"{culprit.outcome.error}\n"
            print(f"{culprit.name} failed, so the job ends:\n{cause}", end="", file=sys.stderr)
            sys.stderr.flush()
    return culprit


def _is_victim(rank: _Process) -> bool:
    return rank.outcome is not None and isinstance(rank.outcome.error, CollectiveError)


def _end(ranks: list[_Process]) -> None:
    """Processes that have done their work may take as long as they need to exit."""
    is_clean = all(rank.outcome and not rank.outcome.failed for rank in ranks)
    for rank in ranks:
        if rank.outcome:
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
    "One rank's exception is printed at once and ends the job. A rank runs on its main thread",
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
    for rank in [culprit] if culprit else ranks:
        assert rank.outcome
        if error := rank.outcome.error:
            if not (text := rank.outcome.traceback):
                raise error
            error.add_note(f"Raised by {rank.name}.")
            raise error from RankTraceback(f"\n{text}")
        results |= rank.outcome.results or {}
    return results
