"""What transformers' Trainer needs beyond accelerate."""

import contextlib
import logging
import sys
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_xla_ext.integrations.accelerate import fsdp, when
from torch_xla_ext.integrations.accelerate.state import alone
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.installers import hook
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank


@patch(
    "transformers.trainer:Trainer.training_step",
    when.TRAINER,
    "Lets the metrics that a step gathers, as TRL's do, join its graph",
    "self model inputs",
    "backward",
)
def _training_step(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    with contextlib.nullcontext() if alone() else current_rank().scheduler.region():
        return original(self, *args, **kwargs)


@patch(
    "transformers.training_args:logger.addFilter",
    when.ACCELERATE,
    "Drops a warning that takes an xlax group for a DDP job that was launched wrongly",
    "filter",
    how=hook,
    on_import=True,
)
def _is_wanted(record: logging.LogRecord) -> bool:
    advises_ddp = "process group is initialized, but parallel_mode" in str(record.msg)
    return not (advises_ddp and dist.is_initialized() and dist.get_backend() == NAME)


@patch(
    "transformers.training_args:TrainingArguments.parallel_mode.fget",
    when.TRAINER,
    "Says `DISTRIBUTED` under FSDP2, without which `Trainer` refuses `fsdp`",
    "self",
    "TPU DISTRIBUTED",
    concerns=lambda self: fsdp.is_on(),
)
def _parallel_mode(original: Callable[..., Any], self: Any) -> Any:
    modes = sys.modules["transformers.training_args"].ParallelMode
    return modes.DISTRIBUTED if fsdp.is_on() else original(self)
