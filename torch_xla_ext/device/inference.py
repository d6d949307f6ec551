"""`torch.inference_mode()`, which is `torch.no_grad()` in a process that uses an XLA device.

The real mode cannot make a view of an XLA tensor from outside it, such as `nn.Linear`'s weight. It
also skips autograd's kernels, where torch splits composite operators before they are
functionalized, and where some of our corrections are. The mode has no switch for one device.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import patch


@patch(
    "torch:_C._InferenceMode",
    when.IMPORT_TORCH_XLA,
    "Is `no_grad` in an xlax job or once the runtime has started, since XLA's views failed in it",
    how=rebind,
)
def _inference_mode(original: Callable[[bool], Any], enabled: bool) -> Any:
    uses_xla = xla.runtime_started() or when.XLAX_JOB.has_come()
    return torch.no_grad() if enabled and uses_xla else original(enabled)
