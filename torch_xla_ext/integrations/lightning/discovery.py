"""Answers Lightning's questions about TPUs on a host that has none.

torch_xla would ask a cloud metadata server, or raise if TPU_SKIP_MDS_QUERY is set.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.lightning.packages import patch, resolve
from torch_xla_ext.integrations.lightning.strategies import XlaxStrategy

_WHY = "On a host without a TPU, answers without asking a cloud metadata server"


@patch("{fabric}.accelerators.xla:XLAAccelerator.auto_device_count", _WHY)
def _count(original: Callable[[], int]) -> int:
    return original() if xla.tpu.num_available_chips() else 0


@patch("{fabric}.utilities.throughput:get_available_flops", _WHY, "device dtype")
def _flops(original: Callable[..., Any], device: torch.device, dtype: Any) -> Any:
    if device.type == "xla" and not xla.tpu.num_available_chips():
        return None
    return original(device, dtype)


@patch(
    "{trainer}.trainer.setup:_log_device_info",
    "Names the XLA device, where Lightning would report TPU cores that the host does not have",
    "trainer",
)
def _log_devices(original: Callable[[Any], None], trainer: Any) -> None:
    if not isinstance(trainer.strategy, XlaxStrategy) or xr.device_type() == "TPU":
        return original(trainer)
    log = resolve("{trainer}.utilities:rank_zero_info", trainer)
    log(f"XLA device: {xr.device_type()}, using: {trainer.num_devices}")
