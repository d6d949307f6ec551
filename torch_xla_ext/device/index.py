"""Which device indices mean this process's device."""

import os
import warnings
from typing import Any

import torch

from torch_xla_ext._compat import torch_2_8

Device = torch.device | str | int | None


def local_rank() -> int:
    """As a launcher, `set_device` or the first group gives it."""
    text = os.environ.get("LOCAL_RANK") or os.environ.get("PJRT_LOCAL_PROCESS_RANK", "")
    return int(text) if text.isdecimal() else 0


def index_of(device: Device) -> int | None:
    if not isinstance(device, str | torch.device):
        return device
    if (device := torch.device(device)).type != "xla":
        raise ValueError(f"Expected an XLA device, got {device}.")
    return device.index


def check_device(device: Device) -> None:
    if (device := index_of(device)) not in (None, 0, local_rank()):
        raise ValueError(
            f"Expected this process's device, which is xla:{local_rank()} by its local rank, got "
            f'xla:{device}. A process drives one device, so plain "xla" names it too.'
        )
    if device and not torch_2_8.CALLS_REPLACED_KERNELS:
        warnings.warn(
            f'Making a tensor with device="xla:{device}" needs torch and torch_xla 2.9, but '
            'these are 2.8. Write "xla" there. `.to()` takes either name.',
            stacklevel=1,
        )


def own_index(index: int | None) -> int | None:
    """torch_xla knows a process's one device only as `xla:0`."""
    if not index:
        return index
    import torch_xla.runtime as xr

    if xr.addressable_device_count() > 1:
        return index
    check_device(index)
    return 0


def on_own_device(options: dict[str, Any]) -> dict[str, Any]:
    if (device := options.get("device")) and device.index and device.type == "xla":
        options["device"] = torch.device("xla", own_index(device.index) or 0)
    return options
