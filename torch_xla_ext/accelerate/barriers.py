"""Moves the places where transformers' ranks meet from torch_xla's rendezvous to the xlax group.

A rendezvous is a device collective, which has no deadline and cannot name a missing rank.
"""

import os
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch_xla
from accelerate.utils import gather

from torch_xla_ext.accelerate.state import alone, group
from torch_xla_ext.patches.registry import When, patch

_Original = Callable[..., Any]
_saving_alone = False


@patch(
    "torch_xla.core.xla_model:rendezvous",
    When.ACCELERATE,
    "Makes transformers' own calls a barrier with a deadline, even before a `Trainer` exists",
    "tag payload",
    "xla_rendezvous",
)
def _rendezvous(original: _Original, tag: str, *args: Any, **kwargs: Any) -> Any:
    # transformers reads no result, but any other caller may, and then needs the real rendezvous.
    # Its calls are many and look like anyone's, so only the stack tells. The trampoline is frame 1.
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    if args or kwargs or not caller.startswith("transformers.") or alone():
        return original(tag, *args, **kwargs)
    torch_xla.sync()
    if not _saving_alone:
        dist.barrier(group())
    return [b""] * group().size()


@patch(
    "transformers.integrations.tpu:save_tpu_checkpoint",
    When.TRAINER,
    "As under DDP, one rank can save a model that is not sharded without the others",
    "model args accelerator processing_class is_fsdp_xla_v1_enabled output_dir",
    "makedirs rendezvous",
)
def _save_model(
    original: _Original,
    model: Any,
    args: Any,
    accelerator: Any,
    processing_class: Any,
    is_fsdp_xla_v1_enabled: bool,
    output_dir: str | None = None,
) -> None:
    global _saving_alone
    # The ranks would meet only to wait for this folder.
    os.makedirs(args.output_dir if output_dir is None else output_dir, exist_ok=True)
    _saving_alone = not is_fsdp_xla_v1_enabled
    try:
        original(model, args, accelerator, processing_class, is_fsdp_xla_v1_enabled, output_dir)
    finally:
        _saving_alone = False


@patch(
    "transformers.trainer_pt_utils:nested_gather",
    When.TRAINER,
    "Gathers in the xlax group",
    "tensors",
    "nested_xla_mesh_reduce",
)
def _nested_gather(original: _Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return original(tensors, *args, **kwargs) if tensors is None or alone() else gather(tensors)
