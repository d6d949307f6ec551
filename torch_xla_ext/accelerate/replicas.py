"""The prepared models of which each rank holds a copy, and the state that they take from rank 0."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from torch_xla_ext._compat import accelerate as compat
from torch_xla_ext._compat import xla
from torch_xla_ext.accelerate.state import group
from torch_xla_ext.schedule.regions import fused

# For each model, in the order of preparation, whether its buffers follow rank 0 at every step.
_models = WeakIdKeyDictionary()


def by_kind(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The tensors in lists of one dtype and device, each of which one collective can take."""
    kinds: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor.detach())
    return list(kinds.values())


def is_prepared(model: Module) -> bool:
    return model in _models


def owning(parameters: Iterable[torch.Tensor]) -> list[Module]:
    """The prepared models that have any of these parameters."""
    wanted = set(parameters)
    return [model for model in _models if not wanted.isdisjoint(model.parameters())]


def replicated(parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Each of the parameters once, without those that are meant to differ between ranks."""
    ignored = {tensor for model in _models for tensor in compat.ignored_by_ddp(model)}
    return [p for p in dict.fromkeys(parameters) if not (p in ignored or compat.is_fsdp_shard(p))]


def _movable(tensor: torch.Tensor) -> bool:
    return xla.holds(tensor) or tensor.is_cpu


def _copy_buffers(model: Module) -> None:
    ignored = set(compat.ignored_by_ddp(model))
    for buffers in by_kind(b for b in model.buffers() if _movable(b) and b not in ignored):
        flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
        dist.broadcast(flat, 0, group())
        # A graph that awaits its backward pass may have saved them, as batch norm's does.
        with compat.versions_kept(buffers):
            for buffer, part in zip(buffers, flat.split([b.numel() for b in buffers]), strict=True):
                buffer.copy_(part.view_as(buffer))


def add(model: Module, broadcast_buffers: bool) -> None:
    """Give the model rank 0's state, as DistributedDataParallel does when it wraps one."""
    # As with torch's FSDP, the buffers of a sharded model go their own ways after the start.
    _models[model] = broadcast_buffers and not any(map(compat.is_fsdp_shard, model.parameters()))
    with fused():
        for parameter in filter(_movable, replicated(model.parameters())):
            dist.broadcast(parameter.detach(), 0, group())
        if broadcast_buffers:
            _copy_buffers(model)


def follow_buffers(models: Iterable[Module]) -> None:
    """DDP does this before each forward pass. Here one rank must be able to make that alone."""
    for model in models:
        if _models[model]:
            _copy_buffers(model)
