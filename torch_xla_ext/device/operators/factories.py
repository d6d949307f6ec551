"""Ranges of numbers. Where rounding decides their values or their count, the CPU makes them."""

from typing import Any

import torch
from torch import Tensor

from torch_xla_ext.device.operators.kernels import correct, correct_each, generic

aten = torch.ops.aten


@correct_each("linspace", "Gives the CPU's values, where torch_xla keeps fractions in integers")
def _uploaded(operator: Any, *args: Any, device: torch.device, **options: Any) -> Tensor:
    return operator(*args, device=torch.device("cpu"), **options).to(device)


@correct("arange.start_step", "Gives the CPU's count of elements for a fractional step")
def _arange(*bounds: Any, **options: Any) -> Tensor:
    if all(isinstance(bound, int) for bound in bounds):
        return generic(aten.arange.start_step, *bounds, **options)
    return _uploaded(aten.arange.start_step, *bounds, **options)
