"""Seeded property tests of how objects are framed, planned and exchanged."""

import struct
import tracemalloc
import zlib
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_xla_ext.objects import frames, payload, plan
from torch_xla_ext.objects.exchange import Exchange
from torch_xla_ext.objects.payload import DamagedError, Payload

pytestmark = pytest.mark.quick

LIMIT = 1 << 24
sizes = st.one_of(st.integers(0, 5000), st.integers(0, 3 << 20))
objects = st.recursive(
    st.none() | st.integers() | st.text() | st.binary() | st.integers(0, 9000).map(bytearray),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


def whole(item):
    made = Payload.of(item, LIMIT)
    data = bytearray(made.size)
    for start in range(0, made.size, 1000):
        made.read(start, memoryview(data)[start : start + 1000])
    return data


def frame_of(item):
    data = bytearray(frames.FRAME_BYTES)
    frames.pack(Payload.of(item, LIMIT), 0, memoryview(data))
    return data


@given(objects, st.lists(st.integers(0, 3000), max_size=3))
def test_payloads_round_trip(item, lengths):
    got, arrays = payload.load(memoryview(whole((item, [np.arange(n) for n in lengths]))))
    assert got == item
    assert [a.tolist() for a in arrays] == [list(range(n)) for n in lengths]
    assert all(a.flags.aligned and a.flags.writeable for a in arrays)


@pytest.mark.parametrize(
    ("item", "is_plain"),
    [
        ({"a": [1, "b"]}, True),
        ({"logits": np.ones((3, 5000), np.float32), "ids": np.arange(9)[::2]}, True),
        (np.frombuffer(b"read-only", np.uint8), True),
        (np.array(["text", None], object), True),
        (np.array([Barrier], object), False),
        (np.ones(2, ml_dtypes.bfloat16), False),
        (np.ma.array([1]), False),
        ([np.ones(2), ThreadPoolExecutor, np.ones(2)], False),
    ],
)
def test_a_payload_is_plain_only_if_python_and_numpy_can_load_it(item, is_plain):
    assert Payload.of(item, LIMIT).is_plain == is_plain


@given(objects, st.data())
def test_a_truncated_frame_or_payload_raises(item, data):
    for parse, intact in [
        (lambda x: frames.unpack(x, LIMIT), frame_of(item)),
        (payload.load, whole(item)),
    ]:
        with pytest.raises(DamagedError):
            parse(memoryview(intact)[: data.draw(st.integers(0, len(intact) - 1))])


@given(objects, st.data())
def test_a_damaged_frame_raises(item, data):
    frame = frame_of(item)
    used = 16 + len(frames.unpack(memoryview(frame), LIMIT).inline)
    frame[data.draw(st.integers(0, used - 1))] ^= data.draw(st.integers(1, 255))
    with pytest.raises(DamagedError):
        frames.unpack(memoryview(frame), LIMIT)


@given(st.integers(LIMIT + 1, 2**64 - 1), st.integers(0, 3))
def test_a_bad_header_allocates_nothing(claim, flags):
    frame = frame_of(None)
    struct.pack_into("<HQ", frame, 6, flags, claim)
    struct.pack_into("<I", frame, 0, zlib.crc32(frame[4:]))
    table = whole(None)
    struct.pack_into("<Q", table, 8 * (flags % 2), claim)

    class Wire:
        rank, size = 0, 2

        def broadcast(self, row, root, keep):
            return np.frombuffer(frame, np.uint8)

    tracemalloc.start()
    try:
        with pytest.raises(DamagedError, match="claims"):
            Exchange(Wire(), LIMIT).broadcast_object(None, 1)
        with pytest.raises(DamagedError):
            payload.load(memoryview(table))
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@given(st.integers(0, 1 << 33), st.integers(1, 8192))
def test_pieces_cover_a_size_within_the_device_budget(size, ranks):
    size = size // ranks
    pieces = plan.pieces(size, ranks)
    assert size <= sum(pieces) < size + plan.BUCKETS[-1]
    assert all(
        piece in plan.BUCKETS and piece * ranks <= plan.DEVICE_BYTES for piece in set(pieces)
    )


@given(sizes, sizes, st.integers(1, 8192))
def test_a_first_frame_is_a_bucket_that_pads_little(a, b, ranks):
    width = plan.first_frame(min(a, b), max(a, b), ranks)
    assert width in plan.FRAME_BUCKETS and width * ranks <= plan.DEVICE_BYTES
    assert width <= 4 * min(a, b) + (512 << 10)


@given(st.lists(st.integers(0, 1 << 30), min_size=1, max_size=64))
def test_a_plan_moves_about_twice_the_payloads_at_most(lengths):
    shared = plan.shared_size(lengths)
    moved = len(lengths) * shared + 2 * sum(max(length - shared, 0) for length in lengths)
    assert moved <= 2 * sum(lengths) + len(lengths) * (256 << 10)


class ThreadWire:
    """Ranks as threads of one process, which `objects/` must allow."""

    def __init__(self, rank, slots, barrier):
        self.rank, self.size, self._slots, self._barrier = rank, len(slots), slots, barrier

    def all_gather_or_sizes(self, row, size):
        sizes = self.all_gather(np.array(size), True).tolist()
        return (min(sizes), max(sizes)) if max(sizes) > len(row) else self.all_gather(row, True)

    def all_gather(self, row, keep):
        self._slots[self.rank] = row
        self._barrier.wait()
        rows = np.stack(self._slots)
        self._barrier.wait()
        return rows if keep else None

    def all_gather_each(self, rows, keep):
        return (self.all_gather(row, keep) for row in rows)

    def broadcast(self, row, root, keep):
        rows = self.all_gather(row, keep)
        return rows[root] if keep else None

    def scatter(self, rows, root):
        return self.all_gather(rows, True)[root, self.rank]


@settings(max_examples=30)
@given(st.lists(sizes, min_size=1, max_size=4), st.data())
def test_exchanges_deliver_any_mix_of_sizes(lengths, data):
    root = data.draw(st.integers(0, len(lengths) - 1))
    items = [np.random.default_rng(n).bytes(n) for n in lengths]
    slots, barrier = [None] * len(items), Barrier(len(items), timeout=30)

    def rank_main(rank):
        def loaded(call, *arguments):
            exchange = Exchange(ThreadWire(rank, slots, barrier), LIMIT)
            return [payload.load(got.data) for got in call(exchange, *arguments)]

        assert loaded(Exchange.gather_object, items[rank], None) == items
        assert loaded(Exchange.gather_object, items[rank], root) == (items if rank == root else [])
        assert loaded(Exchange.scatter_object, items, root) == [items[rank]]
        assert loaded(Exchange.broadcast_object, items[rank], root) == (
            [] if rank == root else [items[root]]
        )

    with ThreadPoolExecutor(len(items)) as pool:
        list(pool.map(rank_main, range(len(items))))
