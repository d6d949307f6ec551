"""Makes Trainer write and read the checkpoints that it does on GPUs."""

import os
from collections.abc import Callable
from typing import Any

from torch_xla_ext.accelerate import barriers
from torch_xla_ext.accelerate.state import alone
from torch_xla_ext.patches.registry import When, patch

_Original = Callable[..., Any]
_TRAINER = "transformers.trainer:Trainer"


@patch(
    f"{_TRAINER}.save_model",
    When.TRAINER,
    "As under DDP, one rank saves a model that is not sharded, and needs no other for it",
    "self output_dir",
    "is_torch_xla_available",
)
def _save_model(
    original: _Original, self: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> None:
    if alone() or self.is_fsdp_xla_enabled or self.is_fsdp_enabled:
        return original(self, output_dir, *args, **kwargs)
    # The ranks would meet only to wait for this folder.
    os.makedirs(self.args.output_dir if output_dir is None else output_dir, exist_ok=True)
    if self.args.should_save:  # In transformers 4, all ranks would write the same file at once.
        with barriers.skipped():
            original(self, output_dir, *args, **kwargs)
