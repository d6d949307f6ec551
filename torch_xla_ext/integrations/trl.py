"""Lets TRL's GRPOTrainer settle, by leaving what depends on a completion's length to the host."""

from collections.abc import Callable
from typing import Any

import torch
import wrapt
from accelerate.utils import send_to_device

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.patching.installers import replaced
from torch_xla_ext.patching.registry import Original, patch, supports

supports("1.20", "trl")


def _declare(name: str, parameters: str, names: str) -> Callable[[Any], Any]:
    why = "Cuts, counts and sorts completions on the host, since their lengths vary"
    target = f"trl.trainer.grpo_trainer:GRPOTrainer.{name}"
    return patch(target, when.ACCELERATE, why, parameters, names, on_import=True)


@patch(
    "trl.trainer.grpo_config:GRPOConfig.__post_init__",
    when.ACCELERATE,
    'Makes `pad_to_multiple_of="auto"` 128, as TRL does for Neuron, which also compiles each shape',
    "self",
    "pad_to_multiple_of",
    on_import=True,
)
def _configure(original: Original, self: Any) -> None:
    is_auto = self.pad_to_multiple_of == "auto"
    original(self)
    if is_auto and self.device.type == "xla":
        self.pad_to_multiple_of = 128


class _GeneratesToHost(wrapt.ObjectProxy):
    def generate(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__.generate(*args, **kwargs).cpu()


class _HostAccelerator(wrapt.ObjectProxy):
    device = torch.device("cpu")

    def unwrap_model(self, *args: Any, **kwargs: Any) -> Any:
        return _GeneratesToHost(self.__wrapped__.unwrap_model(*args, **kwargs))


@_declare("_generate", "self prompts", "accelerator rollout_func _generate_single_turn")
def _generate(original: Original, self: Any, prompts: Any) -> Any:
    if self.rollout_func is not None:  # The script's own function gets the trainer.
        return original(self, prompts)
    with replaced(self, "accelerator", _HostAccelerator(self.accelerator)):
        return original(self, prompts)


@_declare("_prepare_inputs", "self generation_batch", "_generate_and_score_completions")
def _prepare_inputs(original: Original, self: Any, generation_batch: Any) -> Any:
    score = self._generate_and_score_completions
    on_host = lambda batch: send_to_device(score(batch), "cpu")  # noqa: E731
    with replaced(self, "_generate_and_score_completions", on_host):
        return send_to_device(original(self, generation_batch), self.accelerator.device)
