"""Runs `fused=True` optimizers unfused. torch has no such kernels for XLA, whose compiler fuses."""

from collections.abc import Callable, Iterable
from typing import Any

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.patching.registry import patch

_OPTIMIZER = "accelerate.optimizer:AcceleratedOptimizer"
_WHY = "Turns `fused=True` off, since torch has no such kernels for XLA"


def _unfuse(settings: Iterable[dict[str, Any]]) -> None:
    for setting in settings:
        if setting.get("fused"):
            setting["fused"] = False


@patch(f"{_OPTIMIZER}.__init__", when.ACCELERATE, _WHY, "self optimizer", "gradient_state")
def _wrap(
    original: Callable[..., None], self: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    _unfuse([getattr(optimizer, "defaults", {}), *optimizer.param_groups])
    original(self, optimizer, *args, **kwargs)


@patch(f"{_OPTIMIZER}.load_state_dict", when.ACCELERATE, _WHY, "self state_dict", "load_state_dict")
def _load(original: Callable[..., None], self: Any, state_dict: dict[str, Any]) -> None:
    if "param_groups" in state_dict:
        state_dict = {**state_dict, "param_groups": list(map(dict, state_dict["param_groups"]))}
        _unfuse(state_dict["param_groups"])
    original(self, state_dict)
