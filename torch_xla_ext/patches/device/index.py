"""Which device indices mean this process's device."""

import os

import torch

Device = torch.device | str | int | None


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
