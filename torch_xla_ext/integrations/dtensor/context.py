"""Context parallel: attention over a sequence of which each rank holds a part.

torch's ring attention exists only for CUDA's fused kernels. Here each rank gathers the keys and
values, as torch's default ring does too, and attends to them with its own queries. Autograd then
reduce-scatters their gradients.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from torch_xla_ext.device import when
from torch_xla_ext.device.discovery import is_xlax_job
from torch_xla_ext.patching.installers import replaced
from torch_xla_ext.patching.registry import patch

_MODULE = "torch.distributed.tensor.experimental._attention"


def _positions(ranks: int, length: int) -> torch.Tensor:
    """For each rank, where its `length` tokens stand in the whole sequence."""
    positions = torch.arange(ranks * length, dtype=torch.int32, device="cpu")
    if not sys.modules[_MODULE]._cp_options.enable_load_balance:
        return positions.view(ranks, length)
    if length % 2:
        raise ValueError(
            "context_parallel balances the load with two equal runs of tokens on each rank, but a "
            f"rank has {length} tokens. Pad the sequence to a multiple of {2 * ranks}."
        )
    runs = positions.view(2 * ranks, length // 2)
    return torch.cat([runs[:ranks], runs[ranks:].flip(0)], 1)


def _gathered(tensor: Any, mesh: Any) -> torch.Tensor:
    """All ranks' tokens, in the order of the ranks."""
    dim = tensor.dim() - 2
    if not isinstance(tensor, DTensor):
        return funcol.all_gather_tensor_autograd(tensor, dim, mesh)
    # Tensor parallel has split it too.
    own, placements = tensor.device_mesh, tensor.placements
    shared = set(own.mesh.flatten().tolist()) & set(mesh.mesh.tolist())
    if len(shared) > 1 or any(p.is_partial() or p.is_shard(dim) for p in placements):
        raise ValueError(
            "context_parallel expected plain tensors, or DTensors that another mesh dimension "
            f"splits by batch or by head, but attention got {placements} on {own}. Pass this "
            "rank's tokens, with to_local() or redistribute()."
        )
    shape = torch.Size((*tensor.shape[:dim], mesh.size() * tensor.shape[dim], tensor.shape[-1]))
    stride = torch.empty(shape, device="meta").stride()
    local = _gathered(tensor.to_local(), mesh)
    return DTensor.from_local(local, own, placements, shape=shape, stride=stride)


def _attention(
    mesh: Any,
    query: Any,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """A mask has a row for each of this rank's queries, and a column for each key of all ranks."""
    ranks, length = mesh.size(), key.shape[-2]
    if is_causal and (attn_mask is not None or query.shape[-2] != length):
        raise ValueError(
            "Under context_parallel, is_causal needs as many queries as keys, and no attn_mask. "
            f"Got {query.shape[-2]} queries, {length} keys and "
            f"{'no' if attn_mask is None else 'a'} mask."
        )
    if is_causal:
        positions = _positions(ranks, length)
        # As an operand, so that all ranks trace the same graph.
        mine = positions[mesh.get_local_rank(), :, None].to(query.device)
        attn_mask = positions.flatten().to(query.device) <= mine
    elif attn_mask is not None:
        if attn_mask.shape[-1] != ranks * length:
            raise ValueError(
                f"Under context_parallel, attn_mask needs a column for each of the {ranks * length}"
                f" keys of all ranks, but it has the shape {list(attn_mask.shape)}. Pass the whole "
                "mask in `buffers`, with the dimension of its queries in `buffer_seq_dims`."
            )
        attn_mask = attn_mask.index_select(-1, _positions(ranks, length).flatten().to(query.device))
    if attn_mask is not None and isinstance(query, DTensor):
        attn_mask = DTensor.from_local(attn_mask, query.device_mesh)
    key, value = _gathered(key, mesh), _gathered(value, mesh)
    # The operator, since the function in `F` is this one.
    attend = torch.ops.aten.scaled_dot_product_attention.default
    return attend(query, key, value, attn_mask, dropout_p, **options)


class _ByTorchFunction(TorchFunctionMode):
    """Also reaches code that has imported torch's function by name."""

    def __init__(self, theirs: Callable[..., Any], ours: Callable[..., Any]) -> None:
        super().__init__()
        self._theirs, self._ours = theirs, ours

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._ours if func is self._theirs else func)(*args, **kwargs or {})


def _own_part(buffer: torch.Tensor, dim: int, mesh: Any) -> torch.Tensor:
    length, rest = divmod(buffer.shape[dim], mesh.size())
    if rest:
        raise ValueError(
            f"context_parallel cannot split a sequence of {buffer.shape[dim]} evenly over "
            f"{mesh.size()} ranks. Pad it to a multiple of {2 * mesh.size()}."
        )
    mine = _positions(mesh.size(), length)[mesh.get_local_rank()]
    return buffer.index_select(dim, mine.to(buffer.device))


@contextlib.contextmanager
def _sharded(buffers: list[Any], parts: list[torch.Tensor], no_restore: Any) -> Iterator[None]:
    """torch would call `resize_`, with which an XLA tensor cannot grow again."""
    wholes = [(buffer, buffer.data) for buffer in buffers if id(buffer) not in no_restore]
    for buffer, part in zip(buffers, parts, strict=True):
        buffer.data = part
    try:
        yield
    finally:
        for buffer, whole in wholes:
            buffer.data = whole
            # A backward pass after the block must raise, and not take the whole for the part.
            torch.autograd.graph.increment_version(buffer)


@patch(
    f"{_MODULE}:context_parallel",
    when.FIRST_GROUP,
    "On an XLA mesh, attends to the gathered keys and values. torch's ring needs CUDA's kernels",
    "mesh buffers buffer_seq_dims no_restore_buffers",
    "_context_parallel",
    on_import=True,
    feature=f"{_MODULE}:context_parallel",
    concerns=lambda mesh, **_: mesh.device_type == "xla",
)
def _context_parallel(original: Callable[..., Any], mesh: Any, **options: Any) -> Iterator[None]:
    is_ours = mesh.device_type == "xla" and is_xlax_job()
    return (_on_xla if is_ours else original)(mesh, **options)


def _on_xla(
    mesh: Any, *, buffers: Any = None, buffer_seq_dims: Any = None, no_restore_buffers: Any = None
) -> Iterator[None]:
    buffers, dims = list(buffers or ()), list(buffer_seq_dims or ())
    no_restore = set(map(id, no_restore_buffers or ()))
    if mesh.ndim != 1:
        raise ValueError(
            f'context_parallel expected a mesh of one dimension, got {mesh}. Pass mesh["name"].'
        )
    if len(dims) != len(buffers) or not no_restore <= set(map(id, buffers)):
        raise ValueError(
            f"context_parallel expected one of buffer_seq_dims for each of its {len(buffers)} "
            f"buffers, and only those in no_restore_buffers. Got {dims} and {len(no_restore)}."
        )
    parts = [_own_part(buffer, dim, mesh) for buffer, dim in zip(buffers, dims, strict=True)]
    ours = functools.partial(_attention, mesh)
    mode: Any = contextlib.nullcontext()
    if sys.modules[_MODULE]._dispatch_mode.name == "TORCH_FUNCTION":
        mode = _ByTorchFunction(F.scaled_dot_product_attention, ours)
    attending = replaced(F, "scaled_dot_product_attention", ours)
    with _sharded(buffers, parts, no_restore), attending, mode:
        yield
