"""Operators that run on each shard of XLA DTensors, in place of DTensor's own sharding rule."""

import contextlib
import pkgutil
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, _random

from torch_xla_ext.device import when
from torch_xla_ext.integrations.dtensor.dispatch import KERNELS
from torch_xla_ext.patching.kernels import for_key
from torch_xla_ext.patching.registry import patch


@for_key("DTensor")
def _dtensor_kernel(target: str, replacement: Callable[..., Any]) -> None:
    KERNELS[pkgutil.resolve_name(target)] = replacement


def _mesh_of(name: str, *tensors: torch.Tensor | None) -> Any:
    is_mixed = not all(isinstance(x, DTensor) for x in tensors if x is not None)
    if is_mixed and not DTensor._op_dispatcher._allow_implicit_replication:
        raise RuntimeError(
            f"{name} got mixed torch.Tensor and DTensor. Make all of its tensors DTensors, with "
            "distribute_tensor or DTensor.from_local."
        )
    return next(x.device_mesh for x in tensors if isinstance(x, DTensor))


def _shard(tensor: torch.Tensor | None, mesh: Any, dims: list[int | None]) -> Any:
    """This rank's part of an operand, for work that each mesh dimension splits along one of `dims`.

    They count from the end. An operand that is broadcast along one stays whole, and the ranks'
    gradients for it add up.
    """
    if tensor is None:
        return None
    if not isinstance(tensor, DTensor):
        tensor = DTensor.from_local(tensor, mesh, run_check=False)
    placements: list[Any] = []
    gradients: list[Any] = []
    for dim in dims:
        is_split = dim is not None and -dim <= tensor.dim() and tensor.shape[dim] > 1
        placements.append(Shard(tensor.dim() + dim) if dim and is_split else Replicate())
        gradients.append(placements[-1] if is_split or dim is None else Partial())
    return tensor.redistribute(mesh, placements).to_local(grad_placements=gradients)


def _joined(local: torch.Tensor, mesh: Any, dims: list[int | None], shape: Any) -> DTensor:
    placements = [Replicate() if dim is None else Shard(len(shape) + dim) for dim in dims]
    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(local, mesh, placements, shape=torch.Size(shape), stride=stride)


def _split_dims(tensor: torch.Tensor, mesh: Any, whole: int) -> list[int | None]:
    """Where the tensor is sharded, counted from the end, but for its last `whole` dimensions."""
    placements = tensor.placements if isinstance(tensor, DTensor) else [Replicate()] * mesh.ndim
    dims = [p.dim - tensor.dim() if type(p) is Shard else 0 for p in placements]
    return [dim if dim < -whole and tensor.shape[dim] > 1 else None for dim in dims]


@patch(
    "torch:ops.aten.layer_norm.default",
    when.FIRST_GROUP,
    "Under `SequenceParallel`, sums the weights' gradients, or clipping would misjudge their norm",
    "input normalized_shape weight bias eps",
    how=_dtensor_kernel,
)
def _layer_norm(
    x: Any, shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5, *_: Any
) -> DTensor:
    mesh = _mesh_of("layer_norm", x, weight, bias)
    dims = _split_dims(x, mesh, len(shape))
    local, weight, bias = (_shard(each, mesh, dims) for each in (x, weight, bias))
    if local.numel():
        local = F.layer_norm(local, shape, weight, bias, eps)
    else:  # An empty shard must still give its parameters a gradient.
        local = local * (1 if weight is None else weight) + (0 if bias is None else bias)
    return _joined(local, mesh, dims, x.shape)


@patch(
    "torch:ops.aten.scaled_dot_product_attention.default",
    when.FIRST_GROUP,
    "Runs attention on each shard of XLA DTensors that are sharded by batch or by head",
    "query key value attn_mask dropout_p is_causal",
    how=_dtensor_kernel,
)
def _attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    dropout_p: float = 0.0,
    *args: Any,
    **kwargs: Any,
) -> DTensor:
    mesh = _mesh_of("scaled_dot_product_attention", query, key, value, mask)
    dims = _split_dims(query, mesh, 2)
    for dim in set(filter(None, dims)):
        # With grouped queries, a rank's keys serve its queries only if both split evenly.
        count = torch.Size(n for n, d in zip(mesh.shape, dims, strict=True) if d == dim).numel()
        lengths = {x.shape[dim] for x in (query, key, value) if -dim <= x.dim()} - {1}
        if len(lengths) > 1 and any(length % count for length in lengths):
            dims = [None if each == dim else each for each in dims]
    q, k, v, bias = (_shard(each, mesh, dims) for each in (query, key, value, mask))
    batch = [*query.shape[:-2]]
    if not kwargs.get("enable_gqa"):
        batch = [*torch.broadcast_shapes(batch, key.shape[:-2], value.shape[:-2])]
    shape = (*batch, query.shape[-2], value.shape[-1])
    with _drawing_for(mesh, dims, shape) if dropout_p else contextlib.nullcontext():
        # The operator, since `context_parallel` replaces the function in `F`.
        attend = torch.ops.aten.scaled_dot_product_attention.default
        local = attend(q, k, v, bias, dropout_p, *args, **kwargs)
    return _joined(local, mesh, dims, shape)


def _drawing_for(mesh: Any, dims: list[int | None], shape: Any) -> Any:
    _random._rng_tracker = _random._rng_tracker or _random.OffsetBasedRNGTracker(mesh)
    placements = tuple(Replicate() if dim is None else Shard(len(shape) + dim) for dim in dims)
    return _random._rng_tracker._distribute_region(_random.DTensorSpec(mesh, placements))
