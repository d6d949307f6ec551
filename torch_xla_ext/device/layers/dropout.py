"""Dropout, as `torch.compile` traces it. Outside of that it is made of `bernoulli`."""

import torch

from torch_xla_ext.device.layers.precision import wide
from torch_xla_ext.device.operators.dtypes import floating
from torch_xla_ext.device.operators.kernels import correct


@correct("native_dropout", "Compiled dropout scaled by 1 / p, where 1 / (1 - p) is right")
def _dropout(x: torch.Tensor, p: float, train: bool | None) -> tuple[torch.Tensor, torch.Tensor]:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    if not 0 <= p <= 1:
        raise RuntimeError(f"Dropout expected a probability between 0 and 1, got {p}.")
    # Half precision has too few values between 0 and 1 to draw with.
    kept = torch.ops.aten.uniform(torch.empty_like(x, dtype=torch.float32)) >= p
    return (wide(x) * kept * (0 if p == 1 else 1 / (1 - p))).to(x.dtype), kept


@correct("native_dropout_backward", "Gives floats for a gradient of integers, as the CPU does")
def _dropout_backward(gradient: torch.Tensor, kept: torch.Tensor, scale: float) -> torch.Tensor:
    return (wide(gradient * kept) * float(scale)).to(floating(gradient.dtype))
