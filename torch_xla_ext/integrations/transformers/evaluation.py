"""Keeps Trainer's evaluation from compiling, by leaving all that changes shape to the host."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from accelerate.utils import honor_type, send_to_device

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.patching.installers import replaced
from torch_xla_ext.patching.registry import Original, patch

_SEQ2SEQ = "transformers.trainer_seq2seq:Seq2SeqTrainer"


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


def _gather_to_host(accelerator: Any, data: Any) -> Any:
    """There, dropping the last batch's repeated samples needs no program."""
    gather = accelerator.gather
    with replaced(accelerator, "gather", lambda part: send_to_device(gather(part), "cpu")):
        return accelerator.gather_for_metrics(data)


@patch(
    "transformers.trainer:Trainer.evaluation_loop",
    when.TRAINER,
    "Gathers each sample once, for `Seq2SeqTrainer` too, in the form that it has in one process",
    "self dataloader",
    "gather_function gather_for_metrics",
)
def _evaluation_loop(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    accelerator = self.accelerator
    chosen = getattr(self.gather_function, "func", self.gather_function)
    # Seq2SeqTrainer chooses `gather`. A script may have a function of its own.
    if chosen in (accelerator.gather_for_metrics, accelerator.gather):
        if self.args.eval_use_gather_object and accelerator.num_processes > 1:
            self.gather_function = functools.partial(_gather_objects, accelerator)
        elif self.args.batch_eval_metrics:  # `compute_metrics` gets the tensors as they are.
            self.gather_function = accelerator.gather_for_metrics
        else:
            self.gather_function = functools.partial(_gather_to_host, accelerator)
    return original(self, *args, **kwargs)


@patch(
    "transformers.trainer_pt_utils:EvalLoopContainer.add",
    when.TRAINER,
    "Joins the results on the host. On the device each longer result is a new program",
    "self tensors",
)
def _add_results(original: Original, self: Any, tensors: Any) -> None:
    original(self, send_to_device(tensors, "cpu"))


_TOKENS = "Pads and gathers generated tokens on the host, since their length varies"


@patch(f"{_SEQ2SEQ}._pad_tensors_to_max_len", when.TRAINER, _TOKENS, "self tensor", on_import=True)
def _pad(original: Original, self: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return original(self, tensor.cpu(), *args, **kwargs).to(tensor.device)


@patch(f"{_SEQ2SEQ}.prediction_step", when.TRAINER, _TOKENS, "self", "generate", on_import=True)
def _predict(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    loss, *tokens = original(self, *args, **kwargs)
    # These two hand the tokens to the script, which expects them on the device.
    is_seen = self.args.batch_eval_metrics or self.preprocess_logits_for_metrics
    on_host = self.args.predict_with_generate and not is_seen
    return loss, *(send_to_device(tokens, "cpu") if on_host else tokens)
