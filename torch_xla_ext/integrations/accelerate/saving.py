"""Keeps a save that a lost rank makes fail from touching the last checkpoint."""

from collections.abc import Callable
from typing import Any

import torch_xla

from torch_xla_ext.device.reads import READS_FIRST, require_readable
from torch_xla_ext.integrations.accelerate import fsdp, when
from torch_xla_ext.patching.registry import patch

_ACCELERATOR = "accelerate.accelerator:Accelerator"


@patch(
    f"{_ACCELERATOR}.save_state",
    when.ACCELERATE,
    READS_FIRST,
    "self output_dir",
    "_models _optimizers automatic_checkpoint_naming wait_for_everyone",
)
def _save_state(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    if fsdp.is_on():  # As accelerate does for XLA, so that the saved seed is the next step's.
        torch_xla.sync()
    weights = [[*model.parameters(), *model.buffers()] for model in self._models]
    require_readable([weights, [list(each.state.values()) for each in self._optimizers]])
    if self.project_configuration.automatic_checkpoint_naming:
        self.wait_for_everyone()  # accelerate's own barrier comes after it deletes the oldest.
    return original(self, *args, **kwargs)


@patch(f"{_ACCELERATOR}.save_model", when.ACCELERATE, READS_FIRST, "self model save_directory")
def _save_model(
    original: Callable[..., Any], self: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    require_readable([*model.parameters(), *model.buffers()])
    return original(self, model, *args, **kwargs)
