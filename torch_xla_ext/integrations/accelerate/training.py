"""Keeps the ranks' models equal, as DistributedDataParallel does on other devices.

On XLA accelerate wraps no model. So `accelerator.backward` averages the gradients, once for each
accumulation window. Those that come about in another way are averaged when they are clipped, or
when the optimizer steps.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from accelerate.state import GradientState

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.accelerate import when, xla_fsdp
from torch_xla_ext.integrations.accelerate.replicas import is_tensor_parallel, replicas
from torch_xla_ext.integrations.accelerate.state import alone
from torch_xla_ext.patching.installers import hook, replaced
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank

_ACCELERATOR = "accelerate.accelerator:Accelerator"


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for part in optimizer.param_groups for parameter in part["params"]]


def _listed(parameters: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)


def _prepared_parameters(accelerator: Any) -> list[torch.Tensor]:
    """Ranks compare parameters by position, and this order is the same on all of them."""
    models = [model for model in accelerator._models if model in replicas()]
    in_models = [parameter for model in models for parameter in model.parameters()]
    return in_models + [p for each in accelerator._optimizers for p in _parameters_of(each)]


def _step_syncs() -> bool:
    state = GradientState()
    return bool(state.sync_gradients or state.plugin_kwargs.get("sync_each_batch"))


def _due_now(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those of the parameters whose gradients DDP would average in a backward pass made now."""
    if not _step_syncs():
        return []
    held = {parameter for model in replicas().held for parameter in model.parameters()}
    return [parameter for parameter in replicas().replicated(parameters) if parameter not in held]


@patch(f"{_ACCELERATOR}.no_sync", when.ACCELERATE, "Keeps `backward` from averaging", "self model")
def _no_sync(original: Original, self: Any, model: Any) -> Iterator[None]:
    # `accumulate` may be given anything, which accelerate then ignores.
    replicas().held.append(model if isinstance(model, torch.nn.Module) else torch.nn.Module())
    try:
        yield from original(self, model)
    finally:
        replicas().held.pop()


@patch(
    f"{_ACCELERATOR}.backward",
    when.ACCELERATE,
    "Averages the gradients on a step that syncs, as DDP does",
    "self loss",
    "backward gradient_accumulation_steps",
)
def _backward(original: Original, self: Any, loss: Any, **kwargs: Any) -> Any:
    result = original(self, loss, **kwargs)
    if not alone() and (due := _due_now(_prepared_parameters(self))):
        with current_rank().scheduler.region():
            replicas().gradients.average(due, occasion="backward")
    return result


@patch(
    "accelerate.state:GradientState.is_xla_gradients_synced.fget",
    when.ACCELERATE,
    "Says yes, so that accelerate does not average the gradients again",
    feature=f"{_ACCELERATOR}.prepare",
)
def _is_synced(original: Original, self: Any) -> bool:
    return True


def _followed_by(closure: Any, action: Callable[[], None]) -> Any:
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        action()
        return loss

    return evaluate if callable(closure) else closure


@patch(
    "accelerate.optimizer:AcceleratedOptimizer.step",
    when.ACCELERATE,
    "Averages each gradient once, and copies rank 0's buffers",
    "self closure",
    "is_xla_gradients_synced sync_gradients",
)
def _step(original: Original, self: Any, closure: Any = None) -> Any:
    if alone():
        return original(self, closure)
    parameters = _parameters_of(self) if _step_syncs() else []
    equalize = functools.partial(replicas().equalize, replicas().owning(parameters), parameters)
    # The update joins the average's graph, unless a closure runs between them: it may read a
    # tensor on one rank alone, and so must find no collective pending.
    region = current_rank().scheduler.region() if closure is None else contextlib.nullcontext()
    with region, replaced(replicas(), "stepping", self.optimizer):
        equalize()
        result = original(self, _followed_by(closure, equalize))
    replicas().gradients.mark_averaged(parameters)
    return result


@patch(
    "torch.optim.optimizer:register_optimizer_step_pre_hook",
    when.FIRST_MODEL,
    "Averages a prepared model's gradients for an optimizer that is not prepared, as under DDP",
    "hook",
    how=hook,
)
def _before_any_step(
    optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if optimizer is replicas().stepping:
        return None
    if not (models := replicas().owning(_parameters_of(optimizer))):
        return None
    equalize = functools.partial(replicas().equalize, models)
    equalize()
    if "closure" in kwargs:
        return args, {**kwargs, "closure": _followed_by(kwargs["closure"], equalize)}
    return (args[0], *(_followed_by(first, equalize) for first in args[1:2]), *args[2:]), kwargs


@contextlib.contextmanager
def _clipping(accelerator: Any, parameters: Any) -> Iterator[list[torch.Tensor]]:
    """Average the gradients in one graph with the block, which gets the parameters as a list."""
    parameters = _listed(parameters)
    if alone():
        yield parameters
        return
    known = replicas().replicated(_prepared_parameters(accelerator) + parameters)
    with current_rank().scheduler.region():
        replicas().gradients.average(known, parameters, "clipping")
        yield parameters
    replicas().gradients.mark_averaged(parameters)


@patch(
    f"{_ACCELERATOR}.clip_grad_norm_",
    when.ACCELERATE,
    "Averages the gradients first, and takes the norm over all FSDP shards",
    "self parameters max_norm norm_type",
    "is_xla_gradients_synced unscale_gradients _models _optimizers",
)
def _clip_norm(
    original: Original, self: Any, parameters: Any, max_norm: float, norm_type: Any = 2
) -> Any:
    with _clipping(self, parameters) as listed:
        if alone() or not any(map(xla.is_fsdp_shard, listed)):
            return original(self, listed, max_norm, norm_type)
        self.unscale_gradients()
        return xla_fsdp.clip_norm(listed, max_norm, float(norm_type))


@patch(
    f"{_ACCELERATOR}.clip_grad_value_",
    when.ACCELERATE,
    "Averages the gradients first",
    "self parameters clip_value",
    "clip_grad_value_",
)
def _clip_value(original: Original, self: Any, parameters: Any, clip_value: float) -> Any:
    with _clipping(self, parameters) as listed:
        return original(self, listed, clip_value)


def _clip_with_torch(original: Original, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    # One rank may call this alone for the norm, so ranks meet only if something is left to average.
    parameters = _listed(parameters)
    if not (models := replicas().owning(filter(xla.holds, parameters))):
        return original(parameters, *args, **kwargs)
    gradients = replicas().gradients
    with current_rank().scheduler.region():
        if gradients.any_local(due := _due_now(parameters)):
            known = [parameter for model in models for parameter in model.parameters()]
            gradients.average(replicas().replicated(known + due), due, "clipping")
        stay_equal = not gradients.any_local(parameters)
        result = original(parameters, *args, **kwargs)
    if stay_equal:
        gradients.mark_averaged(parameters)
    return result


for _target in [
    "torch.nn.utils.clip_grad:clip_grad_norm_",
    "torch.nn.utils.clip_grad:clip_grad_value_",
]:
    patch(
        _target,
        when.FIRST_MODEL,
        "Averages a prepared model's gradients first, if a plain `loss.backward()` made them",
        "parameters",
    )(_clip_with_torch)


@patch(
    f"{_ACCELERATOR}.prepare_model",
    when.ACCELERATE,
    "Gives all ranks rank 0's weights",
    "self model device_placement evaluation_mode",
    "XLA MpModelWrapper ddp_handler",
)
def _prepare_model(
    original: Original,
    self: Any,
    model: torch.nn.Module,
    device_placement: bool | None = None,
    evaluation_mode: bool = False,
) -> Any:
    prepared = original(self, model, device_placement, evaluation_mode)
    if not alone() and not evaluation_mode and any(p.requires_grad for p in model.parameters()):
        if is_tensor_parallel(model) and not getattr(self.parallelism_config, "tp_enabled", False):
            raise ValueError(
                "The ranks of a tensor parallel model need the same batches, but this Accelerator "
                f"gives each its own. Pass it ParallelismConfig(tp_size={model.tp_size})."
            )
        replicas().add(model, self.ddp_handler is None or self.ddp_handler.broadcast_buffers)
        when.FIRST_MODEL.install()
    return prepared
