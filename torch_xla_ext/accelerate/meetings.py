"""Moves the places where transformers' ranks meet from torch_xla's rendezvous to the xlax group.

A rendezvous is a device collective, which has no deadline and cannot name a missing rank.
"""

import os
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch_xla
from accelerate.utils import gather

from torch_xla_ext._compat import accelerate as compat
from torch_xla_ext.accelerate.patching import Patch
from torch_xla_ext.accelerate.state import alone, group

_Original = Callable[..., Any]
_saving_alone = False


def _rendezvous(original: _Original, tag: str, *args: Any, **kwargs: Any) -> Any:
    # transformers sends no payload and reads no result. Any other caller may do both.
    if args or kwargs or not compat.redirected_caller().startswith("transformers.") or alone():
        return original(tag, *args, **kwargs)
    torch_xla.sync()
    if not _saving_alone:
        dist.barrier(group())
    return [b""] * group().size()


def _save_model(
    original: _Original,
    model: Any,
    args: Any,
    accelerator: Any,
    processing_class: Any,
    is_fsdp_xla_v1_enabled: bool,
    output_dir: str | None = None,
) -> None:
    """As under DDP, one rank can save a model that is not sharded without the others."""
    global _saving_alone
    # The ranks would meet only to wait for this folder.
    os.makedirs(args.output_dir if output_dir is None else output_dir, exist_ok=True)
    _saving_alone = not is_fsdp_xla_v1_enabled
    try:
        original(model, args, accelerator, processing_class, is_fsdp_xla_v1_enabled, output_dir)
    finally:
        _saving_alone = False


def _gather(original: _Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    return original(tensors, *args, **kwargs) if tensors is None or alone() else gather(tensors)


# TrainingArguments meets in `main_process_first`, before any Trainer exists.
PATCHES = (
    Patch("torch_xla.core.xla_model:rendezvous", _rendezvous, "tag payload", "xla_rendezvous"),
)
TRAINER_PATCHES = (
    Patch(
        "transformers.integrations.tpu:save_tpu_checkpoint",
        _save_model,
        "model args accelerator processing_class is_fsdp_xla_v1_enabled output_dir",
        "makedirs rendezvous",
    ),
    Patch(
        "transformers.trainer_pt_utils:nested_gather", _gather, "tensors", "nested_xla_mesh_reduce"
    ),
)
