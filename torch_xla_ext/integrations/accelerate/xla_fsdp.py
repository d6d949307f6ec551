"""Clips the gradients of an XLA FSDP model, of which each rank holds a different part."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import group
from torch_xla_ext.patching.registry import patch

# The attribute of a shard that has the ordinals of the ranks which hold the parameter's parts.
_HOLDERS = "_xlax_holders"


@patch(
    "torch_xla.distributed.fsdp:XlaFullyShardedDataParallel._shard_parameters_",
    when.ACCELERATE,
    "Notes on each shard which ranks hold the others, for `clip_grad_norm_`",
    "self params_to_shard",
    "sharded_params",
    on_import=True,
)
def _note_holders(original: Callable[..., None], fsdp: Any, params_to_shard: Any) -> None:
    """A shard does not know its module, and with `sharding_groups` each group has a whole model."""
    original(fsdp, params_to_shard)
    groups = fsdp.sharding_groups or [range(xr.world_size())]
    mine = next((group for group in groups if xr.global_ordinal() in group), ())
    for shard in fsdp.sharded_params:
        setattr(shard, _HOLDERS, (repr(groups), tuple(mine)))


def _by_holders(shards: Sequence[torch.Tensor]) -> dict[Any, list[torch.Tensor]]:
    """The gradients. A key includes all the groups, so every rank finds as many keys."""
    gradients: dict[Any, list[torch.Tensor]] = {}
    for shard in shards:
        if not hasattr(shard, _HOLDERS):
            raise RuntimeError(
                "accelerator.clip_grad_norm_ cannot tell which ranks share this FSDP parameter. "
                "Import torch_xla_ext.accelerate before you wrap the model."
            )
        found = gradients.setdefault(getattr(shard, _HOLDERS), [])
        found += [] if shard.grad is None else [shard.grad]
    return gradients


@torch.no_grad()
def clip_norm(
    parameters: Sequence[torch.Tensor], max_norm: float, norm_type: float
) -> torch.Tensor:
    """Clip by the norm of the whole model. Parameters outside FSDP count once."""
    shards = [p for p in parameters if xla.is_fsdp_shard(p)]
    parts = [p.grad for p in parameters if p.grad is not None and not xla.is_fsdp_shard(p)]
    device = shards[0].device
    is_me = xla.upload(torch.arange(xr.world_size(), device="cpu") == xr.global_ordinal())
    for (_, holders), gradients in _by_holders(shards).items():
        # A gather by ordinal, as an all-reduce, which alone may join graphs that differ.
        mine = get_total_norm(gradients, norm_type).to(device, torch.float32)
        everyones = torch.where(is_me, mine, 0)
        dist.all_reduce(everyones, dist.ReduceOp.SUM, group())
        parts.append(everyones.index_select(0, xla.upload(torch.tensor(holders, device="cpu"))))
    norm = get_total_norm(parts, norm_type)
    clip_grads_with_norm_(parameters, max_norm, norm)
    return norm
