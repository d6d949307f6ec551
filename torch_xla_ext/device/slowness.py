"""Warns once if steps keep compiling, and once if an operator falls back to the CPU in each.

A healthy step costs a look at a few counters. Only a suspect job has its operators recorded, for a
few steps, to find the line at fault.
"""

import collections
import re
import sys
import sysconfig
import traceback
import warnings
from pathlib import Path

import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

from torch_xla_ext._compat import _executor, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.device.bound import LIMIT
from torch_xla_ext.guard.calls import call_site
from torch_xla_ext.patching.installers import run_once
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import for_each_rank

_WARM_UP = 3
# A counter is suspect if it rose in 8 of 32 steps, as a library may end several in each of its own.
_SUSPECT, _WINDOW = 8, 32
_PROOF, _RECORDED = 3, 12  # It must then rise in 3 of 12 more, which all end at one line.
_COMPILES, _READS = "UncachedCompile", "aten::_local_scalar_dense"
_LIBRARIES = (
    *map(sysconfig.get_path, ("stdlib", "purelib")),
    *(f"{Path(file).parents[1]}/" for file in (__file__, xr.__file__)),
    "<frozen",
)
_Line = tuple[str, int]
_Trace = list[tuple[str, _Line]]  # Each operator's node, and the line that called it.


def _user_line() -> _Line:
    """The innermost line outside installed packages, or else outside torch and this package."""
    for frame, number in traceback.walk_stack(sys._getframe()):
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return frame.f_code.co_filename, number
    file, _, text = call_site().partition(":")
    return file, int(text or 0)


def _change(before: _Trace, after: _Trace) -> tuple[str, _Line | None]:
    """The first difference between two steps, with its likely fix, and its line."""
    for (old, _), (new, line) in zip(before, after, strict=False):
        if old == new:
            continue
        names = [re.findall(r"\w+::\w+", node)[:1] for node in (old, new)]
        shapes = [", ".join(re.findall(r"\b[a-z]+\d*\[[\d,]*\]", node)) for node in (old, new)]
        if names[0] != names[1]:
            return "the steps run different operators. Use torch.where in place of a branch", line
        if shapes[0] != shapes[1]:
            fix = "Pad to a few fixed shapes, and multiply by a mask in place of indexing with it"
            return f"a shape changes from {shapes[0]} to {shapes[1]}. {fix}", line
        old, new = (node.partition("::")[2] for node in (old, new))
        fix = "Pass an index or a number that changes as a tensor"
        return f'an argument changes from "{old}" to "{new}". {fix}', line
    fix = "Run the same loops, and keep the same tensors alive, in each step"
    return f"the steps end with different graphs. {fix}", None


class Watch:
    def __init__(self) -> None:
        self._step = self._last_recorded = 0
        self._counts: dict[str, int] = {}
        self._rises: dict[str, collections.deque[int]] = {}  # The last steps in which each rose.
        self._told: set[bool] = set()  # True stands for compiles, and False for fallbacks.
        self._suspect = ""
        self._trace: _Trace = []
        self._fell_back_at: _Line | None = None
        self._proofs: dict[_Line, list[_Trace]] = {}
        self._report = self._note_node  # The executor does not keep it alive.

    def end_step(self) -> None:
        self._step += 1
        rose = []
        for name in (_COMPILES, *met.executed_fallback_ops()):
            count = xla.counter(name) or 0
            if count > self._counts.get(name, 0) and name != _READS:
                rose.append(name)
            self._counts[name] = count
        if self._suspect:
            return self._examine(self._suspect in rose)
        for name in rose:
            if self._step > _WARM_UP and (name == _COMPILES) not in self._told:
                (steps := self._rises.setdefault(name, collections.deque(maxlen=_SUSPECT))).append(
                    self._step
                )
                if len(steps) == _SUSPECT and self._step - steps[0] < _WINDOW:
                    self._suspect, self._last_recorded = name, self._step + _RECORDED
                    _executor.report_nodes(self._report)

    @opaque
    def _note_node(self, node: str) -> None:
        if not self._suspect or len(self._trace) > LIMIT:  # The step may never end.
            return
        self._trace.append((node, line := _user_line()))
        if not self._fell_back_at and (xla.counter(self._suspect) or 0) > self._counts.get(
            self._suspect, 0
        ):
            self._fell_back_at = line

    def _examine(self, rose: bool) -> None:
        trace, self._trace, line, self._fell_back_at = self._trace, [], self._fell_back_at, None
        traces = self._proofs.setdefault(end := _user_line(), [])
        traces += [trace] * rose
        if len(traces) < _PROOF and self._step < self._last_recorded:
            return
        _executor.report_nodes(None)
        name, self._suspect, self._proofs = self._suspect, "", {}
        del self._rises[name]
        if len(traces) < _PROOF:
            return
        self._told.add(name == _COMPILES)
        if name == _COMPILES:
            change, line = _change(*traces[-2:])
            text = f"XLA keeps compiling, since {change}"
        else:
            # Our kernels that draw on the CPU show themselves to torch_xla as this operator.
            is_random = name.startswith("aten::geometric")
            name = "a random operator" if is_random else name.partition(".")[0]
            text = (
                f"{name} falls back to the CPU, and each time the host waits for the device. Use "
                "operators that XLA has, or move this one out of the loop"
            )
        file, number = line or end
        where = f"At {file}:{number}" if line else f"In the step that ends at {file}:{number}"
        warnings.warn_explicit(f"Steps are slow. {where}, {text}.", RuntimeWarning, file, number)


@patch(
    "torch_xla:_XLAC._get_executed_fallback_ops",
    when.XLAX_JOB,
    "Is called after each step, to warn of steps that keep compiling or falling back to the CPU",
    how=run_once,
)
def _install(_target: str) -> None:
    for_each_rank(lambda rank: setattr(rank.steps, "after_end", Watch().end_step))
