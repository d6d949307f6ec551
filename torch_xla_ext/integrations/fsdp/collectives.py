"""FSDP2's all-gather and reduce-scatter, written without writes to views or to storages.

`param` is torch's FSDPParam. Each call moves one flat buffer for all parameters of a module.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F

from torch_xla_ext._compat import autograd
from torch_xla_ext.integrations.dtensor import alike
from torch_xla_ext.schedule.ordering import hold_until

# Each view that `split` makes would trace the whole split again.
_split: Any = torch.split_with_sizes_copy


def _padded(flat: torch.Tensor, length: int) -> torch.Tensor:
    if not (size := flat.numel()):
        return flat.new_zeros(length)
    return F.pad(flat, (0, length - size)) if size < length else flat


def _trimmed(padded: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Its first elements, as a tensor that is no view."""
    is_padded = padded.numel() > shape.numel()
    return torch.view_copy(padded.flatten()[: shape.numel()] if is_padded else padded, shape)


def part_to_keep(param: Any, whole: torch.Tensor) -> torch.Tensor:
    """What this rank holds from forward to backward, if `reshard_after_forward` is a number."""
    mesh = param.post_forward_mesh_info
    flat = _padded(whole.flatten(), whole.numel() + -whole.numel() % mesh.shard_mesh_size)
    return alike.own_part(flat, 0, mesh.shard_mesh_rank, mesh.shard_mesh_size)


def _part_to_send(param: Any, from_kept: bool) -> torch.Tensor:
    if from_kept:
        return param._sharded_post_forward_param_data
    shard = param._sharded_local_tensor.to(param.param_dtype or param.orig_dtype)
    return _padded(shard.flatten(), param.padded_sharded_param_size.numel())


def _whole(param: Any, rows: torch.Tensor, from_kept: bool) -> torch.Tensor:
    """`rows` has each rank's part."""
    shape, dim = param._orig_size, param.fsdp_placement.dim
    if dim and not from_kept:
        return torch.cat(rows.reshape(len(rows), *param.padded_sharded_param_size).unbind(), dim)
    return _trimmed(rows, shape)


def all_gather(
    params: Sequence[Any],
    group: dist.ProcessGroup,
    collective: Any,
    from_kept: bool,
    after: Sequence[torch.Tensor],
) -> list[torch.Tensor]:
    """Each parameter's whole value. In one graph, the gather comes no earlier than `after`."""
    indices_by_dtype: dict[torch.dtype, list[int]] = {}
    for index, param in enumerate(params):
        indices_by_dtype.setdefault(param.param_dtype or param.orig_dtype, []).append(index)
    wholes = {}
    for indices in indices_by_dtype.values():
        parts = [_part_to_send(params[index], from_kept) for index in indices]
        mine, lengths = torch.cat(parts), [part.numel() for part in parts]
        del parts  # A launch would compute and keep every tensor that is alive.
        if after:
            hold_until([mine], after)
        everyone = mine.new_empty(group.size() * len(mine))
        collective(output_tensor=everyone, input_tensor=mine, group=group, async_op=False)
        columns = _split(everyone.view(group.size(), len(mine)), lengths, 1)
        for index, rows in zip(indices, columns, strict=True):
            wholes[index] = _whole(params[index], rows, from_kept)
    return [wholes[index] for index in range(len(params))]


def _rows(param: Any, gradient: torch.Tensor, count: int) -> torch.Tensor:
    """One row for each rank."""
    if dim := param.fsdp_placement.dim:
        gradient = torch.cat(gradient.chunk(count, dim))
    length = param.padded_sharded_param_size.numel()
    if gradient.numel() < count * length:
        gradient = _padded(gradient.flatten(), count * length)
    return gradient.reshape(count, length)


def reduce_scatter(
    params: Sequence[Any],
    gradients: list[torch.Tensor],
    group: dist.ProcessGroup,
    collective: Any,
    op: Any,
    dtype: torch.dtype,
    divisor: float | None,
) -> torch.Tensor:
    """This rank's part of all gradients, flat. It empties `gradients`, to free them."""
    pairs = zip(params, gradients, strict=True)
    everyone = torch.cat([_rows(p, g.to(dtype), group.size()) for p, g in pairs], 1)
    everyone = (everyone.flatten() / divisor) if divisor else everyone.flatten().clone()
    del pairs
    gradients.clear()
    mine = everyone.new_empty(len(everyone) // group.size())
    collective(output_tensor=mine, input_tensor=everyone, group=group, op=op)
    return mine


def accumulate(params: Sequence[Any], flat: torch.Tensor) -> None:
    """Add each part of a reduced buffer to its parameter's gradient, and run that one's hooks."""
    lengths = [param.padded_sharded_param_size.numel() for param in params]
    for param, part in zip(params, _split(flat, lengths), strict=True):
        part, sharded = _trimmed(part, param.sharded_size), param.sharded_param
        if sharded.grad is None:
            sharded.grad = param.to_sharded_dtensor(part)
        else:
            autograd.local(sharded.grad).add_(part)
        for hook in (sharded._post_accumulate_grad_hooks or {}).values():
            hook(sharded)
