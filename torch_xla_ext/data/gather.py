"""Collects a step's results from all ranks, in order and without the padding."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from torch_xla_ext.data import columns, plan
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.utils import trees


class Step:
    """The batch that the loader gave out last, and all ranks' shares in it."""

    def __init__(self, group: HostGroup, batch: Any, shares: list[plan.Share]) -> None:
        self._group, self.batch, self._shares = group, batch, shares
        self._rows, self._longest = shares[group.rank].rows, max(share.rows for share in shares)

    def _describe(self, leaf: Any, name: str, layout: columns.Layout) -> str:
        """What must be equal on all ranks. It raises unless the leaf is clearly a column."""
        axes, shape = layout.axes(leaf), list(columns.shape(leaf))
        if not axes:
            raise ValueError(
                f"gather expected one entry for each of the step's {layout.lengths[-1]} samples, "
                f"but {name} has the shape {shape}. Pass a result for every sample, several "
                "results in a tuple or a dict, and reduce them after gather."
            )
        if layout.may_list_columns(leaf):
            raise ValueError(
                f"gather cannot tell whether {name} holds {len(leaf)} samples or columns, since "
                "its tensors have that many rows too. Pass samples=True, or columns in a tuple."
            )
        if len(axes) > 1 and not any(leaf is x for x in trees.leaves(self.batch).values()):
            raise ValueError(
                f"gather cannot tell whether the samples of {name}, with the shape {shape}, run "
                f"along dimension {axes[0]} (batchdim) or 0. Pass dim={axes[0]} or dim=0."
            )
        scope = "" if shape[axes[0]] == self._rows else "global "
        place = f" on {leaf.device.type}" if isinstance(leaf, torch.Tensor) else ""
        return f"{name}: {scope}{columns.describe(leaf, axes[0])}{place}"

    def _join(self, column: Any, axis: int) -> Any:
        """All ranks' rows end to end, as many from each as the longest batch has."""
        if columns.shape(column)[axis] != self._rows:  # Under SPMD it covers the global batch.
            return column
        mine, group = columns.lengthen(column, axis, self._longest), self._group
        if isinstance(mine, torch.Tensor):
            mine = mine.movedim(axis, 0).contiguous()
            rows = mine.new_empty((len(mine) * group.size, *mine.shape[1:]))
            dist.all_gather_into_tensor(rows, mine, group.process_group)
            return rows.movedim(0, axis)
        parts: list[Any] = [None] * group.size
        dist.all_gather_object(parts, mine, group.process_group)
        if isinstance(mine, np.ndarray):
            return np.concatenate(parts, axis)
        return type(mine)(item for part in parts for item in part)

    def _collect(self, column: Any, axis: int) -> Any:
        if isinstance(column, PackedSequence):
            sequences = self._collect(columns.unpack(column), 0)
            return pack_sequence(sequences, enforce_sorted=False).to(column.data.device)
        whole = self._join(column.detach() if isinstance(column, torch.Tensor) else column, axis)
        return columns.select(whole, axis, plan.order(self._shares, self._longest))

    def gather(self, value: Any, dims: tuple[int, ...], samples: bool) -> Any:
        lengths = (self._rows, self._rows * self._group.size) if xr.is_spmd() else (self._rows,)
        layout = columns.Layout(lengths, dims, samples)
        leaves = trees.leaves(value, layout.is_leaf)
        # The ranks may have built a dict in different orders.
        found = {p: leaves[p] for p in sorted(leaves, key=repr) if leaves[p] is not None}
        parts = (self._describe(leaf, columns.name("x", p), layout) for p, leaf in found.items())
        advice = "Pad tensors to one shape, or pass rows of different lengths as a list."
        self._group.require_equal(
            self._group.ask(lambda: ", ".join(parts)), "what to gather", advice
        )
        joined = {path: self._collect(leaf, layout.axes(leaf)[0]) for path, leaf in found.items()}
        return trees.rewrite(value, lambda _, path: joined.get(path), layout.is_leaf)
