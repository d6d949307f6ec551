"""The columns of a batch or a result: the parts with one entry for each sample."""

import numbers
from collections.abc import Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from torch_xla_ext.utils import trees

Array = torch.Tensor | np.ndarray


def name(root: str, path: trees.Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def describe(part: Any, axis: int | None) -> str:
    """Such as "float32[rows, 8]". NumPy's dtype is left out: that of strings holds their width."""
    kind = str(part.dtype).removeprefix("torch.") if torch.is_tensor(part) else type(part).__name__
    dims = ["rows" if dim == axis else str(size) for dim, size in enumerate(shape(part))]
    return f"{kind}[{', '.join(dims)}]"


def shape(node: Any) -> tuple[int, ...]:
    if isinstance(node, PackedSequence):
        return (int(node.batch_sizes[0]),)
    if isinstance(node, list | tuple):
        return (len(node),)
    return tuple(node.shape) if isinstance(node, Array) else ()


def unpack(packed: PackedSequence) -> list[torch.Tensor]:
    return [each.detach().clone() for each in unpack_sequence(packed.to("cpu"))]


def select(column: Any, axis: int, picks: list[int]) -> Any:
    if isinstance(column, PackedSequence):
        is_sorted = column.sorted_indices is None and picks == sorted(picks)
        return pack_sequence(select(unpack(column), 0, picks), is_sorted).to(column.data.device)
    if isinstance(column, list | tuple):
        return type(column)(column[i] for i in picks)
    if isinstance(column, np.ndarray):
        return column.take(picks, axis)
    if picks == list(range(len(picks))):
        return column if len(picks) == column.shape[axis] else column.narrow(axis, 0, len(picks))
    return column.index_select(axis, torch.tensor(picks, device="cpu").to(column.device))


def lengthen(column: Any, axis: int, rows: int) -> Any:
    """It repeats the last row, so that a sorted column stays sorted."""
    last = shape(column)[axis] - 1
    return select(column, axis, [min(row, last) for row in range(rows)])


class Layout(NamedTuple):
    """A column has one of `lengths` entries, along one of `dims` if it has several dimensions."""

    lengths: tuple[int, ...]
    dims: tuple[int, ...]
    lists_hold_samples: bool = False

    def axes(self, node: Any) -> list[int]:
        sizes = shape(node)
        dims = [dim % len(sizes) for dim in self.dims if -len(sizes) <= dim < len(sizes)]
        dims = [0] if len(sizes) == 1 else list(dict.fromkeys(dims))
        return [dim for dim in dims if sizes[dim] in self.lengths]

    def _fits(self, node: Any) -> bool:
        parts = (trees.children(node) or {}).values()
        return node is None or bool(self.axes(node) or (parts and all(map(self._fits, parts))))

    def may_list_columns(self, node: Any) -> bool:
        """Whether it is a list like the `[inputs, labels]` of default_collate."""
        is_open = isinstance(node, list) and len(node) > 1 and not self.lists_hold_samples
        fits = is_open and all(map(self._fits, node))
        return fits and any(isinstance(leaf, Array) for leaf in trees.leaves(node).values())

    def is_leaf(self, node: Any) -> bool:
        if type(node) is tuple and node:  # default_collate leaves strings in tuples.
            return all(isinstance(part, str | bytes | numbers.Number) for part in node)
        if self.may_list_columns(node):  # Samples would be as many as the rows, and of one kind.
            kinds = {(x.dtype, x.ndim) if isinstance(x, Array) else type(x) for x in node}
            return len(node) in self.lengths and len(kinds) == 1
        return isinstance(node, PackedSequence | list)

    def outline(self, batch: Any) -> dict[trees.Path, Any]:
        """Each part's shape. For a whole number its value, since it may count the samples."""
        parts = trees.leaves(batch, self.is_leaf, trees.contents)
        return {path: x if type(x) is int else shape(x) for path, x in parts.items()}


def pad(batch: Any, layout: Layout, rows: int, longest: dict[trees.Path, Any]) -> Any | None:
    """The batch with as many `rows` as the one that `longest` outlines, or None if in doubt.

    Each part must look as it does there, or differ by the missing rows in exactly one dimension.
    """
    mine, lengths, axes = layout.outline(batch), (layout.lengths[0], rows), {}
    for path in mine.keys() | longest.keys():
        if (here := mine.get(path)) != (there := longest.get(path)):
            has_shapes = isinstance(here, tuple) and isinstance(there, tuple)
            pairs = list(zip(here, there, strict=False)) if has_shapes else []  # type: ignore[arg-type]
            if pairs.count(lengths) != 1:
                return None
            axes[path] = pairs.index(lengths)

    def change(leaf: Any, path: trees.Path) -> Any:
        return lengthen(leaf, axes[path], rows) if path in axes else leaf

    return trees.rewrite(batch, change, layout.is_leaf, trees.contents) if axes else None


def count_rows(batch: Any, batchdim: int) -> int:
    """The size of a ready-made batch: an object's `len`, or that of its first array or list."""
    if trees.children(batch) is None and not isinstance(batch, Array | str | bytes):
        if isinstance(batch, Sized):
            return len(batch)
        batch = trees.attributes(batch)
    for leaf in trees.leaves(batch, lambda node: isinstance(node, PackedSequence)).values():
        if sizes := shape(leaf):
            return sizes[batchdim if batchdim < len(sizes) else 0]
    lists = trees.leaves(batch, Layout((), ()).is_leaf).values()
    return next((len(each) for each in lists if shape(each)), 1)
