"""Lets rank 0 save alone, and keeps a save that must fail from touching the last checkpoint."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
from torch.utils._pytree import tree_leaves

from torch_xla_ext._compat import _executor, autograd, xla
from torch_xla_ext.backend import NAME
from torch_xla_ext.backend.in_flight import in_flight
from torch_xla_ext.patching.registry import When, patch
from torch_xla_ext.schedule.failures import failures
from torch_xla_ext.schedule.scheduler import scheduler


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


READS_FIRST = "Raises before it changes or deletes a file, if a lost rank has cost it a tensor"


def require_readable(state: Any) -> None:
    """For a writer of several files, which reads each file's tensors only when it comes to them."""
    tensors = [autograd.local(x) for x in tree_leaves(state) if isinstance(x, torch.Tensor)]
    if not (tensors := [x for x in tensors if xla.holds(x)]):
        return
    if scheduler.needs_collective(tensors):
        scheduler.flush_for_read()
    in_flight.wait()
    failures.raise_unreported(settle=True)
    failures.require_free_device(tensors)
    if in_flight.loss or _executor.has_dropped():
        for tensor in tensors:
            tensor.detach().cpu()


@patch(
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
    When.FIRST_GROUP,
    READS_FIRST,
    "state_dict",
    on_import=True,
)
def _save_checkpoint(
    original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    require_readable(state_dict)
    return original(state_dict, *args, **kwargs)


_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.save_pretrained"


@patch(
    _PRETRAINED,
    When.FIRST_GROUP,
    READS_FIRST,
    "self save_directory is_main_process state_dict",
    on_import=True,
    feature=_PRETRAINED,
    concerns=lambda model, *args, **kwargs: model.device.type == "xla",
)
def _save_pretrained(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given = args[2] if len(args) > 2 else kwargs.get("state_dict")
    require_readable([*self.parameters(), *self.buffers()] if given is None else given)
    return original(self, *args, **kwargs)
