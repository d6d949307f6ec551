"""Activation functions, and softmax."""

from typing import Any

import torch

from torch_xla_ext._compat import autograd
from torch_xla_ext.device.layers.precision import ROUNDED, compute_in_float32, in_float32, wide
from torch_xla_ext.device.operators.dtypes import floating
from torch_xla_ext.device.operators.kernels import (
    correct,
    correct_each,
    correct_with_gradient,
    decompose,
)
from torch_xla_ext.patching.shortcuts import ANY, FLOAT32, FLOAT32_DTYPE

compute_in_float32("gelu silu mish softplus _softmax _log_softmax", (FLOAT32,))
compute_in_float32("softplus_backward", (FLOAT32, FLOAT32))


@correct("gelu_backward", f"{ROUNDED}. Its tanh form was off for large inputs")
def _gelu_backward(gradient: torch.Tensor, x: torch.Tensor, **options: str) -> torch.Tensor:
    if options.get("approximate") == "tanh":  # XLA's tanh may stop short of 1.
        x = x.clamp(-10, 10)
    return in_float32(torch.ops.aten.gelu_backward.default, gradient, x, **options)


@correct("sigmoid", ROUNDED, (FLOAT32,))
def _sigmoid(x: torch.Tensor) -> torch.Tensor:
    return in_float32(torch.ops.aten.sigmoid.default, x.to(floating(x.dtype)))


decompose("elu_backward", "It took the input for the result: ELU, SELU and CELU trained wrongly")
decompose(
    "elu log_sigmoid_forward log_sigmoid_backward",
    "It lost small values to rounding, and in half precision their gradients too",
)
decompose(
    "hardtanh_backward hardsigmoid_backward hardswish_backward",
    "At a kink, as at 0 for ReLU6, it took the slope of the other side",
)
decompose("threshold softshrink", "It turned NaN into a number")


@correct("celu", "It is ELU with other constants. Its graph key omitted `alpha`")
def _celu(x: torch.Tensor, alpha: float = 1.0) -> torch.Tensor:
    if alpha == 0:
        raise RuntimeError("ZeroDivisionError: alpha cannot be 0 for CELU")
    return torch.ops.aten.elu(x, alpha, 1, 1 / alpha)


@correct_each(
    "_softmax_backward_data _log_softmax_backward_data",
    ROUNDED,
    (FLOAT32, FLOAT32, ANY, FLOAT32_DTYPE),
)
def _softmax_backward(
    operator: Any, gradient: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype
) -> torch.Tensor:
    return in_float32(operator, gradient, output, dim, dtype).to(dtype)


def _widen_ahead_of_autograd(name: str) -> None:
    """For a gradient that functionalization takes apart before any kernel for XLA sees it."""
    operator = getattr(torch.ops.aten, name).default

    @correct_with_gradient(name, ROUNDED, "grad_output self", (FLOAT32, FLOAT32))
    def kernel(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        return autograd.recording_kernel(operator)(wide(gradient), wide(x)).to(x.dtype)


_widen_ahead_of_autograd("silu_backward")
_widen_ahead_of_autograd("mish_backward")
