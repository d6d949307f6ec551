"""Keeps the ranks' models equal, as DistributedDataParallel does on other devices.

On XLA accelerate wraps no model. It averages gradients when they are clipped or the optimizer
steps, and so do we: once for each accumulation window, with xlax.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from accelerate.state import GradientState
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_xla_ext._compat import accelerate as compat
from torch_xla_ext.accelerate import gradients, moving, replicas, shards
from torch_xla_ext.accelerate.patching import Patch
from torch_xla_ext.accelerate.state import alone
from torch_xla_ext.schedule.regions import fused

_Original = Callable[..., Any]
# The optimizers whose prepared wrapper is taking a step, and so averages for them.
_stepping: list[Any] = []


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for part in optimizer.param_groups for parameter in part["params"]]


@contextlib.contextmanager
def _without_accelerates_average() -> Iterator[None]:
    state = GradientState()
    state.is_xla_gradients_synced = True
    try:
        yield
    finally:
        state.is_xla_gradients_synced = False


def _equalize(models: Sequence[torch.nn.Module], others: Sequence[torch.Tensor] = ()) -> None:
    """Whole models, since an optimizer may hold a different part of one on each rank."""
    parameters = [parameter for model in models for parameter in model.parameters()]
    with fused():
        gradients.average(replicas.replicated([*parameters, *others]))
        replicas.follow_buffers(models)


def _followed_by(closure: Any, action: Callable[[], None]) -> Any:
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        action()
        return loss

    return evaluate if callable(closure) else closure


def _step(original: _Original, self: Any, closure: Any = None) -> Any:
    if alone():
        return original(self, closure)
    state = self.gradient_state
    due = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch")
    parameters = _parameters_of(self) if due else []
    equalize = functools.partial(_equalize, replicas.owning(parameters), parameters)
    # The update joins the average's graph, unless a closure runs between them: it may read a
    # tensor on one rank alone, and so must find no collective pending.
    region = fused() if closure is None else contextlib.nullcontext()
    _stepping.append(self.optimizer)
    try:
        with region, _without_accelerates_average():
            equalize()
            result = original(self, _followed_by(closure, equalize))
    finally:
        _stepping.pop()
    gradients.mark_averaged(parameters)
    return result


def _before_any_step(
    optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """Under DDP an optimizer need not be prepared, as the model averages its own gradients."""
    if optimizer in _stepping or not (models := replicas.owning(_parameters_of(optimizer))):
        return None
    equalize = functools.partial(_equalize, models)
    equalize()
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _followed_by(kwargs["closure"], equalize)}
    return (args[0], *(_followed_by(first, equalize) for first in args[1:2]), *args[2:]), kwargs


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_any_step)


@contextlib.contextmanager
def _clipping(accelerator: Any, parameters: Any) -> Iterator[list[torch.Tensor]]:
    """Average the gradients in one graph with the block, which gets the parameters as a list."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if alone():
        yield parameters
        return
    # Ranks compare by position, and a script's own list may differ between them.
    models, optimizers = compat.prepared_by(accelerator)
    known: list[torch.Tensor] = []
    known += [p for model in filter(replicas.is_prepared, models) for p in model.parameters()]
    known += [p for optimizer in optimizers for p in _parameters_of(optimizer)]
    with fused(), _without_accelerates_average():
        gradients.average(replicas.replicated(known + parameters), only=parameters)
        yield parameters
    gradients.mark_averaged(parameters)


def _clip_norm(
    original: _Original, self: Any, parameters: Any, max_norm: float, norm_type: Any = 2
) -> Any:
    with _clipping(self, parameters) as listed:
        if alone() or not any(map(compat.is_fsdp_shard, listed)):
            return original(self, listed, max_norm, norm_type)
        shards.refuse_subgroups(compat.prepared_by(self)[0], listed)
        self.unscale_gradients()
        return shards.clip_norm(listed, max_norm, float(norm_type))


def _clip_value(original: _Original, self: Any, parameters: Any, clip_value: float) -> Any:
    with _clipping(self, parameters) as listed:
        return original(self, listed, clip_value)


def _prepare_model(
    original: _Original,
    self: Any,
    model: torch.nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    with moving.same_parameters(model):
        prepared = original(self, model, device_placement, evaluation_mode)
    if not alone() and not evaluation_mode and any(p.requires_grad for p in model.parameters()):
        replicas.add(model, self.ddp_handler is None or self.ddp_handler.broadcast_buffers)
        _watch_optimizers()
    return prepared


_ACCELERATOR = "accelerate.accelerator:Accelerator"
PATCHES = (
    Patch(
        "accelerate.optimizer:AcceleratedOptimizer.step",
        _step,
        "self closure",
        "is_xla_gradients_synced sync_gradients",
    ),
    Patch(
        f"{_ACCELERATOR}.clip_grad_norm_",
        _clip_norm,
        "self parameters max_norm norm_type",
        "is_xla_gradients_synced unscale_gradients _models _optimizers",
    ),
    Patch(
        f"{_ACCELERATOR}.clip_grad_value_",
        _clip_value,
        "self parameters clip_value",
        "clip_grad_value_",
    ),
    Patch(
        f"{_ACCELERATOR}.prepare_model",
        _prepare_model,
        "self model device_placement evaluation_mode",
        "XLA MpModelWrapper ddp_handler",
    ),
)
