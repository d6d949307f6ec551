"""torch_xla's own collectives and `xm.save`, beside an xlax group."""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch_xla.core.xla_model as xm

from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank

_WHY = "Keeps `xm` collectives, which pin their layouts, out of a program that holds xlax's"


@opaque
def _collective(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    current_rank().scheduler.before_xm_collective()
    return original(*args, **kwargs)


for _name in [
    "all_reduce",
    "all_reduce_inplace",
    "all_to_all",
    "collective_permute",
    *(
        f"{call}{form}"
        for call in ("all_gather", "reduce_scatter")
        for form in ("", "_out", "_coalesced", "_coalesced_out")
    ),
]:
    patch(f"torch_xla:_XLAC._xla_{_name}", when.FIRST_GROUP, _WHY, how=rebind)(_collective)


@patch(
    "torch_xla.core.xla_model:save",
    when.FIRST_GROUP,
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
