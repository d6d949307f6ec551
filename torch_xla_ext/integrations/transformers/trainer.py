"""What transformers' Trainer needs beyond accelerate."""

import contextlib
import functools
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import honor_type

from torch_xla_ext.integrations.accelerate import fsdp, when
from torch_xla_ext.integrations.accelerate.state import alone
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.installers import hook
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank


def _gather_objects(accelerator: Any, data: Any) -> Any:
    """Gather a batch into the form that it has in one process.

    A list holds one object for each sample, and a tuple or a mapping holds several such batches.
    accelerate alone would turn a tensor into a list of rows, which Trainer then joins wrongly.
    """
    if isinstance(data, tuple):
        return honor_type(data, (_gather_objects(accelerator, part) for part in data))
    if isinstance(data, Mapping):
        parts = {key: _gather_objects(accelerator, part) for key, part in data.items()}
        return type(data)(parts)  # type: ignore[call-arg]
    if data is None:
        return None
    if not isinstance(data, torch.Tensor):
        return accelerator.gather_for_metrics(data, use_gather_object=True)
    # Cloned, since a pickled view carries all of its base.
    rows = [row.clone() for row in torch.atleast_1d(data.detach().cpu())]
    rows = accelerator.gather_for_metrics(rows, use_gather_object=True)
    if len({row.shape for row in rows}) == 1:
        return torch.stack(rows).to(data.device)
    return [row.to(data.device) for row in rows]


@patch(
    "transformers.trainer:Trainer.evaluation_loop",
    when.TRAINER,
    "With `eval_use_gather_object`, gathers a batch into the form that it has in one process",
    "self dataloader",
    "gather_function gather_for_metrics",
)
def _evaluation_loop(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    accelerator = self.accelerator
    # Seq2SeqTrainer and scripts may have chosen another function.
    usual = getattr(self.gather_function, "func", self.gather_function) == (
        accelerator.gather_for_metrics
    )
    if usual and self.args.eval_use_gather_object and accelerator.num_processes > 1:
        self.gather_function = functools.partial(_gather_objects, accelerator)
    return original(self, *args, **kwargs)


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
