"""The models of which each rank holds a copy, and the state that they take from rank 0."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext.integrations.accelerate.gradients import Gradients, by_kind
from torch_xla_ext.integrations.accelerate.state import group
from torch_xla_ext.schedule.rank import Rank, current_rank


def is_tensor_parallel(model: Module) -> bool:
    """By transformers' `tp_plan`, some of whose shards are plain tensors."""
    return (getattr(model, "tp_size", None) or 1) > 1


def _ignored_by_ddp(model: Module) -> list[torch.Tensor]:
    """The parameters and buffers that the model asks DistributedDataParallel to leave alone."""
    if is_tensor_parallel(model):
        return [*model.parameters(), *model.buffers()]
    if not (names := set(getattr(model, autograd.DDP_IGNORED_ATTRIBUTE, ()))):
        return []
    named = (*model.named_parameters(), *model.named_buffers())
    return [tensor for name, tensor in named if name in names]


def _is_shard(parameter: torch.Tensor) -> bool:
    """Of torch_xla's FSDP, or a DTensor."""
    return xla.is_fsdp_shard(parameter) or autograd.local(parameter) is not parameter


def _movable(tensor: torch.Tensor) -> bool:
    return xla.holds(tensor) or tensor.is_cpu


class Replicas:
    """All ranks make the same calls, on the thread that traces."""

    def __init__(self, _rank: Rank) -> None:
        self.gradients = Gradients()
        self.held: list[Module] = []  # The models for which `no_sync` is open.
        self.stepping: object = None  # The optimizer whose prepared wrapper is averaging for it.
        # For each model, in the order of `add`, whether its buffers follow rank 0 at every step.
        self._models = WeakIdKeyDictionary()

    def __contains__(self, model: Module) -> bool:
        return model in self._models

    def add(self, model: Module, broadcast_buffers: bool) -> None:
        """Give the model rank 0's state, as DistributedDataParallel does when it wraps one."""
        # As with torch's FSDP, the buffers of a sharded model go their own ways after the start.
        is_sharded = any(map(_is_shard, model.parameters()))
        self._models[model] = broadcast_buffers and not is_sharded
        with current_rank().scheduler.region():
            for parameter in filter(_movable, self.replicated(model.parameters())):
                dist.broadcast(parameter.detach(), 0, group())
            if broadcast_buffers:
                self._copy_buffers(model)

    def owning(self, parameters: Iterable[torch.Tensor]) -> list[Module]:
        """The models that have any of these parameters."""
        wanted = set(parameters)
        return [model for model in self._models if not wanted.isdisjoint(model.parameters())]

    def replicated(self, parameters: Iterable[torch.Tensor]) -> list[torch.Tensor]:
        """Each of the parameters once, without those that are meant to differ between ranks."""
        ignored = {tensor for model in self._models for tensor in _ignored_by_ddp(model)}
        return [p for p in dict.fromkeys(parameters) if not (p in ignored or _is_shard(p))]

    def equalize(self, models: Sequence[Module], others: Sequence[torch.Tensor] = ()) -> None:
        """Average the gradients, and copy rank 0's buffers.

        It takes whole models, since an optimizer may hold a different part of one on each rank.
        DDP copies buffers before each forward pass, but here one rank may make that pass alone.
        """
        parameters = [parameter for model in models for parameter in model.parameters()]
        with current_rank().scheduler.region():
            self.gradients.average(self.replicated([*parameters, *others]))
            for model in filter(self._models.get, models):
                self._copy_buffers(model)

    def _copy_buffers(self, model: Module) -> None:
        ignored = set(_ignored_by_ddp(model))
        for buffers in by_kind(b for b in model.buffers() if _movable(b) and b not in ignored):
            flat = torch.cat([buffer.reshape(-1) for buffer in buffers])
            dist.broadcast(flat, 0, group())
            parts = flat.split([buffer.numel() for buffer in buffers])
            # A graph that awaits its backward pass may have saved them, as batch norm's does.
            with autograd.versions_kept(tuple(b for b in buffers if not b.is_inference())):
                for buffer, part in zip(buffers, parts, strict=True):
                    buffer.copy_(part.view_as(buffer))


def replicas() -> Replicas:
    return current_rank().part(Replicas)
