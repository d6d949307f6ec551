"""Refuses FSDP version 1, which rests on storages that can be resized and on views of them."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch


@patch(
    "torch.distributed.fsdp._common_utils:_FSDPDeviceHandle.__init__",
    when.IMPORT_TORCH_XLA,
    "Refuses FSDP version 1 on XLA, with an error that names `fully_shard`",
    "self device backend",
    on_import=True,
)
def _refuse(
    original: Callable[..., None], handle: Any, device: torch.device, backend: Any = None
) -> None:
    if device.type == "xla":
        raise NotImplementedError(
            "FullyShardedDataParallel (FSDP version 1) does not run on XLA. Use FSDP2: call "
            "torch.distributed.fsdp.fully_shard on each block, and then on the model."
        )
    original(handle, device, backend)
