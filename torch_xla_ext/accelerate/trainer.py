"""What transformers' Trainer needs beyond accelerate. This module never imports transformers."""

import functools
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import honor_type

from torch_xla_ext.accelerate import meetings, moving, patching
from torch_xla_ext.accelerate.patching import Patch
from torch_xla_ext.backend.registration import NAME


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


def _evaluation_loop(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    accelerator = self.accelerator
    # Seq2SeqTrainer and scripts may have chosen another function.
    usual = getattr(self.gather_function, "func", self.gather_function) == (
        accelerator.gather_for_metrics
    )
    if usual and self.args.eval_use_gather_object and accelerator.num_processes > 1:
        self.gather_function = functools.partial(_gather_objects, accelerator)
    return original(self, *args, **kwargs)


def _move_model(original: Callable[..., None], self: Any, model: Any, device: Any) -> None:
    with moving.same_parameters(model):
        original(self, model, device)


@functools.cache
def _patch_trainer() -> None:
    patching.apply(
        Patch(
            "transformers.trainer:Trainer.evaluation_loop",
            _evaluation_loop,
            "self dataloader",
            "gather_function gather_for_metrics",
        ),
        Patch(
            "transformers.trainer:Trainer._move_model_to_device",
            _move_model,
            "self model device",
            "to tie_weights",
        ),
        *meetings.TRAINER_PATCHES,
    )


def _create_accelerator(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Every Trainer creates an Accelerator, so this is early enough in any order of imports."""
    if hasattr(sys.modules.get("transformers.trainer"), "Trainer"):
        _patch_trainer()
    original(*args, **kwargs)


def _is_wanted(record: logging.LogRecord) -> bool:
    advises_ddp = "process group is initialized, but parallel_mode" in str(record.msg)
    return not (advises_ddp and dist.is_initialized() and dist.get_backend() == NAME)


def drop_group_warning() -> None:
    """TrainingArguments takes any group for a DDP job that was launched in the wrong way."""
    logging.getLogger("transformers.training_args").addFilter(_is_wanted)


PATCHES = (
    Patch(
        "accelerate.accelerator:Accelerator.__init__",
        _create_accelerator,
        "self",
        "AcceleratorState",
    ),
)
