"""Keeps the ranks' models equal, as DistributedDataParallel does on other devices.

On XLA accelerate wraps no model. It averages gradients when they are clipped or the optimizer
steps, and so do we: once for each accumulation window, with xlax.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate.state import GradientState
from torch.utils.weak import WeakIdKeyDictionary

from torch_xla_ext._compat import accelerate as compat
from torch_xla_ext._compat import xla
from torch_xla_ext.accelerate.patching import Patch
from torch_xla_ext.accelerate.state import alone, group
from torch_xla_ext.schedule.regions import fused

_Original = Callable[..., Any]

# For each gradient that is equal on all ranks, its version when it became so.
_averaged = WeakIdKeyDictionary()


def _replicated() -> bool:
    """Whether ranks hold copies of one model. FSDP sets the flag, as it reduces by itself."""
    return not alone() and not GradientState().is_xla_gradients_synced


def _average(gradients: Iterable[torch.Tensor]) -> None:
    kinds: dict[Any, list[torch.Tensor]] = {}
    for gradient in gradients:
        if _averaged.get(gradient) != compat.version(gradient):
            kinds.setdefault((gradient.dtype, gradient.device), []).append(gradient.detach())
    options = compat.coalesced_options(dist.ReduceOp.AVG)
    for tensors in kinds.values():
        group().allreduce_coalesced(tensors, options).wait()


@contextlib.contextmanager
def _with_averaged(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Average the gradients in one graph with the block, in which accelerate must not do so."""
    if not _replicated():
        yield
        return
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    state = GradientState()
    with fused():
        _average(gradients)
        state.is_xla_gradients_synced = True
        try:
            yield
        finally:
            state.is_xla_gradients_synced = False
    for gradient in gradients:
        _averaged[gradient] = compat.version(gradient)


def _step(original: _Original, self: Any, closure: Any = None) -> Any:
    state = self.gradient_state
    due = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch")
    parameters = [p for part in self.param_groups for p in part["params"]] if due else []
    with _with_averaged(parameters):
        return original(self, closure)


def _clip(original: _Original, self: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    with _with_averaged(parameters):
        return original(self, parameters, *args, **kwargs)


def _unfuse(settings: Iterable[dict[str, Any]]) -> None:
    """torch has no fused optimizer kernels for XLA, whose compiler fuses the plain ones."""
    for setting in settings:
        if setting.get("fused"):
            setting["fused"] = False


def _wrap_optimizer(
    original: _Original, self: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> None:
    _unfuse([getattr(optimizer, "defaults", {}), *optimizer.param_groups])
    original(self, optimizer, *args, **kwargs)


def _load_optimizer(original: _Original, self: Any, state_dict: dict[str, Any]) -> None:
    if "param_groups" in state_dict:
        state_dict = {**state_dict, "param_groups": list(map(dict, state_dict["param_groups"]))}
        _unfuse(state_dict["param_groups"])
    original(self, state_dict)


def _prepare_model(
    original: _Original,
    self: Any,
    model: torch.nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    model = original(self, model, device_placement, evaluation_mode)
    if _replicated() and not evaluation_mode and any(p.requires_grad for p in model.parameters()):
        with fused():
            for tensor in (*model.parameters(), *model.buffers()):
                if xla.holds(tensor) or tensor.is_cpu:
                    dist.broadcast(tensor.detach(), 0, group())
    return model


_OPTIMIZER = "accelerate.optimizer:AcceleratedOptimizer"
_ACCELERATOR = "accelerate.accelerator:Accelerator"
PATCHES = (
    Patch(f"{_OPTIMIZER}.__init__", _wrap_optimizer, "self optimizer", "gradient_state"),
    Patch(f"{_OPTIMIZER}.load_state_dict", _load_optimizer, "self state_dict", "load_state_dict"),
    Patch(f"{_OPTIMIZER}.step", _step, "self closure", "is_xla_gradients_synced sync_gradients"),
    Patch(f"{_ACCELERATOR}.clip_grad_norm_", _clip, "self parameters", "is_xla_gradients_synced"),
    Patch(f"{_ACCELERATOR}.clip_grad_value_", _clip, "self parameters", "clip_grad_value_"),
    Patch(
        f"{_ACCELERATOR}.prepare_model",
        _prepare_model,
        "self model device_placement evaluation_mode",
        "XLA MpModelWrapper",
    ),
)
