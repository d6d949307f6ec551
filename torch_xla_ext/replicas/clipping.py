"""Clips the gradients of an XLA FSDP model, of which each rank holds a different part."""

import math
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from torch_xla_ext._compat import xla


def refuse_subgroups(models: Iterable[torch.nn.Module], parameters: Sequence[torch.Tensor]) -> None:
    """The norm below would count a shard once for each group that has a copy of it."""
    wanted = set(parameters)
    for module in (module for model in models for module in model.modules()):
        groups = vars(module).get("sharding_groups") or []
        if len(groups) > 1 and not wanted.isdisjoint(module.parameters()):
            raise ValueError(
                "accelerator.clip_grad_norm_ needs a model that is sharded over all ranks, but "
                f"this one has sharding_groups={groups}. Call the FSDP module's own "
                "clip_grad_norm_(max_norm, groups=sharding_groups)."
            )


@torch.no_grad()
def clip_norm(
    parameters: Sequence[torch.Tensor], max_norm: float, norm_type: float, group: dist.ProcessGroup
) -> torch.Tensor:
    """Clip by the norm of the whole model. Parameters outside FSDP count once."""
    shards = [p for p in parameters if xla.is_fsdp_shard(p)]
    norm = get_total_norm([p.grad for p in shards if p.grad is not None], norm_type)
    norm = norm.to(shards[0].device, torch.float32)
    if norm_type == math.inf:
        dist.all_reduce(norm, dist.ReduceOp.MAX, group)
    else:
        norm = norm**norm_type
        dist.all_reduce(norm, dist.ReduceOp.SUM, group)
        norm = norm ** (1 / norm_type)
    whole = [p.grad for p in parameters if p.grad is not None and not xla.is_fsdp_shard(p)]
    norm = get_total_norm([norm, *whole], norm_type)
    clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
