"""An object as a run of bytes: a table of sizes, a pickle, and its out-of-band buffers.

The table is little-endian u64: the number of parts, then each part's size. Every part starts at a
multiple of 64, so that arrays come out aligned.
"""

import bisect
import itertools
import pickle
import struct
from typing import Any

import numpy as np

_ALIGNMENT = 64
# Smaller buffers are cheaper inside the pickle.
_OUT_OF_BAND_BYTES = 4096
# The ids of what an array's pickle names. Every rank has NumPy.
_ARRAY_NAMES = {
    id(np.ndarray),
    id(np.dtype),
    *(id(np.empty(0).__reduce_ex__(p)[0]) for p in (4, 5)),
}


class DamagedError(ValueError):
    """These bytes are not what `Payload` or `frames.pack` wrote."""


class TooLargeError(ValueError):
    def __init__(self, size: int, limit: int) -> None:
        super().__init__(
            f"its pickle takes at least {size} bytes, over the limit of {limit}; "
            "send less, or raise Options.max_object_bytes"
        )


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


class _Sink:
    """Keeps what the pickler writes without copying it, and stops the pickler at the limit."""

    def __init__(self, limit: int) -> None:
        self.stream: list[memoryview] = []
        self.buffers: list[memoryview] = []
        self._size, self._limit = 0, limit

    def _count(self, view: memoryview) -> memoryview:
        self._size += len(view)
        if self._size > self._limit:
            raise TooLargeError(self._size, self._limit)
        return view

    def write(self, data: Any) -> None:
        self.stream.append(self._count(pickle.PickleBuffer(data).raw()))

    def keeps_in_band(self, buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if len(view) < _OUT_OF_BAND_BYTES:
            return True
        self.buffers.append(self._count(view))
        return False


class _Pickler(pickle.Pickler):
    is_plain = True

    def reducer_override(self, item: Any) -> Any:
        """pickle asks about every object but strings, numbers and the built-in containers."""
        if not (type(item) is np.ndarray or isinstance(item, np.dtype) or id(item) in _ARRAY_NAMES):
            self.is_plain = False
        if type(item) is np.ndarray and not item.flags.writeable:
            return item.__reduce_ex__(4)  # 5 would keep it read-only, unlike on other backends.
        return NotImplemented


class Payload:
    """Bytes that lie in pieces, so that large arrays are never copied whole.

    If it `is_plain`, its pickle names no class or function but those of NumPy's arrays, so any
    rank can load it.
    """

    def __init__(self, pieces: list[memoryview], is_plain: bool = False) -> None:
        self._pieces, self.is_plain = pieces, is_plain
        self._starts = [0, *itertools.accumulate(map(len, pieces))]
        self.size = self._starts[-1]

    @classmethod
    def of(cls, item: Any, limit: int) -> "Payload":
        sink = _Sink(limit)
        pickler = _Pickler(sink, protocol=5, buffer_callback=sink.keeps_in_band)
        pickler.dump(item)
        parts = [sink.stream, *([buffer] for buffer in sink.buffers)]
        sizes = [sum(map(len, part)) for part in parts]
        pieces = [memoryview(struct.pack(f"<{len(sizes) + 1}Q", len(sizes), *sizes))]
        end = len(pieces[0])
        for part, size in zip(parts, sizes, strict=True):
            pieces += [memoryview(bytes(_aligned(end) - end)), *part]
            end = _aligned(end) + size
        if end > limit:
            raise TooLargeError(end, limit)
        return cls(pieces, pickler.is_plain)

    def view(self, start: int, size: int) -> memoryview | None:
        """These bytes without a copy, if they lie in one piece that torch can wrap."""
        if (i := bisect.bisect_right(self._starts, start) - 1) == len(self._pieces):
            return None
        view = self._pieces[i][start - self._starts[i] :][:size]
        return view if len(view) == size and not view.readonly else None

    def read(self, start: int, out: memoryview) -> int:
        """Copy the bytes from `start` on into `out`, as far as both go. Returns how many."""
        done = 0
        for i in range(bisect.bisect_right(self._starts, start) - 1, len(self._pieces)):
            piece = self._pieces[i][start + done - self._starts[i] :][: len(out) - done]
            out[done : done + len(piece)] = piece
            done += len(piece)
            if done == len(out):
                break
        return done


def load(data: memoryview) -> Any:
    """The object. Its arrays are views of `data`."""
    count = int.from_bytes(data[:8], "little")
    end = 8 * (count + 1)
    if count == 0 or end > len(data):
        raise DamagedError(f"a table of {count} parts does not fit in {len(data)} bytes")
    parts = []
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        parts.append(data[_aligned(end) : _aligned(end) + size])
        end = _aligned(end) + size
    if end != len(data):
        raise DamagedError(f"the table describes {end} bytes, but there are {len(data)}")
    return pickle.loads(parts[0], buffers=parts[1:])
