"""Resizing, one dimension after the other.

torch_xla takes the ratio of the sizes for the scale, which differs from a `scale_factor` that gives
no whole size, and it computes positions in the input's dtype. torch's decompositions have no
backward pass, and gather single pixels where these kernels gather whole rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_xla_ext.device.layers.precision import wide
from torch_xla_ext.device.operators.kernels import correct

_WHY = "It picked other pixels for a fractional `scale_factor`, and in half precision"


class _Axis(NamedTuple):
    dim: int
    before: int
    after: int
    scale: float | None

    def step(self, dtype: torch.dtype) -> float:
        """The distance of two output pixels in the input, rounded as the CPU rounds it."""
        step = 1 / self.scale if self.scale and self.scale > 0 else self.before / self.after
        return torch.tensor(step, dtype=dtype, device="cpu").item()

    def repeats(self) -> int | None:
        """How often nearest resizing repeats each pixel, if it treats all alike."""
        times, rest = divmod(self.after, self.before)
        # The CPU ignores the scale for these two ratios.
        return times if not rest and (times in (1, 2) or self.scale in (None, times)) else None


def _axes(shape: Any, size: list[int], scales: Any) -> list[_Axis]:
    if len(shape) != len(size) + 2 or min(*shape[2:], *size) < 1:
        raise RuntimeError(
            f"Resizing expected a batch, channels and {len(size)} positive sizes, got an input of "
            f"shape {list(shape)} and the output size {size}."
        )
    scales = [*scales, *[None] * len(size)]
    axes = (_Axis(2 + i, shape[2 + i], after, scales[i]) for i, after in enumerate(size))
    return [axis for axis in axes if axis.before != axis.after][::-1]


def _pixels(x: torch.Tensor, axis: _Axis) -> torch.Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    return torch.arange(axis.after, dtype=dtype, device=x.device)


def _with(shape: Any, dim: int, *sizes: int) -> list[int]:
    return [*shape[:dim], *sizes, *shape[dim + 1 :]]


def _nearest_sources(x: torch.Tensor, axis: _Axis) -> torch.Tensor:
    pixels = _pixels(x, axis)
    return (pixels * axis.step(pixels.dtype)).long().clamp(max=axis.before - 1)


def _nearest(x: torch.Tensor, axis: _Axis) -> torch.Tensor:
    if not (times := axis.repeats()):
        return x.index_select(axis.dim, _nearest_sources(x, axis))
    repeated = torch.expand_copy(
        torch.unsqueeze_copy(x, axis.dim + 1), _with(x.shape, axis.dim, axis.before, times)
    )
    return torch.view_copy(repeated, _with(x.shape, axis.dim, axis.after))


def _nearest_backward(gradient: torch.Tensor, axis: _Axis) -> torch.Tensor:
    if times := axis.repeats():
        apart = _with(gradient.shape, axis.dim, axis.before, times)
        return torch.view_copy(gradient, apart).sum(axis.dim + 1)
    zeros = gradient.new_zeros(_with(gradient.shape, axis.dim, axis.before))
    return zeros.index_add(axis.dim, _nearest_sources(gradient, axis), gradient)


def _neighbors(x: torch.Tensor, axis: _Axis, align_corners: bool) -> tuple[torch.Tensor, ...]:
    """The two input pixels around each output pixel, and the share of the second."""
    pixels = _pixels(x, axis)
    if align_corners:
        positions = pixels * ((axis.before - 1) / (axis.after - 1) if axis.after > 1 else 0)
    else:
        positions = ((pixels + 0.5) * axis.step(pixels.dtype) - 0.5).clamp(min=0)
    first = positions.long().clamp(max=axis.before - 1)
    share = torch.view_copy((positions - first).clamp(0, 1), _with([1] * x.dim(), axis.dim, -1))
    return first, (first + 1).clamp(max=axis.before - 1), share


def _linear(x: torch.Tensor, axis: _Axis, align_corners: bool) -> torch.Tensor:
    first, second, share = _neighbors(x, axis, align_corners)
    return x.index_select(axis.dim, first) * (1 - share) + x.index_select(axis.dim, second) * share


def _linear_backward(gradient: torch.Tensor, axis: _Axis, align_corners: bool) -> torch.Tensor:
    first, second, share = _neighbors(gradient, axis, align_corners)
    result = gradient.new_zeros(_with(gradient.shape, axis.dim, axis.before))
    result = result.index_add(axis.dim, first, gradient * (1 - share))
    return result.index_add(axis.dim, second, gradient * share)


def _along(
    axes: list[_Axis], resize: Callable[..., torch.Tensor], x: torch.Tensor, *settings: Any
) -> torch.Tensor:
    for axis in axes:
        x = resize(x, axis, *settings)
    return x if axes else x.clone()


@correct("upsample_nearest2d", _WHY)
def _resize_nearest(x: torch.Tensor, size: list[int], *scales: float | None) -> torch.Tensor:
    return _along(_axes(x.shape, size, scales), _nearest, x)


@correct("upsample_nearest2d_backward", _WHY)
def _resize_nearest_backward(
    gradient: torch.Tensor, size: list[int], shape: list[int], *scales: float | None
) -> torch.Tensor:
    return _along(_axes(shape, size, scales), _nearest_backward, wide(gradient)).to(gradient.dtype)


@correct("upsample_bilinear2d upsample_trilinear3d", _WHY)
def _resize_linear(
    x: torch.Tensor, size: list[int], align_corners: bool, *scales: float | None
) -> torch.Tensor:
    result = _along(_axes(x.shape, size, scales), _linear, wide(x), align_corners)
    return (result if x.is_floating_point() else (result + 0.5).floor()).to(x.dtype)


@correct("upsample_bilinear2d_backward", _WHY)
def _resize_linear_backward(
    gradient: torch.Tensor,
    size: list[int],
    shape: list[int],
    align_corners: bool,
    *scales: float | None,
) -> torch.Tensor:
    axes = _axes(shape, size, scales)
    return _along(axes, _linear_backward, wide(gradient), align_corners).to(gradient.dtype)
