"""Convolutions, and the shuffle that follows one in an upscaling layer."""

from typing import Any

import torch

from torch_xla_ext.device.layers.precision import wide
from torch_xla_ext.device.operators.dtypes import HALVES
from torch_xla_ext.device.operators.kernels import correct_each, decompose, lowered
from torch_xla_ext.patching.shortcuts import FLOAT32

decompose("pixel_shuffle", "Its graph key omitted the factor, and only 4 dimensions came out right")


@correct_each(
    "convolution_backward_overrideable",
    "Sums a half precision bias's gradient in float32",
    (FLOAT32,),
)
def _backward(
    operator: Any, gradient: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *rest: Any
) -> tuple[torch.Tensor | None, ...]:
    *settings, wanted = rest
    # A gradient that nobody takes stays out of the graph.
    *gradients, of_bias = lowered(
        operator, [gradient.dtype] * 3, gradient, x, weight, *settings, [True] * 3
    )
    if wanted[2] and gradient.dtype in HALVES:
        of_bias = wide(gradient).sum([0, *range(2, gradient.dim())]).to(gradient.dtype)
    pairs = zip([*gradients, of_bias], wanted, strict=True)
    return tuple(each if is_wanted else None for each, is_wanted in pairs)
