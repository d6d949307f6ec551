"""`torch.xla`: the functions of `torch.cuda` that torch and NCCL scripts ask of a device.

A process has one device. Its tensors say `xla:0`, and the process's local rank names it too.
"""

# ruff: noqa: F401  What it imports from the other modules of device/ belongs to `torch.xla` too.

import contextlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import OutOfMemoryError

from torch_xla_ext.device import amp, memory, nvtx, random
from torch_xla_ext.device.index import Device, check_device, index_of
from torch_xla_ext.device.memory import (
    empty_cache,
    ipc_collect,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    memory_summary,
    reset_accumulated_memory_stats,
    reset_max_memory_allocated,
    reset_peak_memory_stats,
)
from torch_xla_ext.device.random import (
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_xla_ext.device.startup import init, is_initialized, prepare
from torch_xla_ext.device.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
    synchronize,
)

# `torch.utils.checkpoint` saves the random state only if this is true. It asks about XLA tensors.
_initialized = True


class DeviceProperties(NamedTuple):
    name: str
    total_memory: int


def is_available() -> bool:
    """Whether torch_xla is installed. It always has a device, if only the CPU."""
    return "torch_xla" in sys.modules or importlib.util.find_spec("torch_xla") is not None


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def is_current_stream_capturing() -> bool:
    """There are no CUDA graphs to capture."""
    return False


def device_count() -> int:
    """How many devices the job has on this host. Asking opens none of them."""
    import torch_xla.runtime as xr

    from torch_xla_ext._compat import xla
    from torch_xla_ext.bootstrap import chips

    if place := chips.local_place():
        return place[1]
    if is_initialized():
        return int(xr.local_device_count())
    if xr.device_type() == "TPU":
        return int(xla.tpu.num_available_chips())
    return int(os.environ.get("CPU_NUM_DEVICES", "1"))


def current_device() -> int:
    """The index that this process's tensors have."""
    if not is_initialized():
        return 0
    import torch_xla

    return int(torch_xla.device().index)


def set_device(device: Device) -> None:
    """Give this process the chip of its local rank. Any other index raises ValueError.

    If no launcher has set a local rank, as under `torch.multiprocessing.spawn`, this chooses it.
    """
    from torch_xla_ext.bootstrap import chips

    if (index := index_of(device) or 0) > 0 and not (chips.has_place() or is_initialized()):
        os.environ["LOCAL_RANK"] = str(index)
    prepare()
    check_device(device)


@contextlib.contextmanager
def device(device: Device) -> Iterator[None]:
    """There is no other device to switch to, so this only checks its argument."""
    check_device(device)
    yield


def get_device_name(device: Device = None) -> str:
    init()
    import torch_xla.core.xla_model as xm

    check_device(device)
    return str(xm.xla_device_kind(torch.device("xla", current_device())))


def get_device_properties(device: Device = None) -> DeviceProperties:
    return DeviceProperties(get_device_name(device), mem_get_info(device)[1])
