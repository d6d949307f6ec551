"""Prefetches an epoch's batches, and settles each step with the other ranks."""

import contextlib
import pickle
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from torch_xla_ext.data import columns, position, sharding
from torch_xla_ext.data.gather import Step
from torch_xla_ext.data.placement import Placement
from torch_xla_ext.data.plan import Share
from torch_xla_ext.data.sources import LocalBatch, Source
from torch_xla_ext.errors import name_ranks
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.utils.prefetch import Prefetcher

_ONE_FORM = (
    "Under SPMD they are parts of one batch. Make collate_fn pad to a fixed length, and give each "
    "part one row for each sample or pass drop_last=True to the DataLoader."
)


class Steps:
    """One pass over the loader. Only the training loop's thread may use it."""

    def __init__(self, source: Source, placement: Placement, threads: int) -> None:
        self._source, self._group, self._placement = source, source.group, placement
        self._pool = ThreadPoolExecutor(threads, "xlax-upload")
        self._prefetchers: list[Prefetcher[LocalBatch]] = []
        self._previous: Any = None

    def _upload(self, local: LocalBatch) -> LocalBatch:
        if local.share is None:
            return local
        send, form = self._placement.prepare(local.batch, local.share.rows)
        return local._replace(form=form, upload=self._pool.submit(send))

    def prefetch(self, batches: Iterator[LocalBatch], depths: tuple[int, int]) -> Iterator[Any]:
        if not self._source.reads_ahead:
            return map(self._upload, batches)
        on_host = Prefetcher(batches, depths[0])
        self._prefetchers = [Prefetcher(map(self._upload, on_host), depths[1]), on_host]
        return self._prefetchers[0]

    def stop(self, wait: bool = False) -> None:
        """By default this does not wait, as a data set may be stuck in a read."""
        for prefetcher in self._prefetchers:
            prefetcher.stop()
        for prefetcher in self._prefetchers if wait else ():
            prefetcher.join()
        self._pool.shutdown(wait, cancel_futures=True)

    def _settle(self, fetch: Callable[[], Any]) -> tuple[Any, list[Any]]:
        """This rank's batch, once it is uploaded, and all ranks' without their data."""

        def wait() -> Any:
            with current_rank().steps.held():  # A DataLoader in this thread would end the step.
                local = fetch()
            if local and local.upload:
                local.upload.result()  # So that the other ranks hear of an error.
            return local

        return self._group.report(wait, lambda x: x and x._replace(batch=None, upload=None))

    def _level(self, local: Any, lengths: list[int]) -> tuple[Any, list[Any]]:
        """Pad this rank's batch to the longest if its form allows that. Without one, borrow it."""
        group, rows, have = self._group, max(lengths), lengths[self._group.rank]
        layout, root = columns.Layout((have,), (self._source.batchdim, 0)), lengths.index(rows)
        outline, lent = {}, b""
        if group.rank == root:
            outline = layout.outline(local.batch)
            with contextlib.suppress(pickle.PicklingError, AttributeError, TypeError):
                lent = pickle.dumps(local.batch) if 0 in lengths else b""
        outline, lent = group.broadcast((outline, lent), root)

        def pad() -> Any:
            if not have and lent:
                return self._upload(LocalBatch(pickle.loads(lent), Share(rows, 0), b""))
            if not have and (last := self._previous):
                return self._upload(LocalBatch(last.batch, Share(last.share.rows, 0), b""))
            if not have:
                raise ValueError(
                    "This rank has no data, and the batch that it would borrow as padding does not "
                    "pickle. Define the batch's class at the top of a module."
                )
            if have == rows or (batch := columns.pad(local.batch, layout, rows, outline)) is None:
                return local
            return self._upload(LocalBatch(batch, local.share._replace(rows=rows), b""))

        return self._settle(pad)

    def run(
        self, batches: Iterator[LocalBatch], at: position.Position, trails: list[bytes]
    ) -> Iterator[tuple[Step, position.Position]]:
        """Each step, and the position after it. `trails` are all ranks' at the start."""
        group, source = self._group, self._source
        while not at.stopped:
            source.step()
            local, notes = self._settle(lambda: next(batches, None))
            if any(note and note.checksum for note in notes):
                checksums = [note.checksum if note else "the end of the stream" for note in notes]
                group.require_equal(checksums, "the items of the stream", sharding.ADVICE)
            for rank, note in enumerate(notes):
                trails[rank] = position.follow(trails[rank], [note.mark] if note else [])
            shares = [note and note.share for note in notes]
            if stops := [rank for rank, note in enumerate(notes) if note and not note.share]:
                warnings.warn(
                    "The data set or collate_fn raised StopIteration on "
                    f"{name_ranks(group.ranks[rank] for rank in stops)}. As in a DataLoader, that "
                    f"ends {'that shard' if source.sharded else 'the epoch'}, and the remaining "
                    "samples are not read.",
                    stacklevel=3,
                )
                if not source.sharded:  # The batches after the one that raised do not count.
                    shares[stops[0] :] = [None] * (group.size - stops[0])
            if not any(shares) or (source.drop_last and not all(shares)):
                return
            stopped = bool(stops) and not source.sharded
            at = at._replace(step=at.step + 1, checksum=position.checksum(trails), stopped=stopped)
            lengths = [share.rows if share else 0 for share in shares]
            if len(set(lengths)) > 1:
                local, notes = self._level(local, lengths)
            elif not all(shares):  # Only empty batches are left, which nobody can borrow.
                continue
            group.require_equal([note.form for note in notes], "the form of the batch", _ONE_FORM)
            batch, self._previous = self._placement.finish(local.upload.result()), local
            yield Step(group, batch, [note.share for note in notes]), at
