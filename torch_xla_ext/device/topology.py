"""Gives each process of a TPU host its own place in the slice, whatever the host has preset.

GKE and Kaggle preset the TPU's variables for one process on each host, and torch_xla fills in only
those that are unset. So all processes of a host would get one port, or one task id.
"""

import math
import os
from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat import xla
from torch_xla_ext.bootstrap import chips
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch

_TPU = "torch_xla._internal.tpu"
_ADDRESSES, _PORT, _TASK = "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT", "CLOUD_TPU_TASK_ID"
_PROCESSES, _CHIPS = "TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS"
# This module loads just before torch_xla chooses a device.
_IS_DEVICE_NAMED = "PJRT_DEVICE" in os.environ


def require_libtpu() -> None:
    """Without libtpu, torch_xla takes a TPU host for a CPU host."""
    device = os.environ.get("PJRT_DEVICE")
    if not xla.found_libtpu and (device == "TPU" or (device == "CPU" and not _IS_DEVICE_NAMED)):
        chips.refuse_without_libtpu(xla.tpu.num_available_chips())


@patch(
    f"{_TPU}:configure_topology",
    when.IMPORT_TORCH_XLA,
    "Gives each process its own port and task id where GKE or Kaggle has preset one for the host. "
    "A second call changes nothing, where it failed on TPU7x",
    "local_rank local_world_size",
    f"{_ADDRESSES} {_PORT} {_TASK} {_PROCESSES} {_CHIPS}",
)
def _configure(
    original: Callable[..., None], local_rank: int, local_world_size: int, *args: Any, **kwargs: Any
) -> None:
    hosts = [address.rpartition(":")[0] for address in os.environ.get(_ADDRESSES, "").split(",")]
    if local_world_size > 1 and len(set(hosts)) == len(hosts):  # At most one for each host.
        if _TASK in os.environ:  # torch_xla has read it as the number of the host.
            os.environ.setdefault("TPU_WORKER_ID", os.environ.pop(_TASK))
        for name in (_ADDRESSES, _PORT):
            os.environ.pop(name, None)
    wanted = _ADDRESSES, _PORT, _TASK, _PROCESSES, _CHIPS, "TPU_VISIBLE_CHIPS"
    if not all(name in os.environ for name in wanted):
        original(local_rank, local_world_size, *args, **kwargs)


@patch(f"{_TPU}:process_bounds_size", when.IMPORT_TORCH_XLA, "Takes the four bounds of TPU7x")
def _count_processes(_original: Callable[[], int | None]) -> int | None:
    bounds = os.environ.get(_PROCESSES)
    return math.prod(map(int, bounds.split(","))) if bounds else None
