"""Makes Trainer write and read the checkpoints that it does on GPUs."""

import contextlib
import os
from typing import Any

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import alone
from torch_xla_ext.integrations.transformers.barriers import Saving
from torch_xla_ext.patching.installers import replaced, wrap
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank

_TRAINER = "transformers.trainer:Trainer"


def _has_dtensors(trainer: Any) -> bool:
    by_transformers = getattr(trainer, "is_distributed_loading_by_transformers", False)
    return bool(trainer.is_fsdp_enabled or by_transformers)


def _saving(how: str, applies: bool = True) -> contextlib.AbstractContextManager[None]:
    return replaced(current_rank().part(Saving), how, applies)


@patch(
    "transformers:trainer.is_torch_xla_available",
    when.TRAINER,
    "Says no while `Trainer` saves or loads DTensors, since its XLA branches know only XLA's FSDP",
    how=wrap,
    feature=f"{_TRAINER}.save_model",
)
def _is_xla(original: Original, *args: Any, **kwargs: Any) -> bool:
    return not current_rank().part(Saving).as_on_gpus and original(*args, **kwargs)


@patch(
    f"{_TRAINER}.save_model",
    when.TRAINER,
    "Saves an FSDP2 model as on GPUs. As under DDP, one rank saves any other model alone",
    "self output_dir",
    "is_torch_xla_available",
)
def _save_model(
    original: Original, self: Any, output_dir: str | None = None, *args: Any, **kwargs: Any
) -> None:
    if _has_dtensors(self):
        with _saving("as_on_gpus"):
            return original(self, output_dir, *args, **kwargs)
    if alone() or self.is_fsdp_xla_enabled:
        return original(self, output_dir, *args, **kwargs)
    # The ranks would meet only to wait for this folder.
    os.makedirs(self.args.output_dir if output_dir is None else output_dir, exist_ok=True)
    # In transformers 4, all ranks would write the same file at once.
    if self.args.should_save or self.args.process_index == 0:
        with _saving("alone"):
            original(self, output_dir, *args, **kwargs)


def _with_optimizer_state(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    with _saving("as_on_gpus", _has_dtensors(self)):
        original(self, *args, **kwargs)


for _name in ("_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"):
    patch(
        f"{_TRAINER}.{_name}",
        when.TRAINER,
        "Saves and loads an FSDP2 model's optimizer as on GPUs",
        "self",
        "is_torch_xla_available is_fsdp_enabled",
        concerns=lambda self, *args, **kwargs: _has_dtensors(self),
    )(_with_optimizer_state)
