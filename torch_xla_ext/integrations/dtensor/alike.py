"""Keeps the ranks' graphs the same in `fused()`, though each rank works on its own shard."""

import functools
from typing import Any

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext.schedule.rank import current_rank


@functools.lru_cache(4096)
def _is_even(spec: Any) -> bool:
    counts = [1] * spec.ndim
    for placement, size in zip(spec.placements, spec.mesh.shape, strict=True):
        if placement.is_shard():
            counts[placement.dim] *= size
    return all(length % count == 0 for length, count in zip(spec.shape, counts, strict=True))


def require_even(*specs: Any) -> None:
    """Shards of different shapes cannot share a program. All ranks see that from the same specs."""
    if current_rank().scheduler.traces_alike() and not all(
        spec.tensor_meta and _is_even(spec) for spec in specs
    ):
        current_rank().scheduler.stop_tracing_alike()


def operand(value: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    """A number that differs by rank, as an input of the graph and not a constant in it."""
    return xla.upload(torch.tensor(value, dtype=dtype, device="cpu"))


def own_part(tensor: torch.Tensor, dim: int, index: int, count: int) -> torch.Tensor:
    """A copy of one of `count` equal parts."""
    dim %= tensor.dim()
    length = tensor.shape[dim] // count
    if not (current_rank().scheduler.traces_alike() and tensor.numel()):
        return tensor.narrow(dim, index * length, length).clone()
    parts = tensor.unflatten(dim, (count, length))
    return parts.index_select(dim, operand(index).view(1)).squeeze(dim).clone()
