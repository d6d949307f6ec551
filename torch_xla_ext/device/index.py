"""Which device indices mean this process's device."""

import os
import warnings
from typing import Any

import torch

from torch_xla_ext._compat import torch_2_8

Device = torch.device | str | int | None
threads_are_ranks = False  # As on TPU v2 and v3. The two devices are then `xla:0` and `xla:1`.


def _of_tensors() -> int:
    """The index that this rank's tensors have."""
    if not threads_are_ranks:
        return 0
    import torch_xla

    return int(torch_xla.device().index)


def local_rank() -> int:
    """As a launcher, `set_device` or the first group gives it."""
    if threads_are_ranks:
        import torch_xla.runtime as xr

        return int(xr.local_ordinal())
    text = os.environ.get("LOCAL_RANK") or os.environ.get("PJRT_LOCAL_PROCESS_RANK", "")
    return int(text) if text.isdecimal() else 0


def index_of(device: Device) -> int | None:
    if not isinstance(device, str | torch.device):
        return device
    if (device := torch.device(device)).type != "xla":
        raise ValueError(f"Expected an XLA device, got {device}.")
    return device.index


def check_device(device: Device) -> None:
    if (device := index_of(device)) in (None, _of_tensors()):
        return
    if device != local_rank():
        owner = "thread" if threads_are_ranks else "process"
        raise ValueError(
            f"Expected this {owner}'s device, which is xla:{local_rank()} by its local rank, got "
            f'xla:{device}. A {owner} drives one device, so plain "xla" names it too.'
        )
    if not torch_2_8.CALLS_REPLACED_KERNELS:
        warnings.warn(
            f'Making a tensor with device="xla:{device}" needs torch and torch_xla 2.9, but '
            'these are 2.8. Write "xla" there. `.to()` takes either name.',
            stacklevel=1,
        )


def own_index(index: int | None) -> int | None:
    """torch_xla knows a process's one device only as `xla:0`."""
    if threads_are_ranks:
        check_device(index)
        return _of_tensors()
    if not index:
        return index
    import torch_xla.runtime as xr

    if xr.addressable_device_count() > 1:
        return index
    check_device(index)
    return 0


def on_own_device(options: dict[str, Any]) -> dict[str, Any]:
    device = options.get("device")
    if device and (device.index or threads_are_ranks) and device.type == "xla":
        options["device"] = torch.device("xla", own_index(device.index) or 0)
    return options
