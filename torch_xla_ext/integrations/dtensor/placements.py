"""How an XLA tensor becomes a DTensor, and moves from one placement to another."""

import functools
import types
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import _mesh_resources
from torch.distributed.tensor import Shard

from torch_xla_ext._compat import xla
from torch_xla_ext._compat.autograd import is_real
from torch_xla_ext.device import when
from torch_xla_ext.device.discovery import is_xlax_job
from torch_xla_ext.integrations.dtensor import alike
from torch_xla_ext.patching.registry import Original, patch

_TENSOR = "torch.distributed.tensor"
_NOT_SPMD = 'In an xlax job, makes DTensors. torch hands every "xla" mesh over to SPMD'


def _is_xla(tensor: torch.Tensor) -> bool:
    return xla.holds(tensor) and is_real(tensor)


@functools.cache
def _without_spmd(function: Any) -> Original:
    """A copy of the function in which `device_type == "xla"` is never true.

    torch tests for "xla" in the middle of the function, and then moves the tensor to that same
    device type. So no argument gets past the test, and the only other way is to rewrite the rest.
    """
    constants = tuple("SPMD" if each == "xla" else each for each in function.__code__.co_consts)
    code = function.__code__.replace(co_consts=constants)
    copy = types.FunctionType(code, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def _is_ours(mesh: Any) -> bool:
    return (mesh or _mesh_resources.get_current_mesh()).device_type == "xla" and is_xlax_job()


@patch(
    f"{_TENSOR}._api:distribute_tensor",
    when.FIRST_GROUP,
    _NOT_SPMD,
    "tensor device_mesh",
    "xla_distribute_tensor",
)
def _distribute_tensor(
    original: Original, tensor: Any, device_mesh: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not _is_ours(device_mesh):
        return original(tensor, device_mesh, *args, **kwargs)
    result = _without_spmd(original)(tensor, device_mesh, *args, **kwargs)
    if result is not tensor and any(placement.is_shard() for placement in result.placements):
        # As a view, the shard would keep the whole tensor, and each write would rewrite that.
        local = result._local_tensor
        result._local_tensor = local.detach().clone().requires_grad_(local.requires_grad)
    return result


@patch(
    f"{_TENSOR}._api:distribute_module",
    when.FIRST_GROUP,
    _NOT_SPMD,
    "module device_mesh",
    "xla_distribute_module",
)
def _distribute_module(
    original: Original, module: Any, device_mesh: Any = None, *args: Any, **kwargs: Any
) -> Any:
    distribute = _without_spmd(original) if _is_ours(device_mesh) else original
    return distribute(module, device_mesh, *args, **kwargs)


@patch(
    f"{_TENSOR}._redistribute:redistribute_local_tensor",
    when.FIRST_GROUP,
    "In `fused()`, keeps uneven shards out of a program that all ranks must share",
    "local_tensor current_spec target_spec",
)
def _redistribute(
    original: Original, local_tensor: Any, current_spec: Any, target_spec: Any, **kwargs: Any
) -> Any:
    if _is_xla(local_tensor):
        alike.require_even(current_spec, target_spec)
    return original(local_tensor, current_spec, target_spec, **kwargs)


@patch(
    f"{_TENSOR}.placement_types:Shard._replicate_to_shard",
    when.FIRST_GROUP,
    "In `fused()`, picks a rank's shard by an operand, so that all ranks trace the same graph",
    "self local_tensor mesh mesh_dim shard_index",
)
def _pick_shard(
    original: Original, shard: Shard, local_tensor: Any, mesh: Any, mesh_dim: int, shard_index: int
) -> Any:
    count = mesh.size(mesh_dim)
    if _is_xla(local_tensor) and local_tensor.shape[shard.dim] % count == 0:
        return alike.own_part(local_tensor, shard.dim, shard_index, count)
    return original(shard, local_tensor, mesh, mesh_dim, shard_index)


@patch(
    f"{_TENSOR}._collective_utils:shard_dim_alltoall",
    when.FIRST_GROUP,
    "Moves the shards to another dimension with an `all_to_all`. torch's kernel needs NCCL",
    "input gather_dim shard_dim mesh mesh_dim",
)
def _move_shards(
    original: Original, input: Any, gather_dim: int, shard_dim: int, mesh: Any, mesh_dim: int
) -> Any:
    if not xla.holds(input):
        return original(input, gather_dim, shard_dim, mesh, mesh_dim)
    parts = input.unflatten(shard_dim, (mesh.size(mesh_dim), -1)).movedim(shard_dim, 0)
    arrived = funcol.all_to_all_single(parts, None, None, (mesh, mesh_dim))
    return torch.cat(arrived.unbind(), gather_dim)


_MASKS = "Masks a sharded vocabulary on the device, where an index of booleans would leave it"


@patch(
    f"{_TENSOR}._ops._embedding_ops:_MaskPartial._partition_value",
    when.FIRST_GROUP,
    _MASKS,
    "self tensor mesh mesh_dim",
    "offset_shape offset_dim materialize_mask",
)
def _own_tokens(original: Original, partial: Any, tensor: Any, mesh: Any, mesh_dim: int) -> Any:
    if not _is_xla(tensor):
        return original(partial, tensor, mesh, mesh_dim)
    vocabulary = partial.offset_shape[partial.offset_dim]
    size, offset = Shard._local_shard_size_and_offset(
        vocabulary, mesh.size(mesh_dim), mesh.get_local_rank(mesh_dim)
    )
    tokens = tensor - alike.operand(offset, tensor.dtype)
    elsewhere = (tokens < 0) | (tokens >= size)
    partial.mask_buffer.materialize_mask(elsewhere)
    return tokens.masked_fill(elsewhere, 0)


@patch(
    f"{_TENSOR}._ops._embedding_ops:MaskBuffer.apply_mask",
    when.FIRST_GROUP,
    _MASKS,
    "self tensor",
    "data refcount",
)
def _apply_mask(original: Original, buffer: Any, tensor: Any) -> None:
    if buffer.data is None or not _is_xla(tensor):
        return original(buffer, tensor)
    mask = buffer.data
    tensor.masked_fill_(mask if mask.dim() == tensor.dim() else mask.unsqueeze(-1), 0)
