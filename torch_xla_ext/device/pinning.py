"""Pinned memory, which only a GPU's driver gives, and which XLA's uploads do not need."""

from typing import Any

import torch

from torch_xla_ext._compat import autograd
from torch_xla_ext.device import when
from torch_xla_ext.patching.kernels import cpu_kernel
from torch_xla_ext.patching.registry import patch


@patch(
    "torch:ops.aten._pin_memory.default",
    when.IMPORT_TORCH_XLA,
    "Without a GPU, makes a plain copy where torch would raise",
    "self device",
    how=cpu_kernel,
)
def _pin(tensor: torch.Tensor, *device: Any) -> torch.Tensor:
    if torch.cuda.is_available():
        return autograd.generic_kernel(torch.ops.aten._pin_memory.default)(tensor, *device)
    return tensor.clone()
