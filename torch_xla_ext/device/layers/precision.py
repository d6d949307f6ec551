"""The CPU and CUDA compute a half precision operator in float32, and round only its result.

torch_xla rounds every step, so long sums stall and float16 overflows. XLA fuses the conversions
that prevent this with the steps between them.
"""

from typing import Any

import torch

from torch_xla_ext.device.operators.dtypes import HALVES
from torch_xla_ext.device.operators.kernels import correct_each, lowered
from torch_xla_ext.patching.shortcuts import Usual

ROUNDED = "Computes in float32 for half precision, where each step was rounded"


def wide(value: Any) -> Any:
    """A half precision tensor in float32. Anything else stays as it is."""
    return value.to(torch.float32) if getattr(value, "dtype", None) in HALVES else value


def in_float32(operator: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
    """Run torch_xla's kernel of a corrected operator, whose result has its first input's dtype."""
    widened = [wide(each) for each in args]
    return lowered(operator, widened[0].dtype, *widened, **kwargs).to(args[0].dtype)


def compute_in_float32(names: str, usual: Usual = ()) -> None:
    correct_each(names, ROUNDED, usual)(in_float32)
