"""Operators that only move elements."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla_ext._compat import autograd
from torch_xla_ext.device import buckets, when
from torch_xla_ext.device.operators.kernels import (
    correct,
    correct_with_gradient,
    decompose,
    lowered,
)
from torch_xla_ext.patching.kernels import around_xla_kernel
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.patching.shortcuts import ANY, NATURAL, NONE, TENSOR, with_shortcut

aten = torch.ops.aten
Sizes = Sequence[int]
_DIAGONALS = "Takes the right diagonal of a tensor with three or more dimensions"


def _matrices_last(x: Tensor, first: int, second: int) -> list[int]:
    dims = range(x.dim())
    pair = [dims[first], dims[second]]
    return [dim for dim in dims if dim not in pair] + pair


@correct("diagonal_copy", _DIAGONALS)
def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    matrices = aten.permute_copy(x, _matrices_last(x, first, second))
    return lowered(aten.diagonal_copy.default, x.dtype, matrices, offset, -2, -1)


@correct("diagonal_scatter", _DIAGONALS)
def _with_diagonal(
    x: Tensor, values: Tensor, offset: int = 0, first: int = 0, second: int = 1
) -> Tensor:
    order = _matrices_last(x, first, second)
    matrices = aten.permute_copy(x, order)
    matrices = lowered(aten.diagonal_scatter.default, x.dtype, matrices, values, offset, -2, -1)
    return aten.permute_copy(matrices, [order.index(dim) for dim in range(x.dim())])


def _strided(
    operator: Any, x: Tensor, size: Sizes, stride: Sizes, offset: int | None = None
) -> Any:
    """Without an offset, torch_xla takes two shortcuts, and a view of another rank avoids both.

    It starts at the first element of the tensor that `x` is a slice of, and it takes strides that
    it does not understand for those of a slice.
    """
    if autograd.is_real(x) and x.numel() and not offset:
        x = x.view(x.shape if tuple(stride) == x.stride() else [1] * (len(size) + 1) + [-1])
    return autograd.recording_kernel(operator)(x, size, stride, offset)


_view = functools.partial(_strided, aten.as_strided.default)
for _name, _cut in [
    ("as_strided", functools.partial(buckets.as_strided, _view)),
    ("as_strided_copy", functools.partial(_strided, aten.as_strided_copy.default)),
]:
    correct_with_gradient(
        _name,
        "Reads the elements that the strides name, from the start of a slice too",
        "self size stride storage_offset",
    )(_cut)


@correct("as_strided_scatter", "Writes the elements that the strides name")
def _with_strided(
    x: Tensor, values: Tensor, size: Sizes, stride: Sizes, offset: int | None = None
) -> Tensor:
    flat, offset = aten.view_copy(x, [-1]), offset or 0
    order = sorted(range(len(size)), key=lambda dim: -stride[dim])
    places = torch.empty(x.numel(), device="meta").as_strided(size, stride, offset)
    if places.permute(order).is_contiguous():
        values = aten.view_copy(aten.permute_copy(values, order), [-1])
        flat = flat.slice_scatter(values, 0, offset, offset + len(values)) if len(values) else flat
    else:
        places = torch.arange(x.numel(), device="cpu").as_strided(size, stride, offset)
        flat = flat.index_put((places,), values)
    return aten.view_copy(flat, x.shape)


@correct("roll", "Takes an empty tensor, where torch_xla crashes")
def _roll(x: Tensor, *args: Any) -> Tensor:
    return lowered(aten.roll.default, x.dtype, x, *args) if x.numel() else x.clone()


@correct("repeat", "Takes a count of 0")
def _repeat(x: Tensor, counts: Sizes) -> Tensor:
    if 0 in counts:
        return x.new_zeros(torch.empty(x.shape, device="meta").repeat(counts).shape)
    return lowered(aten.repeat.default, x.dtype, x, counts)


def _clipped(x: Tensor, dim: int = 0, *bounds: Any) -> list[Any]:
    """A slice's arguments. torch_xla clips them at the end of a dimension, but not at its start."""
    return [dim, *(each and max(each, -x.size(dim)) for each in bounds)]


def _slice(previous: Any, x: Tensor, *args: Any) -> Tensor:
    return previous(x, *_clipped(x, *args))


def _with_slice(previous: Any, x: Tensor, values: Tensor, *args: Any) -> Tensor:
    return previous(x, values, *_clipped(x, *args))


_FROM_START = (ANY, NATURAL | NONE, NATURAL | NONE)
for _name, _kernel, _usual in [
    ("slice_copy.Tensor", _slice, (TENSOR, *_FROM_START)),
    ("slice_scatter.default", _with_slice, (TENSOR, TENSOR, *_FROM_START)),
]:
    patch(
        f"torch:ops.aten.{_name}",
        when.IMPORT_TORCH_XLA,
        "Takes a slice that reaches back past the first element",
        how=with_shortcut(around_xla_kernel, _usual),
    )(_kernel)


@correct_with_gradient(
    "_pack_padded_sequence",
    "Gives `batch_sizes` that recurrent layers can read",
    "input lengths batch_first",
)
def _pack(padded: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """Functionalization would wrap the sizes, though they are on the CPU."""
    places = torch.arange(padded.shape[:2].numel(), device="cpu").view(padded.shape[:2])
    places, batch_sizes = aten._pack_padded_sequence(places, lengths, batch_first)
    return padded.flatten(0, 1)[places.to(padded.device)], batch_sizes


decompose("_chunk_cat", "Gives the chunks, where torch's kernel leaves zeros")
