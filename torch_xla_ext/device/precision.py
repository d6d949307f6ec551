"""Makes float32 matmuls and convolutions as precise as torch's settings promise.

A TPU rounds their operands to bfloat16 unless it is told otherwise. XLA's "high" is at least as
precise as TensorFloat-32. A graph gets the precision that is set when it is launched.
"""

import functools
from typing import Any

import torch

from torch_xla_ext._compat import _executor, torch_2_8, xla
from torch_xla_ext._compat.tensors import float32_precisions
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank

_XLA_NAMES = ("default", "high", "highest")
_TORCH_NAMES = ("medium", "high", "highest")


def _apply(matmuls: int, convolutions: int) -> None:
    xla.set_precision(_XLA_NAMES[matmuls])
    _executor.set_least_precision(matmuls, convolutions)
    _executor.set_lowering_settings(matmuls + len(_XLA_NAMES) * convolutions)


def _of_torch() -> list[int]:
    return [*map(_TORCH_NAMES.index, float32_precisions())]


def _require_own_process() -> None:
    """torch_xla has one precision, so it would change in the midst of a sibling's step."""
    if current_rank().scheduler.has_groups:
        current_rank().require_own_process("Changing the matmul precision once there is a group")


class _Precision:
    """Of matmuls and of convolutions, each as an index into the names."""

    def __init__(self) -> None:
        self._is_users = self._follows_torch = False
        self._wanted = self._applied = [0, 0]
        self._tensors_made: int | None = None  # When the step or the job began.

    def set_by_user(self, name: str) -> None:
        if name != xla.precision():
            _require_own_process()
        xla.set_precision(name)  # It checks the name.
        self._is_users, self._follows_torch = True, False
        self._wanted = self._applied = [_XLA_NAMES.index(xla.precision())] * 2
        _apply(*self._applied)

    def follow_torch(self) -> None:
        """Call it once an xlax job has begun."""
        if not (self._is_users or self._follows_torch) and xla.precision() == "default":
            self._follows_torch, self._tensors_made = True, xla.tensors_made()
            self._wanted = self._applied = _of_torch()
            _apply(*self._applied)

    def note_change(self) -> None:
        """What has been traced keeps its promise, so the precision drops only after the step."""
        if self._follows_torch and (wanted := _of_torch()) != self._wanted:
            _require_own_process()
            self._wanted = wanted
            has_traced = xla.tensors_made() != self._tensors_made
            self._applied = [*map(max, self._wanted, self._applied)] if has_traced else self._wanted
            _apply(*self._applied)

    def end_step(self) -> None:
        self._tensors_made = xla.tensors_made()
        if self._applied != self._wanted:
            self._applied = self._wanted
            _apply(*self._applied)


precision = _Precision()


@patch(
    "torch_xla:_XLAC._xla_set_mat_mul_precision",
    when.IMPORT_TORCH_XLA,
    "Puts the precision into every graph's key, and lets it overrule torch's settings",
    how=rebind,
)
def _set_precision(_original: Original, mat_mul_precision: str) -> None:
    precision.set_by_user(mat_mul_precision)


def _set_flag(original: Original, *args: Any) -> None:
    original(*args)
    precision.note_change()


def _rebind_setter(target: str, replacement: Original) -> None:
    """`torch.backends.cudnn.allow_tf32` holds the function itself."""
    rebind(target, replacement)
    if target.endswith("cudnn_allow_tf32"):
        flag = vars(type(torch.backends.cudnn))["allow_tf32"]
        flag.setter = functools.partial(replacement, flag.setter)


for _name in torch_2_8.PRECISION_SETTERS:
    patch(
        f"torch:_C.{_name}",
        when.IMPORT_TORCH_XLA,
        "In an xlax job, also sets the precision of float32 matmuls and convolutions on XLA",
        how=_rebind_setter,
    )(_set_flag)
