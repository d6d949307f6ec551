"""Loss functions."""

import math
from typing import Any

import torch

from torch_xla_ext.device.layers.precision import ROUNDED, compute_in_float32, wide
from torch_xla_ext.device.operators.kernels import correct_each, decompose, lowered

_NONE, _MEAN, _SUM = range(3)  # aten's reductions.
_NO_CLASS = -1

compute_in_float32("binary_cross_entropy binary_cross_entropy_backward")
decompose("mse_loss smooth_l1_loss smooth_l1_loss_backward", ROUNDED)


def _check(x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None) -> None:
    if target.dtype not in (torch.int64, torch.uint8):
        raise RuntimeError(f"nll_loss expected labels of torch.int64, got {target.dtype}.")
    shapes = [(), (1,)] if x.dim() == 1 else [(x.shape[0], *x.shape[2:])]
    if target.shape not in shapes:
        raise RuntimeError(
            f"nll_loss expected labels of shape {list(shapes[0])} for an input of shape "
            f"{list(x.shape)}, got {list(target.shape)}."
        )
    if weight is not None and weight.shape != (classes := x.shape[min(1, x.dim() - 1)],):
        raise RuntimeError(
            f"nll_loss expected a weight for each of {classes} classes, got {list(weight.shape)}."
        )


def _batch(x: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """torch_xla's kernels crash on a sample without a batch dimension."""
    if x.dim() > 1:
        return x, target.long()
    return torch.view_copy(x, (1, -1)), torch.view_copy(target.long(), (1,))


def _weights(x: torch.Tensor, target: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """Each label's weight. It is NaN for a label out of range, since an error would need a read."""
    if weight is None:
        weights = torch.ones_like(target, dtype=torch.promote_types(x.dtype, torch.float32))
    else:
        weights = torch.take(wide(weight), target.clamp(0, x.shape[1] - 1))
    return weights.masked_fill((target < 0).logical_or(target >= x.shape[1]), math.nan)


_WHY = (
    "A label out of range gives NaN, where it was ignored. Sums half precision in float32, takes "
    "a single sample, and gives DTensor the total weight"
)


@correct_each("nll_loss_forward nll_loss2d_forward", _WHY)
def _nll_loss(
    operator: Any,
    given: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    _check(given, target, weight)
    x, target = _batch(given, target)
    ignored = target == ignore_index
    weights = _weights(x, target, weight).masked_fill(ignored, 0)
    labels = target.masked_fill(ignored, _NO_CLASS)
    # torch_xla picks by comparing with a range, which fuses with the softmax and shards well.
    picked, _ = lowered(operator, [x.dtype] * 2, x, labels, None, _NONE, _NO_CLASS)
    losses = wide(picked) * weights
    if reduction == _NONE and given.dim() > 1:
        return losses.to(x.dtype), x.new_zeros(())
    total = weights.sum()
    loss = losses.sum() / total if reduction == _MEAN else losses.sum()
    return loss.to(x.dtype), total.to(x.dtype)


@correct_each("nll_loss_backward nll_loss2d_backward", _WHY)
def _nll_loss_backward(
    operator: Any,
    gradient: torch.Tensor,
    given: torch.Tensor,
    target: torch.Tensor,
    weight: torch.Tensor | None,
    reduction: int,
    ignore_index: int,
    total: torch.Tensor,
) -> torch.Tensor:
    x, target = _batch(given, target)
    gradient = wide(gradient) / wide(total) if reduction == _MEAN else wide(gradient)
    slopes = (gradient * _weights(x, target, weight)).masked_fill(target == ignore_index, 0)
    slopes = slopes.to(x.dtype)
    result = lowered(operator, x.dtype, slopes, x, target, None, _NONE, _NO_CLASS, total)
    return result if x is given else torch.view_copy(result, given.shape)
