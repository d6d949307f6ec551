"""Runs `fused=True` optimizers unfused. torch has no such kernels for XLA, whose compiler fuses."""

from collections.abc import Callable, Iterable
from typing import Any

from torch_xla_ext.accelerate.patching import Patch


def _unfuse(settings: Iterable[dict[str, Any]]) -> None:
    for setting in settings:
        if setting.get("fused"):
            setting["fused"] = False


def _wrap(
    original: Callable[..., None], self: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    _unfuse([getattr(optimizer, "defaults", {}), *optimizer.param_groups])
    original(self, optimizer, *args, **kwargs)


def _load(original: Callable[..., None], self: Any, state_dict: dict[str, Any]) -> None:
    if "param_groups" in state_dict:
        state_dict = {**state_dict, "param_groups": list(map(dict, state_dict["param_groups"]))}
        _unfuse(state_dict["param_groups"])
    original(self, state_dict)


_OPTIMIZER = "accelerate.optimizer:AcceleratedOptimizer"
PATCHES = (
    Patch(f"{_OPTIMIZER}.__init__", _wrap, "self optimizer", "gradient_state"),
    Patch(f"{_OPTIMIZER}.load_state_dict", _load, "self state_dict", "load_state_dict"),
)
