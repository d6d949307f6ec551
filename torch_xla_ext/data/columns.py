"""Finds the columns of a nested batch or result: the parts with one entry for each sample."""

import copy
import dataclasses
from collections.abc import Callable, Container, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch

from torch_xla_ext.data import plan

Array = torch.Tensor | np.ndarray


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, or None if this is no container."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    """A container of the same type with other parts."""
    if isinstance(node, list | tuple):
        return getattr(node, "_make", type(node))(list(parts.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return parts
    twin = copy.copy(node)
    for key, part in parts.items():
        if isinstance(twin, MutableMapping):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin


def rewrite(
    node: Any,
    change: Callable[[Any, tuple[Any, ...]], Any],
    is_leaf: Callable[[Any], bool] = lambda _: False,
    path: tuple[Any, ...] = (),
) -> Any:
    """Put `change(leaf, keys that lead to it)` in the place of each leaf."""
    if is_leaf(node) or (parts := children(node)) is None:
        return change(node, path)
    return rebuild(node, {k: rewrite(v, change, is_leaf, (*path, k)) for k, v in parts.items()})


def leaves(
    node: Any, is_leaf: Callable[[Any], bool] = lambda _: False, path: tuple[Any, ...] = ()
) -> dict[tuple[Any, ...], Any]:
    if is_leaf(node) or (parts := children(node)) is None:
        return {path: node}
    return {p: leaf for k, v in parts.items() for p, leaf in leaves(v, is_leaf, (*path, k)).items()}


def name(root: str, path: tuple[Any, ...]) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def describe(array: Array, axis: int | None) -> str:
    """Such as "float32[rows, 8]"."""
    dims = ["rows" if dim == axis else str(size) for dim, size in enumerate(array.shape)]
    return f"{str(array.dtype).removeprefix('torch.')}[{', '.join(dims)}]"


def count_rows(batch: Any, batchdim: int) -> int:
    """The size of a batch that was collated elsewhere."""
    for leaf in leaves(batch).values():
        if isinstance(leaf, Array) and leaf.ndim:
            return int(leaf.shape[batchdim if batchdim < leaf.ndim else 0])
    if isinstance(batch, Mapping) and batch:
        return max(count_rows(part, batchdim) for part in batch.values())
    if isinstance(batch, tuple) and batch and all(isinstance(p, list | tuple) for p in batch):
        return len(batch[0])
    return len(batch) if isinstance(batch, list | tuple) else 1


@dataclasses.dataclass(frozen=True)
class Layout:
    """A column has one of `lengths` entries. A list can be a column, or a container of columns."""

    lengths: tuple[int, ...]
    batchdim: int
    # By id, whether a list or tuple is a column, whatever it looks like.
    known: Mapping[int, bool] = dataclasses.field(default_factory=dict)

    def axis(self, array: Array) -> int | None:
        """The dimension that runs over the samples, if there is one."""
        dims = (dim for dim in (self.batchdim, 0) if dim < array.ndim)
        return next((dim for dim in dims if array.shape[dim] in self.lengths), None)

    def is_column(self, node: Any) -> bool:
        if isinstance(node, Array):
            return self.axis(node) is not None
        if id(node) in self.known:
            return self.known[id(node)]
        if not self._fits(node):
            return False
        if isinstance(node, tuple):  # default_collate leaves strings in tuples.
            return not any(map(self.is_column, self._inside(node)))
        if not any(isinstance(leaf, Array) for leaf in leaves(node).values()):
            return True
        return not self._holds_columns(node)

    def is_unclear(self, node: Any) -> bool:
        """Whether `is_column` has to guess."""
        if not self._fits(node):
            return False
        return not self.is_column(node) if isinstance(node, tuple) else self._holds_columns(node)

    def _fits(self, node: Any) -> bool:
        is_sequence = isinstance(node, list | tuple) and not hasattr(node, "_make")
        return is_sequence and len(node) in self.lengths

    def _inside(self, node: Any) -> list[Any]:
        return [leaf for part in node for leaf in leaves(part, self.is_column).values()]

    def _holds_columns(self, node: Any) -> bool:
        return all(leaf is None or self.is_column(leaf) for leaf in self._inside(node))

    def fitting(self, node: Any, path: tuple[Any, ...] = ()) -> dict[tuple[Any, ...], Any]:
        """By path, all arrays and lists that are as long as a column."""
        fits = self.is_column(node) if isinstance(node, Array) else self._fits(node)
        found = {path: node} if fits else {}
        for key, part in (children(node) or {}).items():
            found |= self.fitting(part, (*path, key))
        return found

    def resize(self, batch: Any, rows: int, theirs: Container[tuple[Any, ...]]) -> Any:
        """The batch with its samples repeated until there are `rows`.

        `theirs` are the paths that are `fitting` in a batch of that many rows. Only a column has
        its batch's length in both.
        """
        picks = plan.cycle(range(self.lengths[0]), rows)
        ids = {id(node) for path, node in self.fitting(batch).items() if path in theirs}

        def change(leaf: Any, path: tuple[Any, ...]) -> Any:
            return self.select(leaf, picks) if id(leaf) in ids else leaf

        return rewrite(batch, change, lambda node: id(node) in ids)

    def select(self, column: Any, picks: list[int]) -> Any:
        if isinstance(column, Array):
            return select(column, self.axis(column) or 0, picks)
        return type(column)(column[i] for i in picks)


def select(array: Any, axis: int, picks: list[int]) -> Any:
    if isinstance(array, np.ndarray):
        return array.take(picks, axis)
    if picks == list(range(len(picks))):
        return array if len(picks) == array.shape[axis] else array.narrow(axis, 0, len(picks))
    return array.index_select(axis, torch.tensor(picks, device="cpu").to(array.device))
