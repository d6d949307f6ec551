"""Settles each step with the other ranks: whether there is one, and who needs padding."""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from torch_xla_ext.data import padding, plan, position
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.placement import Axes, Placement
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.prefetch import Pipeline
from torch_xla_ext.data.sources import Epoch, LocalBatch
from torch_xla_ext.errors import name_ranks


class _Ready(NamedTuple):
    local: LocalBatch
    on_device: Any
    form: str


class _Note(NamedTuple):
    """What a rank tells the others in each step. It has no share if it has run out."""

    trail: bytes
    share: Share | None = None
    form: str = ""
    checksum: str | None = None
    stopped: bool = False


def _prepare(placement: Placement, local: LocalBatch, axes: Axes) -> _Ready:
    if local.stopped:
        return _Ready(local, None, "")
    with torch.no_grad():
        on_device = placement.upload(local.batch, axes)
    return _Ready(local, on_device, placement.form(local.batch, axes))


def _with_axes(placement: Placement, batches: Iterator[LocalBatch]) -> Iterator[Any]:
    return ((local, placement.find_axes(local.batch, local.share.rows)) for local in batches)


class Steps:
    """One pass over the loader. Only the training loop's thread may use it.

    `trails` has each rank's trail after the steps `taken` so far. `stopped` says that StopIteration
    from the data set has ended the epoch.
    """

    def __init__(
        self,
        epoch: Epoch,
        trails: list[bytes],
        group: HostGroup,
        placement: Placement,
        *,
        batchdim: int,
        drop_last: bool,
        depths: tuple[int, int],
        threads: int,
    ) -> None:
        self._group, self._placement, self._batchdim = group, placement, batchdim
        self._drop_last, self._sharded = drop_last, epoch.sharded
        self._previous: LocalBatch | None = None
        self.taken, self.trails, self.stopped = 0, trails, False
        self.pipeline: Pipeline[_Ready] = Pipeline(
            _with_axes(placement, epoch.batches),
            epoch.feeds,
            lambda item: _prepare(placement, *item),
            depths,
            threads,
        )

    def _fetch(self) -> tuple[_Ready | None, _Note]:
        trail = self.trails[self._group.rank]
        if (ready := self.pipeline.next()) is None:
            return None, _Note(trail)
        local = ready.local
        trail = position.follow(trail, [local.mark])
        if local.stopped:
            return None, _Note(trail, stopped=True)
        return ready, _Note(trail, local.share, ready.form, local.checksum)

    def _after_stop(self, notes: list[_Note]) -> list[Share | None]:
        """A DataLoader ends at the batch that raises StopIteration, so later ones do not count."""
        shares = [note.share for note in notes]
        if not (stops := [rank for rank, note in enumerate(notes) if note.stopped]):
            return shares
        warnings.warn(
            "The data set or collate_fn raised StopIteration on "
            f"{name_ranks(self._group.ranks[rank] for rank in stops)}. As in a DataLoader, that "
            f"ends {'that shard' if self._sharded else 'the epoch'} before its sampler has ended. "
            "If it was an accident, such as next() on an empty iterator, samples are lost.",
            stacklevel=2,
        )
        if self._sharded:
            return shares
        self.stopped = True
        return [share if rank < stops[0] else None for rank, share in enumerate(shares)]

    def _borrow(self, local: LocalBatch | None, root: int) -> LocalBatch | None:
        """The root's batch, for a rank that has none. If it does not pickle, the last one again."""
        lent = None
        if self._group.rank == root:
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                lent = pickle.dumps(local)
        lent = self._group.broadcast(lent, root)
        if local is not None:
            return local
        other = self._previous if lent is None else pickle.loads(lent)
        return other and other._replace(share=Share(other.share.rows, 0))

    def _level(self, ready: _Ready | None, shares: list[Share]) -> tuple[_Ready, list[_Note]]:
        """Make this rank's batch as long as the longest, if its form allows that."""
        group, lengths = self._group, [share.rows for share in shares]
        rows = max(lengths)
        root, local = lengths.index(rows), ready.local if ready and lengths[group.rank] else None
        if 0 in lengths:
            local = self._borrow(local, root)
        theirs: padding.Outline = {}
        if set(lengths) - {0, rows}:
            is_root = group.rank == root
            theirs = group.report(
                lambda: (None, padding.outline(local.batch) if is_root and local else None)
            )[1][root]

        def pad() -> tuple[_Ready, _Note]:
            if (mine := local) is None:
                raise ValueError(
                    "This rank has no data, and cannot borrow another rank's batch as padding, "
                    "since that does not pickle. Define the batch's class at the top of a module."
                )
            if theirs and mine.share.rows < rows and not mine.stays_short:
                batch = padding.pad(mine.batch, mine.share.rows, rows, theirs, self._batchdim)
                if batch is not None:
                    mine = mine._replace(batch=batch, share=mine.share._replace(rows=rows))
            self._placement.require_rows(mine.share.rows, rows)
            if ready and mine is ready.local:
                return ready, _Note(b"", mine.share, ready.form)
            axes = self._placement.find_axes(mine.batch, mine.share.rows)
            level = _prepare(self._placement, mine, axes)
            return level, _Note(b"", mine.share, level.form)

        return group.report(pad)

    def next(self) -> tuple[Any, list[Share]] | None:
        """This rank's batch on the device, and all ranks' shares. None at the end of the epoch."""
        if self.stopped:
            return None
        self.pipeline.step()
        ready, notes = self._group.report(self._fetch)
        if any(note.checksum for note in notes):
            self._group.require_equal(
                [note.checksum or "the end of the stream" for note in notes],
                "the items of the stream, which began alike",
                "Splitting it would lose samples. Seed its private generators alike on all ranks. "
                "If it shuffles with the global ones, set num_workers to 1 or more.",
            )
        shares = self._after_stop(notes)
        if not any(shares) or (self._drop_last and not all(shares)):
            return None
        self.taken, self.trails = self.taken + 1, [note.trail for note in notes]
        lengths = {share and share.rows for share in shares}
        if lengths == {None, 0}:  # Only empty batches are left, which nobody can borrow.
            return self.next()
        if len(lengths) > 1:
            ready, notes = self._level(ready, [share or plan.NOTHING for share in shares])
        self._group.require_equal(
            [note.form for note in notes],
            "the form of the batch",
            "Under SPMD they are parts of one batch; make collate_fn pad to a fixed length.",
        )
        assert ready is not None
        self._previous = ready.local
        batch = self._placement.finish(ready.on_device)
        return batch, [note.share or plan.NOTHING for note in notes]
