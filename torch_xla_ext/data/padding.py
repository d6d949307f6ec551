"""Lengthens a collated batch by repeating its rows, so that the real ones are always the first.

One batch does not show which of its parts run over the samples: a 3 in a shape can count samples or
channels. So it is compared with a batch of the wanted length, in which just those parts are longer.
A batch that differs from that one in any other way stays short.
"""

import numbers
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from torch_xla_ext.data import columns, digests, plan, torch_loader
from torch_xla_ext.data.plan import Share
from torch_xla_ext.utils import trees

_SCALAR, _ARRAY, _LIST, _RECORD, _OPAQUE = "scalar", "array", "list", "record", "opaque"


class Part(NamedTuple):
    kind: str
    shape: tuple[int | None, ...] = ()
    # A whole number's value, or the digest of anything larger whose parts are not listed.
    content: int | bytes | None = None


Outline = dict[trees.Path, Part]


def _is_scalar(node: Any) -> bool:
    if isinstance(node, columns.Array):
        return node.ndim == 0
    return isinstance(node, str | bytes | numbers.Number | np.generic | None)


def _is_dense(node: Any) -> bool:
    if isinstance(node, torch.Tensor):
        return node.layout == torch.strided and node.is_cpu and not node.is_nested
    return isinstance(node, np.ndarray)


def _is_list(node: Any) -> bool:
    return isinstance(node, list | tuple) and not hasattr(node, "_make")


def _parts(node: Any) -> dict[Any, Any] | None:
    if _is_scalar(node) or (_is_list(node) and all(map(_is_scalar, node))):
        return None
    return trees.contents(node)


def _describe(node: Any) -> Part:
    if _is_scalar(node):
        value = node.item() if _is_dense(node) else node
        return Part(_SCALAR, (), int(value) if isinstance(value, numbers.Integral) else None)
    content = None if _parts(node) else digests.glimpse(node)
    if isinstance(node, PackedSequence):
        return Part(_ARRAY, (columns.count_sequences(node),), content)
    if _is_dense(node):
        return Part(_ARRAY, tuple(node.shape), content)
    if _is_list(node):
        return Part(_LIST, (len(node),), content)
    return Part(_OPAQUE if content else _RECORD, (torch_loader.length(node),), content)


def outline(batch: Any) -> Outline:
    """What `pad` must know of the longer batch."""
    return {path: _describe(node) for path, node in trees.walk(batch, _parts)}


def _begins_with(long: Any, short: Any, within: tuple[int, ...] = ()) -> bool:
    """Whether all of `short` is at the start of `long`, but for numbers about the whole batch."""
    if long is short or id(short) in within or (_is_scalar(long) and _is_scalar(short)):
        return True
    if type(long) is not type(short):
        return False
    if _is_dense(short) and long.ndim == short.ndim:
        start = long[tuple(map(slice, short.shape))]
        return start.shape == short.shape and digests.digest(start) == digests.digest(short)
    if _is_list(short) and len(long) != len(short):
        return digests.digest(long[: len(short)]) == digests.digest(short)
    mine, theirs = _parts(short), _parts(long)
    if not mine or not theirs:
        return _describe(long) == _describe(short)
    return mine.keys() == theirs.keys() and all(
        _begins_with(theirs[key], part, (*within, id(short))) for key, part in mine.items()
    )


def _find_axes(
    mine: Outline, theirs: Outline, rows: tuple[int, int], batchdim: int | None
) -> dict[trees.Path, int | None] | None:
    """The axis of each column, and None for each number that is the batch's size.

    None if the batches differ in another way. A `batchdim` says that they hold different samples.
    """
    found: dict[trees.Path, int | None] = {}
    for path, part in mine.items():
        if any(path[:end] in found for end in range(len(path))):
            continue
        other = theirs.get(path)
        if other is None or (other.kind, len(other.shape)) != (part.kind, len(part.shape)):
            return None
        sizes = zip(part.shape, other.shape, strict=True)
        axes = [dim for dim, pair in enumerate(sizes) if pair == rows]
        if part.kind == _SCALAR:
            if (part.content, other.content) == rows:
                if batchdim is not None:  # It could as well be the longest sample's length.
                    return None
                found[path] = None
        elif part.kind in (_ARRAY, _LIST) and (len(axes) == 1 or batchdim in axes):
            found[path] = axes[0] if len(axes) == 1 else batchdim
        elif part != other:
            return None
    return found if any(axis is not None for axis in found.values()) else None


def _descends(column: Any) -> bool:
    """Whether it could be the lengths that `pack_padded_sequence` needs in descending order."""
    if isinstance(column, PackedSequence):
        return True
    if isinstance(column, columns.Array):
        column = column.tolist() if column.ndim == 1 else [None]
    return all(type(n) is int for n in column) and list(column) == sorted(column, reverse=True)


def pad(batch: Any, have: int, rows: int, theirs: Outline, batchdim: int | None) -> Any | None:
    """The batch of `have` rows with `rows` rows, or None if its form does not show how.

    `theirs` outlines a batch of `rows` rows: of other samples, or with `batchdim=None` of the same.
    """
    axes = _find_axes(outline(batch), theirs, (have, rows), batchdim)
    if axes is None:
        return None
    nodes = {path: node for path, node in trees.walk(batch, _parts) if path in axes}
    picks = plan.cycle(range(have), rows)
    if any(_descends(nodes[path]) for path, axis in axes.items() if axis is not None):
        picks = [min(row, have - 1) for row in range(rows)]

    def lengthen(node: Any, path: trees.Path) -> Any:
        if path not in axes:
            return node
        axis = axes[path]
        return node + (rows - have) if axis is None else columns.select(node, axis, picks)

    ids = set(map(id, nodes.values()))
    return trees.rewrite(batch, lengthen, lambda node: id(node) in ids, _parts)


def from_both(real: Any, padded: Any, share: Share) -> tuple[Any, Share]:
    """A batch whose real rows come first, from those collated alone and along with their copies."""
    theirs = outline(padded)
    grew = any(theirs.get(path, part).shape != part.shape for path, part in outline(real).items())
    if grew and _begins_with(padded, real):
        return padded, share
    if (batch := pad(real, share.real, share.rows, theirs, None)) is not None:
        return batch, share
    return real, share._replace(rows=share.real)
