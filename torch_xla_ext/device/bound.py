"""Launches a graph that no end of a step has kept small. That changes no random draw.

Cuts at a fixed count would fall anywhere in a loop's body, and each would make a new graph. So the
bound first looks for the loop's outermost place, and then cuts when the program is next there.
"""

import sys
import traceback
from types import FrameType

import torch
import torch_xla.runtime as xr

from torch_xla_ext._compat import _executor
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import index, when
from torch_xla_ext.patching.installers import run_once
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import Rank, current_rank, for_each_rank

# In tensors that the rank's own thread has made since the last launch.
LOOK, CUT, LIMIT = 60_000, 80_000, 100_000
# These packages trace with tensors that have no value, and launching those would crash.
_TRACERS = "torch_xla", "torch._dynamo", "torch.fx"
_CALLERS = (  # Their parts that only call the program or its operators.
    *(f"torch_xla.{name}" for name in ("torch_xla", "_internal.pjrt", "distributed.xla_multi")),
    *(f"torch_xla_ext.{name}" for name in ("cli", "integrations", "patching")),
    *(
        f"torch_xla_ext.device.{name}"
        for name in ("launching", "loops", "operators", "sampling", "threads")
    ),
)
_Place = tuple[int, list[tuple[int, int, int]]]


def _place(innermost: FrameType) -> _Place | None:
    """The depth and the calls of a stack, or None if nothing may be launched there."""
    calls = []
    for frame, _ in traceback.walk_stack(innermost):
        name = frame.f_globals.get("__name__", "")
        if name.startswith(_TRACERS) and not name.startswith(_CALLERS):
            return None
        # A model calls all its layers from one line.
        is_layer = frame.f_code is torch.nn.Module._call_impl.__code__
        calls.append((id(frame.f_code), frame.f_lasti, id(is_layer and frame.f_locals["self"])))
    return len(calls), calls


class _Bound:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._outermost: _Place | None = None
        rank.scheduler.after_launch = self.restart

    def restart(self) -> None:
        self._outermost = None
        in_thread = index.threads_are_ranks
        _executor.set_alarm(LOOK, _check_soon if in_thread else _check_now, in_thread)

    def check(self, tensors: int, frame: FrameType) -> None:
        rank = self._rank
        if tensors <= LOOK or not rank.steps.may_launch() or not (place := _place(frame)):
            return
        if tensors < CUT:
            self._outermost = min(place, self._outermost or place)
        elif place == self._outermost or tensors >= LIMIT:
            # The ranks may get here at different points of a graph that they must share.
            if not (rank.scheduler.has_xm or (xr.is_spmd() and xr.process_count() > 1)):
                rank.scheduler.flush()
            self.restart()


@opaque
def _check_now(tensors: int) -> None:
    current_rank().part(_Bound).check(tensors, sys._getframe(1))


def _check_soon(tensors: int) -> None:
    """This is called within an operator, since Python puts a call off only on the main thread."""

    def at_next_call_or_return(frame: FrameType, *_: object) -> None:
        if frame.f_code is not _check_soon.__code__:
            sys.setprofile(None)
            current_rank().part(_Bound).check(tensors, frame)

    if sys.getprofile() is None:
        sys.setprofile(at_next_call_or_return)


@patch(
    "torch_xla:_XLAC._xla_sync_live_tensors",
    when.XLAX_JOB,
    f"Is called before a graph grows past {LIMIT:,} tensors",
    "device",
    how=run_once,
)
def _install(_target: str) -> None:
    for_each_rank(lambda rank: rank.part(_Bound).restart())
