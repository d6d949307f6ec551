"""Reads and writes at an index that is a tensor.

The CPU raises for an index out of range. XLA reads the nearest element, or skips the write. An
error would cost a read of the index, so all floats that such a call reads or writes become NaN.
"""

import functools
import operator as python
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xla_ext._compat import xla
from torch_xla_ext.device.operators.dtypes import as_tensor, device_of, is_integral
from torch_xla_ext.device.operators.kernels import correct, correct_each, generic, lowered

aten = torch.ops.aten
_WHY = "Gives NaN for an index out of range"
Indices = Sequence[Tensor | None]


class _Bounds:
    """Moves the indices of one call into range, and notes whether they all were."""

    def __init__(self, x: Tensor) -> None:
        self._x = x
        self._checks: list[Tensor] = []

    def keep(self, index: Tensor, size: int, *, from_end: bool = False) -> Tensor:
        if not index.numel():
            return index
        low = -size if from_end else 0
        if not size or (not xla.holds(index) and not low <= index.min() <= index.max() < size):
            raise IndexError(f"An index is out of bounds for a dimension with size {size}")
        if not xla.holds(index) or is_integral(self._x.dtype):
            return index
        inside = index.clamp(low, size - 1)
        self._checks.append((inside == index).all())
        return inside

    def keep_each(self, indices: Indices) -> list[Tensor | None]:
        kept, dim = [], 0
        for index in indices:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < self._x.dim():
                index = self.keep(index, self._x.shape[dim], from_end=True)
            kept.append(index)
            dim += index.dim() if index is not None and is_mask else 1
        return kept

    def marked(self, values: Any) -> Any:
        if not self._checks:
            return values
        return torch.where(functools.reduce(python.and_, self._checks), values, torch.nan)


def _size(x: Tensor, dim: int) -> int:
    return x.size(dim) if x.dim() else 1


def _at_least_1d(*tensors: Tensor) -> list[Tensor]:
    return [x if x.dim() else aten.view_copy(x, [1]) for x in tensors]


def _viewed(x: Tensor, shape: torch.Size) -> Tensor:
    return x if x.shape == shape else aten.view_copy(x, shape)


@correct("gather", f"{_WHY}. Takes tensors with no dimensions, and any empty index")
def _gather(x: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    if not index.numel():
        return x.new_zeros(index.shape)
    x, places = _at_least_1d(x, index)
    return _viewed(_read_along(aten.gather.default, x, dim, places, **options), index.shape)


@correct_each("index_select", _WHY)
def _read_along(operator: Any, x: Tensor, dim: int, index: Tensor, **options: Any) -> Tensor:
    bounds = _Bounds(x)
    index = bounds.keep(index, _size(x, dim))
    return bounds.marked(lowered(operator, x.dtype, x, dim, index, **options))


@correct("take", _WHY)
def _take(x: Tensor, index: Tensor) -> Tensor:
    bounds = _Bounds(x)
    index = bounds.keep(index, x.numel(), from_end=True)
    return bounds.marked(lowered(aten.take.default, x.dtype, x, index))


@correct("index.Tensor", _WHY)
def _read(x: Tensor, indices: Indices) -> Tensor:
    x = x if xla.holds(x) else x.to(device_of(*indices))
    bounds = _Bounds(x)
    return bounds.marked(lowered(aten.index.Tensor, x.dtype, x, bounds.keep_each(indices)))


@correct("index_put", _WHY)
def _write(x: Tensor, indices: Indices, values: Tensor, accumulate: bool = False) -> Tensor:
    bounds = _Bounds(x)
    indices = bounds.keep_each(indices)
    values = bounds.marked(values.to(x.device))
    return generic(aten.index_put.default, x, indices, values, accumulate)


@correct("put", _WHY)
def _put(x: Tensor, index: Tensor, values: Tensor, accumulate: bool = False) -> Tensor:
    bounds = _Bounds(x)
    index = bounds.keep(index, x.numel(), from_end=True)
    return generic(aten.put.default, x, index, bounds.marked(values), accumulate)


@correct_each("scatter.src scatter.reduce scatter_add scatter_reduce.two", _WHY)
def _scatter(
    operator: Any, x: Tensor, dim: int, index: Tensor, values: Tensor, *args: Any, **options: Any
) -> Tensor:
    if not index.numel():
        return x.clone()
    bounds, (rows, index, values) = _Bounds(x), _at_least_1d(x, index, values)
    index = bounds.keep(index, _size(x, dim))
    rows = lowered(operator, x.dtype, rows, dim, index, bounds.marked(values), *args, **options)
    return _viewed(rows, x.shape)


@correct("scatter.value scatter.value_reduce", _WHY)
def _scatter_number(x: Tensor, dim: int, index: Tensor, value: Any, **options: Any) -> Tensor:
    values = torch.full(index.shape, value, dtype=x.dtype, device=x.device)
    return torch.scatter(x, dim, index, values, **options)


def _write_along(
    x: Tensor, dim: int, index: Tensor, values: Tensor, *, add: bool = False, from_end: bool = False
) -> Tensor:
    if index.dim() > 1:
        raise IndexError(f"Expected an index with 0 or 1 dimensions, but it has {index.dim()}")
    bounds = _Bounds(x)
    index = bounds.keep(aten.view_copy(index, [-1]), _size(x, dim), from_end=from_end)
    [rows] = _at_least_1d(x)
    indices = [None] * (dim % rows.dim()) + [index]
    result = generic(aten.index_put.default, rows, indices, bounds.marked(values), add)
    return _viewed(result, x.shape)


def _check_source(x: Tensor, dim: int, index: Tensor, source: Tensor) -> None:
    shape = list(x.shape) or [1]
    shape[dim] = index.numel()
    if (source.dtype, list(source.shape) or [1]) != (x.dtype, shape):
        raise RuntimeError(
            f"Expected a source of {x.dtype} and shape {shape}, but it has {source.dtype} and "
            f"{list(source.shape)}"
        )


# torch_xla leaves `dim` out of the graph key of these two.
_ALONG = f"{_WHY}, and does not run the program that was compiled for another `dim`"


@correct("index_add", _ALONG)
def _index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    _check_source(x, dim, index, source)
    if alpha != 1:
        source = source * as_tensor(alpha, x.dtype, x.device)
    return _write_along(x, dim, index, source, add=True)


@correct("index_copy", _ALONG)
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    _check_source(x, dim, index, source)
    return _write_along(x, dim, index, source)


@correct("index_fill.int_Scalar index_fill.int_Tensor", f"{_WHY}, and counts a negative one back")
def _index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    return _write_along(x, dim, index, as_tensor(value, x.dtype, x.device), from_end=True)
