"""Gradient clipping with `foreach=True`."""

from collections.abc import Callable

import torch

from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import wrap
from torch_xla_ext.patching.registry import patch


@patch(
    "torch.nn.utils:clip_grad._device_has_foreach_support",
    when.IMPORT_TORCH_XLA,
    "Clipping takes `foreach=True`, where torch would raise. The operators loop over XLA tensors",
    "device",
    how=wrap,
)
def _takes_foreach(original: Callable[[torch.device], bool], device: torch.device) -> bool:
    return device.type == "xla" or original(device)
