"""Lets accelerate and Trainer shard a model with torch's FSDP2, as they do on GPUs.

The `Accelerator` then says `DistributedType.FSDP`, which selects its code for sharding and
checkpoints. `PartialState` still says XLA, which keeps collectives and loaders on xlax.
"""

from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.patching.registry import Original, patch

_ACCELERATOR = "accelerate.accelerator:Accelerator"


def is_on() -> bool:
    return AcceleratorState._shared_state.get("fsdp_plugin") is not None


def start_state(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    is_first = "_mixed_precision" not in self._shared_state
    original(self, *args, **kwargs)
    plugin = kwargs.get("fsdp_plugin")
    if plugin is not None and self.num_processes > 1:
        if plugin.fsdp_version != 2:
            if is_first:  # A notebook's next attempt must find no state.
                self._reset_state()
            raise NotImplementedError(
                f"FSDP version {plugin.fsdp_version} does not run on XLA. Use FSDP2: pass "
                "fsdp_version=2, or set FSDP_VERSION=2. For a model in torch_xla's own FSDP, leave "
                "out the plugin and unset ACCELERATE_USE_FSDP."
            )
        if is_first:
            if self.mixed_precision != "no":
                plugin.set_mixed_precision(self.mixed_precision)
            self.fsdp_plugin = plugin
    if is_on():  # Each new handle on the state copies PartialState's type again.
        self.distributed_type = DistributedType.FSDP


_SHARDS = (
    "Gives an optimizer its shards. accelerate matches them by address, which XLA tensors lack"
)


@patch(f"{_ACCELERATOR}._prepare_tp", when.ACCELERATE, _SHARDS, "self args")
@patch(
    f"{_ACCELERATOR}._prepare_fsdp2",
    when.ACCELERATE,
    _SHARDS,
    "self args",
    "fsdp2_prepare_model fsdp2_switch_optimizer_parameters",
    feature=f"{_ACCELERATOR}.prepare",
    concerns=lambda *args, **kwargs: is_on(),
)
def _prepare(original: Original, self: Any, *given: Any) -> Any:
    places: dict[torch.Tensor, tuple[torch.nn.Module, str]] = {
        parameter: (module, name)
        for model in given
        if isinstance(model, torch.nn.Module)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
    }
    if not places:
        return original(self, *given)
    optimizers = [each for each in given if isinstance(each, torch.optim.Optimizer)]
    held = [[list(part["params"]) for part in each.param_groups] for each in optimizers]
    if foreign := sum(p not in places for parts in held for part in parts for p in part):
        raise ValueError(
            f"Expected an optimizer over the model's parameters, but {foreign} of its parameters "
            "are not the model's. Make the optimizer after any `model.to(...)`, and prepare both "
            "in one call."
        )
    prepared = original(self, *given)
    for optimizer, parts in zip(optimizers, held, strict=True):
        for part, parameters in zip(optimizer.param_groups, parts, strict=True):
            part["params"] = [getattr(*places[parameter]) for parameter in parameters]
    return prepared


patch(
    "accelerate.utils.fsdp_utils:load_fsdp_optimizer",
    when.ACCELERATE,
    "Not changed, only checked: accelerate 1.10 would leave a sharded optimizer's state empty",
    "fsdp_plugin",
    "get_optimizer_state_dict",
    concerns=lambda fsdp_plugin, *_, **__: fsdp_plugin.state_dict_type.name != "FULL_STATE_DICT",
)
