"""Maxima, minima and sorting, where the values include NaN and infinities."""

import os
from typing import Any

import torch
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as xor
from torch import Tensor

from torch_xla_ext.device import when
from torch_xla_ext.device.operators.dtypes import cast
from torch_xla_ext.device.operators.kernels import correct, correct_each, lowered
from torch_xla_ext.device.operators.reductions import Dims, reduced_dims
from torch_xla_ext.patching.installers import run_once
from torch_xla_ext.patching.registry import patch

aten = torch.ops.aten
_FAST_MIN_MAX = "--xla_cpu_enable_fast_min_max"


@patch(
    "torch_xla:_setup_xla_flags",
    when.IMPORT_TORCH_XLA,
    f"Adds `{_FAST_MIN_MAX}=false` to `XLA_FLAGS`, or `relu`, `clamp` and `max` would drop NaN on "
    "`PJRT_DEVICE=CPU`",
    names="environ",
    how=run_once,
)
def _keep_nan(_target: str) -> None:
    if _FAST_MIN_MAX not in (flags := os.environ.get("XLA_FLAGS", "")):
        os.environ["XLA_FLAGS"] = f"{flags} {_FAST_MIN_MAX}=false".strip()


def _emit_extreme(x: xb.Op, *, dims: list[int], largest: bool) -> xb.Op:
    start = xb.Op.scalar(x.builder(), -torch.inf if largest else torch.inf, xb.Type.F32)
    return x.reduce(start.cast(x.shape().dtype), xb.Op.max if largest else xb.Op.min, dims)


# torch_xla starts from the lowest finite value, which is then the maximum of -inf.
_float_extreme = xor.register("extreme", _emit_extreme)
_WHY = "Keeps infinities, points to the first NaN, and without `dim` reduces all dimensions"


@correct_each("amax amin", _WHY)
def _extreme(operator: Any, x: Tensor, dims: Dims = None, keepdim: bool = False) -> Tensor:
    dims = reduced_dims(x, dims)
    if not all(x.shape[dim] for dim in dims):
        raise IndexError(
            f"Expected the reduced dimensions of {list(x.shape)} to have non-zero size"
        )
    if not x.is_floating_point():
        return lowered(operator, x.dtype, x, dims, keepdim)
    result = cast(_float_extreme(x, dims=dims, largest=operator is aten.amax.default), x.dtype)
    if not keepdim:
        return result
    return aten.view_copy(result, [1 if dim in dims else n for dim, n in enumerate(x.shape)])


correct("max", _WHY)(aten.amax.default)
correct("min", _WHY)(aten.amin.default)


@correct_each("argmax argmin", _WHY)
def _position(operator: Any, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    if x.is_floating_point():
        extreme = aten.amax.default if operator is aten.argmax.default else aten.amin.default
        is_extreme = (x == _extreme(extreme, x, None if dim is None else [dim], True)) | x.isnan()
        operator, x = aten.argmax.default, is_extreme.to(torch.int32)
    return lowered(operator, torch.int64, x, dim if x.dim() else None, keepdim)


@correct("max.dim", _WHY)
def _max_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amax(dim, keepdim), x.argmax(dim, keepdim)


@correct("min.dim", _WHY)
def _min_along(x: Tensor, dim: int, keepdim: bool = False) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim), x.argmin(dim, keepdim)


@correct("cummax", "Carries NaN on, and points to the last of equal values")
def _running_max(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    def scan(values: Tensor) -> Tensor:
        return lowered(aten.cummax.default, (values.dtype, torch.int64), values, dim)[0]

    values = scan(x)
    is_new = x == values
    if x.is_floating_point():
        values = torch.where(scan(x.isnan().to(torch.int32)) > 0, torch.nan, values)
        is_new = (x == values) | x.isnan()
    shape = [n if i == dim % x.dim() else 1 for i, n in enumerate(x.shape)]
    positions = aten.view_copy(
        torch.arange(x.shape[dim], dtype=torch.int32, device=x.device), shape
    )
    return values, scan(positions * is_new).long()


_SORTS = "Puts every NaN above all numbers, where XLA goes by its sign bit"


@correct_each("sort topk kthvalue", _SORTS)
def _sort(operator: Any, x: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor]:
    if x.is_floating_point():
        x = torch.where(x.isnan(), torch.nan, x)
    return lowered(operator, (x.dtype, torch.int64), x, *args, **options)


@correct("sort.stable", _SORTS)
def _sort_stably(x: Tensor, *, stable: bool | None, dim: int = -1, **options: Any) -> Any:
    if not (stable and x.is_floating_point()):
        return _sort(aten.sort.stable, x, stable=stable, dim=dim, **options)
    keys = torch.where(x == 0, 0, x)  # XLA also puts -0.0 below 0.0.
    positions = _sort(aten.sort.stable, keys, stable=True, dim=dim, **options)[1]
    return x.gather(dim, positions), positions
