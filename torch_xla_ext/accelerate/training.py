"""Keeps the ranks' models equal, as DistributedDataParallel does on other devices.

On XLA accelerate wraps no model. It averages gradients when they are clipped or the optimizer
steps, and so do we: once for each accumulation window, with xlax.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.state import GradientState

from torch_xla_ext._compat import xla
from torch_xla_ext.accelerate.state import alone, group
from torch_xla_ext.patches.registry import When, hook, install, patch
from torch_xla_ext.replicas import clipping, moving
from torch_xla_ext.replicas.models import Replicas
from torch_xla_ext.schedule.scheduler import scheduler

_Original = Callable[..., Any]
_ACCELERATOR = "accelerate.accelerator:Accelerator"
# accelerate keeps its state for the whole process, so this does too.
replicas = Replicas(group)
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


def _followed_by(closure: Any, action: Callable[[], None]) -> Any:
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        action()
        return loss

    return evaluate if callable(closure) else closure


@patch(
    "accelerate.optimizer:AcceleratedOptimizer.step",
    When.ACCELERATE,
    "Averages each gradient once, and copies rank 0's buffers",
    "self closure",
    "is_xla_gradients_synced sync_gradients",
)
def _step(original: _Original, self: Any, closure: Any = None) -> Any:
    if alone():
        return original(self, closure)
    state = self.gradient_state
    due = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch")
    parameters = _parameters_of(self) if due else []
    equalize = functools.partial(replicas.equalize, replicas.owning(parameters), parameters)
    # The update joins the average's graph, unless a closure runs between them: it may read a
    # tensor on one rank alone, and so must find no collective pending.
    region = scheduler.region() if closure is None else contextlib.nullcontext()
    _stepping.append(self.optimizer)
    try:
        with region, _without_accelerates_average():
            equalize()
            result = original(self, _followed_by(closure, equalize))
    finally:
        _stepping.pop()
    replicas.gradients.mark_averaged(parameters)
    return result


@patch(
    "torch.optim.optimizer:register_optimizer_step_pre_hook",
    When.FIRST_MODEL,
    "Averages a prepared model's gradients for an optimizer that is not prepared, as under DDP",
    "hook",
    how=hook,
)
def _before_any_step(
    optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if optimizer in _stepping or not (models := replicas.owning(_parameters_of(optimizer))):
        return None
    equalize = functools.partial(replicas.equalize, models)
    equalize()
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _followed_by(kwargs["closure"], equalize)}
    return (args[0], *(_followed_by(first, equalize) for first in args[1:2]), *args[2:]), kwargs


@contextlib.contextmanager
def _clipping(accelerator: Any, parameters: Any) -> Iterator[list[torch.Tensor]]:
    """Average the gradients in one graph with the block, which gets the parameters as a list."""
    parameters = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    if alone():
        yield parameters
        return
    # Ranks compare by position, and a script's own list may differ between them.
    models, optimizers = accelerator._models, accelerator._optimizers
    known: list[torch.Tensor] = []
    known += [p for model in models if model in replicas for p in model.parameters()]
    known += [p for optimizer in optimizers for p in _parameters_of(optimizer)]
    with scheduler.region(), _without_accelerates_average():
        replicas.gradients.average(replicas.replicated(known + parameters), only=parameters)
        yield parameters
    replicas.gradients.mark_averaged(parameters)


@patch(
    f"{_ACCELERATOR}.clip_grad_norm_",
    When.ACCELERATE,
    "Averages the gradients first, and takes the norm over all FSDP shards",
    "self parameters max_norm norm_type",
    "is_xla_gradients_synced unscale_gradients _models _optimizers",
)
def _clip_norm(
    original: _Original, self: Any, parameters: Any, max_norm: float, norm_type: Any = 2
) -> Any:
    with _clipping(self, parameters) as listed:
        if alone() or not any(map(xla.is_fsdp_shard, listed)):
            return original(self, listed, max_norm, norm_type)
        clipping.refuse_subgroups(self._models, listed)
        self.unscale_gradients()
        return clipping.clip_norm(listed, max_norm, float(norm_type), group())


@patch(
    f"{_ACCELERATOR}.clip_grad_value_",
    When.ACCELERATE,
    "Averages the gradients first",
    "self parameters clip_value",
    "clip_grad_value_",
)
def _clip_value(original: _Original, self: Any, parameters: Any, clip_value: float) -> Any:
    with _clipping(self, parameters) as listed:
        return original(self, listed, clip_value)


@patch(
    f"{_ACCELERATOR}.prepare_model",
    When.ACCELERATE,
    "Gives all ranks rank 0's weights, and keeps the model's Parameter objects",
    "self model device_placement evaluation_mode",
    "XLA MpModelWrapper ddp_handler",
)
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
        install(When.FIRST_MODEL)
    return prepared
