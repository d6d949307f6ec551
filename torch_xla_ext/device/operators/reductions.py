"""Sums, products, means and norms."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla_ext.device.operators.dtypes import cast, floating, is_integral, wide
from torch_xla_ext.device.operators.kernels import correct, correct_each, functionalized, lowered
from torch_xla_ext.patching.shortcuts import ANY, DIMS, FLOAT32, FLOAT32_ARRAY, NONE

aten = torch.ops.aten
Dims = Sequence[int] | None
_ACCUMULATES = (
    "Accumulates half precision in float32 and integers in int64, and takes `dim=()` for all "
    "dimensions"
)


def reduced_dims(x: Tensor, dims: Dims) -> list[int]:
    """The dimensions to reduce, counted from the front. None and () stand for all."""
    rank = max(x.dim(), 1)
    if wrong := [dim for dim in dims or () if not -rank <= dim < rank]:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {wrong[0]})"
        )
    return [dim % rank for dim in dims] if dims and x.dim() else list(range(x.dim()))


@correct_each("sum mean", _ACCUMULATES, (FLOAT32, NONE))
@correct_each("prod prod.dim_int cumsum cumprod", _ACCUMULATES)
def _accumulate(operator: Any, x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Tensor:
    if operator.overloadpacket is aten.mean and is_integral(dtype or x.dtype):
        raise RuntimeError(
            f"mean() needs a floating point or complex dtype, not {dtype or x.dtype}"
        )
    dtype = dtype or (torch.int64 if is_integral(x.dtype) else x.dtype)
    if operator.overloadpacket in (aten.cumsum, aten.cumprod) and not x.numel():
        reduced_dims(x, args[:1])
        return x.new_empty(x.shape, dtype=dtype)  # XLA has no window of size 0.
    x = cast(x if dtype.is_floating_point else cast(x, dtype), wide(dtype))
    return cast(lowered(operator, x.dtype, x, *args), dtype)


@correct_each("sum.dim_IntList mean.dim", _ACCUMULATES, (FLOAT32_ARRAY, DIMS, ANY, NONE))
def _accumulate_along(
    operator: Any, x: Tensor, dims: Dims, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return _accumulate(operator, x, dims if dims and x.dim() else None, keepdim, dtype=dtype)


@correct("var.correction", _ACCUMULATES)
def _variance(x: Tensor, dims: Dims = None, **options: Any) -> Tensor:
    return cast(_wide_variance(x, dims, options), x.dtype.to_real())


@correct("std.correction", _ACCUMULATES)
def _deviation(x: Tensor, dims: Dims = None, **options: Any) -> Tensor:
    return cast(_wide_variance(x, dims, options).sqrt(), x.dtype.to_real())


def _wide_variance(x: Tensor, dims: Dims, options: dict[str, Any]) -> Tensor:
    if is_integral(x.dtype):
        raise RuntimeError("std and var only support floating point and complex dtypes")
    if x.is_complex():
        parts = aten.unbind_copy(aten.view_as_real_copy(x), -1)
        return _wide_variance(parts[0], dims, options) + _wide_variance(parts[1], dims, options)
    x = cast(x, wide(x.dtype))
    return lowered(aten.var.correction, x.dtype, x, reduced_dims(x, dims), **options)


@correct_each("var_mean.correction std_mean.correction", _ACCUMULATES)
def _with_mean(operator: Any, x: Tensor, dims: Dims = None, **options: Any) -> Any:
    spread = _variance if operator.overloadpacket is aten.var_mean else _deviation
    return spread(x, dims, **options), aten.mean.dim(x, dims, options.get("keepdim", False))


@correct("linalg_vector_norm", _ACCUMULATES)
def _vector_norm(
    x: Tensor,
    order: float = 2,
    dims: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Tensor:
    if is_integral(dtype or x.dtype):
        raise RuntimeError(f"A norm needs a floating point or complex dtype, not {x.dtype}")
    dtype, dims = (dtype or x.dtype).to_real(), reduced_dims(x, dims)
    x = cast(x.abs() if x.is_complex() else x, wide(dtype))
    if math.isinf(order):
        return cast((aten.amax if order > 0 else aten.amin)(x.abs(), dims, keepdim), dtype)
    return cast(lowered(aten.linalg_vector_norm.default, x.dtype, x, order, dims, keepdim), dtype)


_NORMS = "Is `linalg.vector_norm`, where torch_xla gives 1 for an infinite `p`"


@correct("norm.Scalar norm.ScalarOpt_dim norm.ScalarOpt_dtype norm.ScalarOpt_dim_dtype", _NORMS)
def _norm(x: Tensor, order: float | None = 2, *args: Any, **options: Any) -> Tensor:
    return _vector_norm(x, 2 if order is None else order, *args, **options)


@correct("logsumexp", "Gives an infinity where that is the result, not NaN")
def _logsumexp(x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    dtype, dims = floating(x.dtype), reduced_dims(x, dims)
    x = cast(x, wide(dtype))
    if not x.numel():
        return cast(x.sum(dims, keepdim).log(), dtype)
    shift = aten.amax(x, dims, True).nan_to_num(0, 0, 0)
    total = (x - shift).exp().sum(dims, keepdim)
    return cast(total.log() + aten.view_copy(shift, total.shape), dtype)


_COUNTS = "Gives int64, where torch_xla gives the input's dtype"


@correct("count_nonzero count_nonzero.dim_IntList", _COUNTS)
def _count_nonzero(x: Tensor, dims: Dims | int = None) -> Tensor:
    return aten.sum(x != 0, [dims] if isinstance(dims, int) else dims)


@correct("trace", _COUNTS)
@functionalized
def _trace(x: Tensor) -> Tensor:
    if x.dim() != 2:
        raise RuntimeError(f"trace: expected a matrix, but got tensor with dim {x.dim()}")
    return x.diagonal().sum()


@correct("histc", "Counts integers, as CUDA does, and needs no read if it is given their range")
def _histogram(x: Tensor, bins: int = 100, low: Any = 0, high: Any = 0) -> Tensor:
    if not (is_integral(x.dtype) and low < high and bins > 0):
        floats = cast(x, torch.float64) if is_integral(x.dtype) else x
        counts = floats.new_empty(max(bins, 0))  # The `out=` form falls back to the CPU.
        return cast(aten.histc.out(floats, bins, low, high, out=counts), x.dtype)
    values = aten.view_copy(x.long(), [-1, 1])
    places = ((values - int(low)) * bins // (int(high) - int(low))).clamp(max=bins - 1)
    is_in_bin = (places == torch.arange(bins, device=x.device)) & (values <= high)
    return cast(is_in_bin.sum(0), x.dtype)
