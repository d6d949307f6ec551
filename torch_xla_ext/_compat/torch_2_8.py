"""All the ways in which torch 2.8, which Kaggle has, differs from 2.9 for this package.

The patches that only 2.8 needs are in integrations/torch_2_8.py.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext.utils import versions

INSTALLED = versions.torch_series() == "2.8"

# Whether a kernel in Python can call the one that it has replaced.
CALLS_REPLACED_KERNELS = not INSTALLED
# Whether Gloo keeps the timeout of connecting for all later calls.
GLOO_TIMEOUT_IS_FINAL = INSTALLED
# Whether DTensor and FSDP2 have the form that our patches need.
HAS_DTENSOR = not INSTALLED
# The functions of `torch._C` that set the precision of float32.
PRECISION_SETTERS = [
    "_set_float32_matmul_precision",
    "_set_cublas_allow_tf32",
    "_set_cudnn_allow_tf32",
    *([] if INSTALLED else ["_set_fp32_precision_setter"]),
]


def make_mesh_groups(mesh: Any, backend_override: Any) -> None:
    if INSTALLED:
        mesh._init_process_groups()
    else:
        mesh._init_process_groups(backend_override or ((None, None),) * mesh.ndim)


def xla_kernel_of(operator: Any) -> Callable[..., Any] | None:
    """torch_xla's kernel, to be called after ours has replaced it, or None if torch cannot."""
    if not CALLS_REPLACED_KERNELS:
        return None
    kernel = torch.library.get_kernel(operator, "XLA")
    return functools.partial(kernel.call_boxed, torch.DispatchKeySet(torch.DispatchKey.XLA))
