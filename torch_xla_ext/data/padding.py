"""Finds the real rows of a padded batch whose collate_fn may have sorted the samples."""

from collections.abc import Iterator
from typing import Any

from torch.nn.utils.rnn import PackedSequence, unpack_sequence

from torch_xla_ext.data import columns, digests
from torch_xla_ext.data.plan import Share


def _columns(node: Any, rows: int, batchdim: int, in_object: bool = False) -> Iterator[list[Any]]:
    """All that could have one entry for each sample, as lists."""
    if isinstance(node, PackedSequence):
        node = unpack_sequence(node)
    if isinstance(node, columns.Array):
        for axis in (batchdim, *range(node.ndim)):
            if axis < node.ndim and node.shape[axis] == rows:
                yield [columns.select(node, axis, [row]) for row in range(rows)]
                break
        return
    if isinstance(node, list | tuple) and len(node) == rows:
        yield list(node)
    parts = columns.children(node)
    if parts is None and not in_object:
        parts, in_object = digests.attributes(node), True
    for part in (parts or {}).values():
        yield from _columns(part, rows, batchdim, in_object)


def real_rows(batch: Any, share: Share, batchdim: int) -> list[int]:
    """The padding went into collate_fn last, as copies of the real samples, so look for copies."""
    rows, real = share.rows, share.real
    found = [[*map(digests.digest, column)] for column in _columns(batch, rows, batchdim)]
    # A column with more values than there are samples was randomized, and shows nothing.
    found = [column for column in found if len(set(column)) <= real]
    most = max((len(set(column)) for column in found), default=0)
    telling = [column for column in found if len(set(column)) == most]
    if not telling or any(column[real:] == column[: rows - real] for column in telling):
        return list(range(real))
    keys = list(zip(*found, strict=True))
    if len(set(keys)) != real:
        raise ValueError(
            f"gather expected the batch's {rows - real} padding rows at its end, but collate_fn "
            f"has moved them, and the rows show {len(set(keys))} different samples, not {real}. "
            "Make collate_fn keep the order (pack_padded_sequence takes enforce_sorted=False), "
            "or return each sample's index in the batch too."
        )
    return sorted(map(keys.index, set(keys)))
