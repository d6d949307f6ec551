"""Collects a step's results from all ranks, in order and without the padding."""

import itertools
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from torch_xla_ext.data import columns, plan
from torch_xla_ext.data.autodetect import Layout, ResultReader, Sighting
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.plan import Share
from torch_xla_ext.guard.calls import call_site
from torch_xla_ext.utils import trees


class Step:
    """What `gather` must know about the batch that the loader gave out last.

    Each rank's real rows come first. The steps of an epoch share `seen`.
    """

    def __init__(
        self, group: HostGroup, batch: Any, shares: list[Share], batchdim: int, seen: set[Sighting]
    ) -> None:
        self._group, self._batch, self._shares, self._batchdim = group, batch, shares, batchdim
        self._rows, self._longest = shares[group.rank].rows, max(share.rows for share in shares)
        self._seen, self._calls = seen, itertools.count()
        # Under SPMD a result may cover the global batch, or this process's part of it.
        self._lengths = (self._rows, self._rows * group.size) if xr.is_spmd() else (self._rows,)

    def _is_global(self, column: Any, layout: Layout) -> bool:
        if isinstance(column, PackedSequence):
            return False
        is_array = isinstance(column, columns.Array)
        length = column.shape[layout.axis(column)] if is_array else len(column)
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
        return f"{name}: {scope}{'PackedSequence' if isinstance(leaf, PackedSequence) else 'list'}"

    def _form(self, value: Any, layout: Layout) -> str:
        found = trees.leaves(value, layout.is_column)
        return ", ".join(sorted(self._describe(leaf, p, layout) for p, leaf in found.items()))

    def _agree(self, value: Any, dim: int | None) -> Layout:
        """How all ranks read the value."""
        group, dims = self._group, (self._batchdim, 0) if dim is None else (dim,)
        call = next(self._calls), call_site() if self._batchdim else ""
        reader = ResultReader(Layout(self._lengths, dims), call, self._seen, self._batch)

        def look(settle: bool) -> tuple[Layout, str | None]:
            if dim is not None and type(dim) is not int:
                raise TypeError(f"gather expected a whole number as dim, got {dim!r}.")
            layout = reader.read(value, settle=settle)
            return layout, None if reader.doubts and not settle else self._form(value, layout)

        layout, forms = group.report(lambda: look(False))
        if None in forms:
            self._seen.update(*group.exchange(self._seen))
            layout, forms = group.report(lambda: look(True))
        group.require_equal(
            forms,
            "what to gather",
            "Pad tensors to one shape, or pass rows of different lengths as a list: x.tolist().",
        )
        return layout

    def _to_send(self, column: Any, layout: Layout) -> Any:
        """With as many rows as the longest batch has, even if this rank's stayed short."""
        axis = layout.axis(column)
        column = columns.unpack(column) if isinstance(column, PackedSequence) else column
        if self._rows == self._longest:
            return column
        return columns.select(column, axis, plan.cycle(range(self._rows), self._longest))

    def _gather_tensor(self, tensor: torch.Tensor, axis: int) -> torch.Tensor:
        mine = tensor.detach().movedim(axis, 0).contiguous()
        rows = mine.new_empty((len(mine) * self._group.size, *mine.shape[1:]))
        dist.all_gather_into_tensor(rows, mine, self._group.process_group)
        return rows.movedim(0, axis)

    def collect(self, value: Any, dim: int | None) -> Any:
        layout, picks = self._agree(value, dim), plan.order(self._shares, self._longest)
        found = trees.leaves(value, layout.is_column)
        local = sorted(
            (p for p, c in found.items() if c is not None and not self._is_global(c, layout)),
            key=repr,
        )
        mine = {path: self._to_send(found[path], layout) for path in local}
        objects = {path: c for path, c in mine.items() if not isinstance(c, torch.Tensor)}
        everyones: list[Any] = [None] * self._group.size
        if objects:
            dist.all_gather_object(everyones, objects, self._group.process_group)
        joined: dict[trees.Path, Any] = {}
        for path in local:
            column, parts = found[path], (each[path] for each in everyones)
            if isinstance(column, torch.Tensor):
                joined[path] = self._gather_tensor(mine[path], layout.axis(column))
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
                return columns.select(whole, layout.axis(column), picks)
            if isinstance(column, PackedSequence):
                return pack_sequence([whole[i] for i in picks], False).to(column.data.device)
            return type(column)(whole[i] for i in picks)

        return trees.rewrite(value, finish, layout.is_column)
