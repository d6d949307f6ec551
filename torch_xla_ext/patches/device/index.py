"""Which device indices mean this process's device."""

import os
from collections.abc import Callable

import torch

Device = torch.device | str | int | None


class _Naming:
    """Whether the program calls its device `xla:LOCAL_RANK`, where that is not `xla:0`."""

    is_used = False
    on_first_use: Callable[[], None] | None = None


naming = _Naming()


def local_rank() -> int:
    """As torchrun or `torch_xla.launch` gives it."""
    text = os.environ.get("LOCAL_RANK") or os.environ.get("PJRT_LOCAL_PROCESS_RANK", "")
    return int(text) if text.isdecimal() else 0


def check_device(device: Device) -> None:
    if isinstance(device, str | torch.device):
        if (device := torch.device(device)).type != "xla":
            raise ValueError(f"Expected an XLA device, got {device}.")
        device = device.index
    if device not in (None, 0, local_rank()):
        raise ValueError(
            f"Expected this process's device, which is xla:{local_rank()} by its local rank, got "
            f'xla:{device}. A process drives one device, so plain "xla" names it too.'
        )
    if device and not naming.is_used:
        naming.is_used = True
        if naming.on_first_use:
            naming.on_first_use()
