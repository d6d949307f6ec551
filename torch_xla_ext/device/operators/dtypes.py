"""torch's rules for the dtype of a result, and for the dtype in which it is computed."""

import functools
from typing import Any

import torch

from torch_xla_ext._compat import xla

HALVES = (torch.bfloat16, torch.float16)


def common(*operands: Any) -> torch.dtype:
    """`torch.result_type` for any number of tensors and numbers."""
    if len(operands) == 2:
        return torch.result_type(*operands)
    # The tensors with dimensions count most, then those without, and then the numbers.
    ranked = sorted(operands, key=lambda x: -min(x.dim(), 1) if torch.is_tensor(x) else 1)
    leaders = [x for x in ranked if torch.is_tensor(x) and bool(x.dim()) == bool(ranked[0].dim())]
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in leaders])
    for other in ranked[len(leaders) :]:
        dtype = torch.result_type(torch.empty(leaders[0].shape, dtype=dtype, device="meta"), other)
    return dtype


def is_integral(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def floating(dtype: torch.dtype) -> torch.dtype:
    return torch.get_default_dtype() if is_integral(dtype) else dtype


def wide(dtype: torch.dtype) -> torch.dtype:
    """The CPU and CUDA compute in float32 for half precision, and round only the result."""
    return torch.float32 if dtype in HALVES else dtype


def cast(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def device_of(*operands: Any) -> torch.device:
    return next(x.device for x in operands if getattr(x, "is_xla", False))


def exact_tensor(number: Any) -> torch.Tensor:
    """A CPU tensor that keeps all digits of a Python number."""
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(number))
    return torch.tensor(number, dtype=dtype, device="cpu")


def as_tensor(operand: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """An operand may also be a number, or a tensor on the CPU."""
    if isinstance(operand, torch.Tensor):
        if xla.holds(operand):
            return cast(operand, dtype)
        if operand.dim():
            return operand.to(dtype).to(device)
        operand = operand.item()
    if isinstance(operand, complex) or not 0 <= operand < 128:
        # As on the CPU, a number that the dtype cannot hold wraps around or becomes infinite.
        operand = exact_tensor(operand).to(dtype).item()
    return torch.full((), operand, dtype=dtype, device=device)


def as_tensors(dtype: torch.dtype, *operands: Any) -> list[torch.Tensor]:
    device = device_of(*operands)
    return [as_tensor(operand, dtype, device) for operand in operands]
