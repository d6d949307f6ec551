"""Lets rank 0 save alone, wherever the runtime has placed its device."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch_xla.core.xla_model as xm

from torch_xla_ext.backend import NAME
from torch_xla_ext.patching.registry import When, patch


@patch(
    "torch_xla.core.xla_model:save",
    When.FIRST_GROUP,
    "Rank 0 of an xlax job always writes. On a TPU it need not be the first process of its host",
    "data file_or_path master_only global_master",
    "is_master_ordinal",
)
def _save(
    original: Callable[..., None],
    data: Any,
    file_or_path: Any,
    master_only: bool = True,
    global_master: bool = False,
) -> None:
    is_rank_0 = dist.is_initialized() and dist.get_backend() == NAME and dist.get_rank() == 0
    if not (master_only and is_rank_0) or xm.is_master_ordinal(local=not global_master):
        return original(data, file_or_path, master_only, global_master)
    if not isinstance(file_or_path, str | os.PathLike):
        return original(data, file_or_path, False)
    # If all ranks call this, torch_xla's choice of writer is writing the same file just now.
    partial = f"{os.fspath(file_or_path)}.{os.getpid()}.partial"
    original(data, partial, False)
    os.replace(partial, file_or_path)
