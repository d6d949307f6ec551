"""Pooling."""

import functools
import math
from typing import Any

import torch

from torch_xla_ext._compat import autograd
from torch_xla_ext.device.layers.precision import compute_in_float32, in_float32, wide
from torch_xla_ext.device.operators.kernels import correct_each, correct_with_gradient, lowered

aten = torch.ops.aten

compute_in_float32("avg_pool2d_backward avg_pool3d_backward")
compute_in_float32("_adaptive_avg_pool2d _adaptive_avg_pool2d_backward")
compute_in_float32("_adaptive_avg_pool3d _adaptive_avg_pool3d_backward")


def _window_sums(
    x: torch.Tensor, dim: int, size: int, stride: int, padding: int, count: int
) -> torch.Tensor:
    """The sums of `count` windows along a dimension, which counts from the end."""
    span = (count - 1) * stride + 1
    after = max(0, span + size - 1 - padding - x.shape[dim])
    x = torch.constant_pad_nd(x, [*[0, 0] * (-dim - 1), padding, after])
    taps = (torch.slice_copy(x, dim, start, start + span, stride) for start in range(size))
    return functools.reduce(torch.add, taps)


@correct_each(
    "avg_pool2d avg_pool3d",
    "`divisor_override` was wrong at the edges and not in the graph key. Sums in float32",
)
def _average(
    operator: Any,
    x: torch.Tensor,
    size: list[int],
    stride: Any = (),
    padding: Any = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> torch.Tensor:
    averages = in_float32(operator, x, size, stride, padding, ceil_mode, count_include_pad)
    if divisor is None:
        return averages
    if divisor == 0:
        raise RuntimeError("divisor must be not zero")
    sums = wide(x)
    for dim in range(-2 if operator is aten.avg_pool2d.default else -3, 0):
        window = (each[dim % len(each)] for each in (size, stride or size, padding))
        sums = _window_sums(sums, dim, *window, averages.shape[dim])  # type: ignore[call-arg]
    return sums.div(divisor, rounding_mode=None if x.is_floating_point() else "trunc").to(x.dtype)


@correct_each(
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d",
    "Its indices missed NaN and -inf, and were int32 under `torch.compile`",
)
def _maxima(operator: Any, x: torch.Tensor, *window: Any) -> tuple[torch.Tensor, torch.Tensor]:
    values, indices = lowered(operator, [x.dtype, torch.int64], x, *window)
    if x.is_floating_point():  # This enters the graph only if the indices are used.
        keys = x.nan_to_num(torch.finfo(x.dtype).max)
        _, indices = lowered(operator, [x.dtype, torch.int64], keys, *window)
    return values, indices + torch.zeros_like(values, dtype=torch.int64)


class _Maxima(torch.autograd.Function):
    """Saves no indices. XLA finds them in a slow loop, and its backward pass does without them."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, pool: Any, backward: Any, window: Any) -> torch.Tensor:
        ctx.save_for_backward(x)
        ctx.pool, ctx.backward, ctx.window = pool, backward, window
        return pool(x, *window)[0]

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        (x,) = ctx.saved_tensors
        # They enter the graph only through a second derivative.
        _, indices = ctx.pool(x.detach(), *ctx.window)
        return ctx.backward(gradient, x, *ctx.window, indices), None, None, None


def _correct_max_pool(name: str) -> None:
    pool, backward = (getattr(aten, f"{name}_with_indices{end}") for end in ("", "_backward"))

    @correct_with_gradient(
        name,
        "Its gradient ignored `dilation`, and had no gradient of its own",
        "self kernel_size stride padding dilation ceil_mode",
    )
    def kernel(
        x: torch.Tensor,
        size: list[int],
        stride: Any = (),
        padding: Any = (0,),
        dilation: Any = (1,),
        ceil_mode: bool = False,
    ) -> torch.Tensor:
        window = size, stride, padding, dilation, ceil_mode
        if not x.requires_grad or math.prod(dilation) > 1 or autograd.in_func_transform():
            return pool(x, *window)[0]
        return _Maxima.apply(x, pool, backward, window)


_correct_max_pool("max_pool2d")
_correct_max_pool("max_pool3d")
