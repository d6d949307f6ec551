"""Collects a step's results from all ranks, in order and without the padding."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext.data import columns, plan
from torch_xla_ext.data.autodetect import Layout, ListReader, Sighting
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.plan import Share
from torch_xla_ext.utils import trees


class Step:
    """What `gather` must know about the batch that the loader gave out last.

    `real_rows` finds this rank's real rows, unless they are sure to come first. The steps of an
    epoch share `seen`.
    """

    def __init__(
        self,
        group: HostGroup,
        shares: list[Share],
        batchdim: int,
        real_rows: Callable[[], list[int]] | None,
        seen: set[Sighting],
    ) -> None:
        rows = max(share.rows for share in shares)
        self._group, self._shares, self._rows = group, shares, rows
        self._real_rows, self._seen, self._calls = real_rows, seen, itertools.count()
        # Under SPMD a result may cover the global batch, or this process's part of it.
        lengths = (rows, rows * group.size) if xr.is_spmd() else (rows,)
        self._layout = Layout(lengths, batchdim)

    def _is_global(self, column: Any, layout: Layout) -> bool:
        axis = layout.axis(column) if isinstance(column, columns.Array) else None
        length = len(column) if axis is None else column.shape[axis]
        return bool(length == self._rows * self._group.size)

    def _describe(self, leaf: Any, path: trees.Path, layout: Layout) -> str:
        name = columns.name("x", path)
        if leaf is None:
            return f"{name}: None"
        if not layout.is_column(leaf):
            is_array = isinstance(leaf, columns.Array)
            got = f"has the shape {list(leaf.shape)}" if is_array else f"is a {type(leaf).__name__}"
            raise ValueError(
                f"gather expected tensors or lists with one entry for each of the step's "
                f"{layout.lengths[-1]} samples, but {name} {got}. Pass a result for every sample, "
                "and reduce them after gather has dropped the padding."
            )
        scope = "global " if xr.is_spmd() and self._is_global(leaf, layout) else ""
        if isinstance(leaf, torch.Tensor):
            return (
                f"{name}: {scope}{columns.describe(leaf, layout.axis(leaf))} on {leaf.device.type}"
            )
        if isinstance(leaf, np.ndarray):  # Arrays of strings differ in their dtype's width.
            shape = columns.describe(leaf, layout.axis(leaf)).partition("[")[2]
            return f"{name}: {scope}ndarray[{shape}"
        return f"{name}: {scope}list"

    def _form(self, value: Any, layout: Layout) -> str:
        found = trees.leaves(value, layout.is_column)
        return ", ".join(sorted(self._describe(leaf, p, layout) for p, leaf in found.items()))

    def _agree(self, value: Any) -> tuple[Layout, list[int]]:
        """How all ranks read the value, and where the real rows are among all of theirs."""
        group, reader = self._group, ListReader(self._layout, next(self._calls), self._seen)

        def look(settle: bool) -> tuple[Layout, Any]:
            layout = reader.read(value, settle=settle)
            if reader.doubts and not settle:
                return layout, None
            return layout, (self._form(value, layout), self._real_rows and self._real_rows())

        layout, notes = group.report(lambda: look(False))
        if None in notes:
            self._seen.update(*group.exchange(self._seen))
            layout, notes = group.report(lambda: look(True))
        forms, moved = zip(*notes, strict=True)
        group.require_equal(
            forms,
            "what to gather",
            "Pad tensors to one shape, or pass rows of different lengths as a list: x.tolist().",
        )
        return layout, plan.order(self._shares, self._rows, moved)

    def _gather_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        mine = tensor.detach().movedim(axis, 0).contiguous()
        rows = mine.new_empty((len(mine) * self._group.size, *mine.shape[1:]))
        dist.all_gather_into_tensor(rows, mine, self._group.process_group)
        return rows.movedim(0, axis)

    def collect(self, value: Any) -> Any:
        layout, picks = self._agree(value)
        found = trees.leaves(value, layout.is_column)
        local = sorted(
            (p for p, c in found.items() if c is not None and not self._is_global(c, layout)),
            key=repr,
        )
        objects = {p: found[p] for p in local if not isinstance(found[p], torch.Tensor)}
        everyones: list[Any] = [None] * self._group.size
        if objects:
            dist.all_gather_object(everyones, objects, self._group.process_group)
        joined: dict[trees.Path, Any] = {}
        for path in local:
            column, parts = found[path], (each[path] for each in everyones)
            if isinstance(column, torch.Tensor):
                joined[path] = self._gather_tensor(column, layout.axis(column) or 0)
            elif isinstance(column, np.ndarray):
                joined[path] = np.concatenate(list(parts), layout.axis(column))
            else:
                joined[path] = [item for part in parts for item in part]

        def finish(column: Any, path: trees.Path) -> Any:
            if column is None:
                return None
            whole = joined.get(path, column)
            if isinstance(column, columns.Array):
                whole = whole.detach() if isinstance(whole, torch.Tensor) else whole
                return columns.select(whole, layout.axis(column) or 0, picks)
            return type(column)(whole[i] for i in picks)

        return trees.rewrite(value, finish, layout.is_column)
