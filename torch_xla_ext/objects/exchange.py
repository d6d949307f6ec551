"""The object collectives, on top of collectives of fixed-size uint8 arrays."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import numpy as np

from torch_xla_ext.objects import frames, plan
from torch_xla_ext.objects.payload import DamagedError, Payload, TooLargeError

_NOTHING = Payload([])


class FrameTransport(Protocol):
    """Collectives on uint8 arrays. Where `keep` is false, the result is not needed."""

    rank: int
    size: int

    def all_gather_or_sizes(self, row: np.ndarray, size: int) -> np.ndarray | tuple[int, int]:
        """If some rank's `size` exceeds the row's, it may give the least and the greatest size."""

    def all_gather(self, row: np.ndarray, keep: bool) -> np.ndarray: ...

    def all_gather_each(self, rows: Iterable[np.ndarray], keep: bool) -> Iterator[np.ndarray]:
        """It may start to gather a row before it yields the result of the last."""

    def broadcast(self, row: np.ndarray, root: int, keep: bool) -> np.ndarray: ...

    def scatter(self, rows: np.ndarray, root: int) -> np.ndarray: ...


class SendError(Exception):
    """Some ranks could not pickle their objects. All ranks raise this, and remain in step."""

    def __init__(self, reasons: dict[int, str]) -> None:
        super().__init__(reasons)
        self.reasons = reasons


class _Arrival:
    """A payload that is coming in."""

    def __init__(self, frame: frames.Frame) -> None:
        self.data = inline = np.frombuffer(frame.inline, np.uint8)
        if len(inline) < frame.size:
            self.data = np.empty(frame.size, np.uint8)
            self.put(0, inline)

    def put(self, start: int, piece: np.ndarray) -> None:
        room = self.data[start : start + len(piece)]
        room[:] = piece[: len(room)]


def _piece(payload: Payload, start: int, width: int) -> np.ndarray:
    row = np.empty(width, np.uint8)
    row[payload.read(start, row.data) :] = 0
    return row


def _view(payload: Payload, start: int, width: int) -> np.ndarray:
    """A piece that nothing will write to."""
    view = payload.view(start, width)
    return _piece(payload, start, width) if view is None else np.frombuffer(view, np.uint8)


class Exchange:
    """One object collective. It returns payloads, for `payload.load` once the transfer is over."""

    def __init__(self, transport: FrameTransport, limit: int) -> None:
        self._transport, self._limit = transport, limit
        self._error: Exception | None = None
        self.is_plain = False  # Whether all payloads are. It comes out the same on all ranks.

    def _pickle(self, items: Sequence[Any]) -> tuple[list[Payload], int]:
        """The payloads and their flags. A failure travels in the frames, so that all hear of it."""
        try:
            payloads = [Payload.of(item, self._limit) for item in items]
        except Exception as error:
            self._error = error
            reason = f"could not pickle an object: {type(error).__name__}: {error}"
            if isinstance(error, TooLargeError):
                reason = f"refused too large an object: {error}"
            text = reason.encode(errors="replace")[: frames.INLINE_BYTES]
            return [Payload([memoryview(text)])] * len(items), frames.FAILED
        return payloads, frames.PLAIN * all(payload.is_plain for payload in payloads)

    def _frame(self, payload: Payload, flags: int, width: int = frames.FRAME_BYTES) -> np.ndarray:
        row = np.empty(width, np.uint8)
        row[frames.pack(payload, flags, row.data) :] = 0
        return row

    def _open(self, rows: dict[int, np.ndarray]) -> list[frames.Frame]:
        """The frames, given by sender."""
        opened = {rank: frames.unpack(row.data, self._limit) for rank, row in rows.items()}
        reasons = {
            rank: str(frame.inline, "utf-8", "replace")
            for rank, frame in opened.items()
            if frame.flags & frames.FAILED
        }
        if reasons:
            raise SendError(reasons) from self._error
        self.is_plain = all(frame.flags & frames.PLAIN for frame in opened.values())
        return list(opened.values())

    def _relay(
        self, payload: Payload, start: int, end: int, root: int, arrival: _Arrival | None
    ) -> None:
        """Broadcast part of the root's payload. Only ranks with an arrival keep it."""
        for width in plan.pieces(max(end - start, 0)):
            row = self._transport.broadcast(
                _piece(payload, start, width), root, arrival is not None
            )
            if arrival:
                arrival.put(start, row)
            start += width

    def _shared(
        self, sizes: Sequence[int], start: int, buckets: Sequence[int]
    ) -> tuple[list[tuple[int, int]], int]:
        """The start and width of each piece that all ranks move together, and where they end."""
        spans = []
        if max(sizes) > start:
            shared = plan.shared_size([max(size - start, 0) for size in sizes])
            for width in plan.pieces(shared, self._transport.size, buckets):
                spans.append((start, width))
                start += width
        return spans, start

    def gather_object(self, item: Any, root: int | None) -> list[np.ndarray]:
        """All ranks' payloads on the root, or on every rank if there is none."""
        transport = self._transport
        [payload], flags = self._pickle([item])
        keep, first = root in (None, transport.rank), self._frame(payload, flags)
        # Every rank reads the first frame, so it stays small where only the root wants the objects.
        wanted = frames.HEADER_BYTES + payload.size if root is None else 0
        if isinstance(rows := transport.all_gather_or_sizes(first, wanted), tuple):
            first = self._frame(payload, flags, plan.first_frame(*rows, transport.size))
            rows = transport.all_gather(first, True)
        opened = self._open(dict(enumerate(rows)))
        arrivals = [_Arrival(frame) for frame in opened] if keep else []
        start = rows.shape[1] - frames.HEADER_BYTES
        if all(frame.size <= start for frame in opened):
            return [arrival.data for arrival in arrivals]

        spans, start = self._shared([frame.size for frame in opened], start, plan.GATHER_BUCKETS)
        gathered = transport.all_gather_each((_view(payload, *span) for span in spans), keep)
        for rows, (offset, _) in zip(gathered, spans, strict=True):
            for rank, arrival in enumerate(arrivals):
                arrival.put(offset, rows[rank])
        for rank, frame in enumerate(opened):
            if frame.size > start:
                mine = payload if rank == transport.rank else _NOTHING
                self._relay(mine, start, frame.size, rank, arrivals[rank] if keep else None)
        return [arrival.data for arrival in arrivals]

    def broadcast_object(self, item: Any, root: int) -> list[np.ndarray]:
        """The root's payload, on the other ranks."""
        is_root = self._transport.rank == root
        [payload], flags = self._pickle([item]) if is_root else ([_NOTHING], 0)
        [frame] = self._open(
            {root: self._transport.broadcast(self._frame(payload, flags), root, True)}
        )
        arrival = None if is_root else _Arrival(frame)
        self._relay(payload, frames.INLINE_BYTES, frame.size, root, arrival)
        return [arrival.data] if arrival else []

    def scatter_object(self, items: Sequence[Any], root: int) -> list[np.ndarray]:
        """This rank's payload, from the root's list."""
        transport = self._transport
        payloads, flags = (
            self._pickle(items) if transport.rank == root else ([_NOTHING] * transport.size, 0)
        )
        if any(payload.size > frames.INLINE_BYTES for payload in payloads):
            flags |= frames.MORE
        rows = np.stack([self._frame(payload, flags) for payload in payloads])
        [frame] = self._open({root: transport.scatter(rows, root)})
        arrival = _Arrival(frame)
        if not frame.flags & frames.MORE:
            return [arrival.data]

        sizes = self._sizes_from(root, payloads)
        if sizes[transport.rank] != frame.size or max(sizes) > self._limit:
            raise DamagedError("the sizes that the root sent do not match its frames")
        spans, start = self._shared(sizes, frames.INLINE_BYTES, plan.BUCKETS)
        for offset, width in spans:
            rows = np.stack([_piece(payload, offset, width) for payload in payloads])
            arrival.put(offset, transport.scatter(rows, root))
        for rank, size in enumerate(sizes):
            self._relay(
                payloads[rank], start, size, root, arrival if rank == transport.rank else None
            )
        return [arrival.data]

    def _sizes_from(self, root: int, payloads: Sequence[Payload]) -> list[int]:
        table = np.array([payload.size for payload in payloads], "<u8").view(np.uint8)
        arrival = _Arrival(frames.Frame(0, len(table), memoryview(b"")))
        self._relay(Payload([table.data]), 0, len(table), root, arrival)
        return list(arrival.data.view("<u8").tolist())
