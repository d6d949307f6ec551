"""Backward passes on XLA in a process whose first one came before the runtime had started.

Autograd makes a thread for each device once, in the first backward pass, and asserts if it later
meets a device that has none. With multithreading off, the calling thread does the work.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch


@functools.cache
def _device_has_thread() -> bool:
    """Autograd does not say, so this traces the smallest backward pass."""
    with autograd.without_dispatch_modes(), torch.autograd.set_multithreading_enabled(True):
        leaf = torch.empty((), device="xla", requires_grad=True)
        try:
            autograd.run_backward((leaf,), (leaf,), False, False, (leaf,), True, False)
        except RuntimeError as error:
            if autograd.NO_THREAD in str(error):
                return False
            raise
    return True


@patch(
    "torch.autograd.graph:_engine_run_backward",
    when.IMPORT_TORCH_XLA,
    "Runs on the calling thread if a backward pass came before the XLA runtime, where it asserted",
    "t_outputs",
    "run_backward",
)
@opaque
def _backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not xla.runtime_started() or _device_has_thread():
        return original(*args, **kwargs)
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)
