"""Object collectives on real ranks."""

import dataclasses
import random
import sys
import threading
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
from torch.distributed import all_gather_object as imported_early

from torch_xla_ext import CollectiveError, Options

from harness import compiles, executions, on_ranks, same, shared_dir


@dataclasses.dataclass
class Sample:
    text: str
    data: bytes


def gathered(item, group=None):
    out = [None] * dist.get_world_size(group)
    dist.all_gather_object(out, item, group)
    return out


def all_four(make, root, group=None):
    """Send `make(rank)` through each object collective."""
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    rank, items = dist.get_rank(), [make(r) for r in ranks]
    assert gathered(make(rank), group) == items
    out = [None] * len(ranks) if rank == root else None
    dist.gather_object(make(rank), out, root, group)
    assert out == (items if rank == root else None)
    out = [None]
    dist.scatter_object_list(out, items if rank == root else None, root, group)
    assert out == [make(rank)]
    out = list(items) if rank == root else [None] * len(ranks)
    dist.broadcast_object_list(out, root, group)
    assert out == items


@on_ranks(4)
def test_sizes_roots_and_routes(rank, world):
    three = dist.new_group([0, 1, 3])
    for root, sizes in enumerate(
        [(0, 1, 2, 3), (3900, 4000, 4100, 4200), (5, 5 << 20, 5, 40_000), (3 << 20,) * 4]
    ):

        def make(r, sizes=sizes):
            return Sample("é日本" * r, random.Random(r).randbytes(sizes[r]))

        all_four(make, root)
        if rank != 2:
            all_four(make, 3, three)


@pytest.mark.quick
@on_ranks(2)
def test_arrays_and_tensors_arrive_as_writable_copies(rank, world):
    frozen = np.arange(5000.0)
    frozen.flags.writeable = False
    item = {
        "array": np.full((100, 70), rank, order="F"),
        "frozen": frozen,
        "cpu": torch.eye(2) * rank,
        "xla": torch.ones(2).to("xla") + rank,
    }
    for r, got in enumerate(gathered(item)):
        np.testing.assert_array_equal(got["array"], np.full((100, 70), r))
        same(got["cpu"], torch.eye(2) * r)
        same(got["xla"], [r + 1] * 2)
        assert got["xla"].is_xla
        got["array"] += 1
        got["frozen"] += 1
    assert item["array"].max() == rank


@pytest.mark.quick
@on_ranks(2, env={"XLA_FLAGS": "--xla_dump_to={dir}/hlo{rank} --xla_dump_hlo_as_text"})
def test_a_small_object_takes_one_uint8_all_gather(rank, world):
    for calls in (1, 2, 3):
        out = [None] * world
        imported_early(out, "x" * 500 * calls)
        assert out == ["x" * 500 * calls] * 2
        assert executions() == calls
    text = max((shared_dir() / f"hlo{rank}").glob("*before_optimizations.txt")).read_text()
    assert any(" all-gather(" in line and "u8[" in line for line in text.splitlines())


@on_ranks(2)
def test_arrays_of_like_size_take_one_execution(rank, world):
    for calls, size in enumerate([5000, 256 << 10, 1 << 20, 4 << 20], 1):
        for r, got in enumerate(gathered(np.full(size - rank, rank, np.uint8))):
            assert np.array_equal(got, np.full(size - r, r)) and got.flags.writeable
        assert executions() == calls


@on_ranks(2)
def test_sizes_up_to_a_mebibyte_compile_few_programs(rank, world):
    sizes = random.Random(0)
    for call in range(50):  # Four calls each.
        lengths = [int(2 ** sizes.uniform(0, 20)) if call else 1 << 20 for _ in range(world)]
        all_four(lambda r, lengths=lengths: bytes([r]) * lengths[r], call % 2)
    assert 0 < compiles() <= 14


@on_ranks(4)
def test_one_large_object_is_not_padded_for_all_and_device_memory_is_bounded(rank, world):
    size = 64 << 20
    out = gathered(np.ones(size if rank == 1 else 5, np.uint8))
    assert [int(x.sum()) for x in out] == [5, size, 5, 5]
    assert met.metric_data("InboundData")[1] < 1.1 * size
    assert xm.get_memory_info()["peak_bytes_used"] < size / 4


@on_ranks(3)
def test_rooted_calls_read_only_what_a_rank_needs(rank, world):
    item = bytes(1 << 20)
    dist.gather_object(item, [None] * world if rank == 0 else None)
    dist.scatter_object_list([None], [b"", b"", bytes(8 << 20)] if rank == 0 else None)
    if rank == 1:
        assert met.metric_data("InboundData")[1] < 64 << 10


@on_ranks(2)
def test_the_pending_graph_is_left_alone(rank, world):
    pending = torch.ones(3).to("xla").exp()
    all_four(str, 0)
    assert "exp" in torch_xla._XLAC._get_xla_tensors_text([pending])


def fails_everywhere(call, pattern, culprits):
    with pytest.raises(CollectiveError, match=pattern) as caught:
        call()
    assert caught.value.culprits == culprits
    assert gathered(dist.get_rank()) == [0, 1, 2]


@pytest.mark.parametrize("checks", [True, False])
@on_ranks(3, backend=None)
def test_an_object_that_cannot_be_sent_fails_on_all_ranks(rank, world, checks):
    dist.init_process_group("xlax", pg_options=Options(checks=checks, max_object_bytes=1 << 20))
    huge = np.empty(1 << 33, np.uint8)  # Its pages are never touched.
    for bad, pattern in [
        (threading.Lock(), "rank 2 could not pickle"),
        (huge, "rank 2 .*max_object_bytes"),
    ]:
        item, root_only = bad if rank == 2 else rank, [None] * world if rank == 0 else None
        for call in [
            lambda item=item: gathered(item),
            lambda item=item, out=root_only: dist.gather_object(item, out),
            lambda item=item: dist.broadcast_object_list([item], 2),
            lambda item=item: dist.scatter_object_list([None], [0, item, 0], 2),
        ]:
            fails_everywhere(call, pattern, [2])


@on_ranks(3)
def test_an_object_that_one_rank_cannot_load_fails_on_all_ranks(rank, world):
    item = None
    if rank != 1:
        module = sys.modules["not_on_rank_1"] = types.ModuleType("not_on_rank_1")
        item = module.Thing = type("Thing", (), {"__module__": "not_on_rank_1"})
    fails_everywhere(lambda: gathered(item), "unpickle.*not_on_rank_1", [1])


@pytest.mark.quick
@on_ranks(3)
def test_wrong_arguments_fail_on_all_ranks(rank, world):
    fails_everywhere(
        lambda: dist.all_gather_object([None] * (2 + (rank != 1)), 0), "at least 3", [1]
    )
    fails_everywhere(lambda: dist.scatter_object_list([None], [1, 2], 0), "got 2", [0])
    fails_everywhere(lambda: dist.broadcast_object_list([0] * (1 + (rank == 2))), "2 objects", [2])
    with pytest.raises(ValueError, match="one of the group's 3 ranks, got 7"):
        dist.gather_object(0, None, dst=7)


@on_ranks(3)
def test_object_lists_between_two_ranks(rank, world):
    if rank == 0:
        dist.send_object_list(["a", {1: 2}], 2)
        dist.send_object_list([3], 2, device=torch.device("xla"))
    if rank == 2:
        first, second = [None, None], [None]
        assert dist.recv_object_list(first, 0) == 0
        dist.recv_object_list(second, 0, device=torch.device("xla"))
        assert first + second == ["a", {1: 2}, 3]


@on_ranks(2)
def test_a_background_thread_has_its_own_order(rank, world):
    results = []
    thread = threading.Thread(target=lambda: results.extend(gathered((rank, i)) for i in range(20)))
    if rank == 0:
        thread.start()
    x = torch.ones(1).to("xla")
    for i in range(10):
        dist.all_reduce(x)
        assert gathered(i) == [i, i]
    if rank == 1:
        thread.start()
    thread.join()
    same(x, [1024])
    assert results == [[(0, i), (1, i)] for i in range(20)]


@pytest.mark.slow
@on_ranks(2, deadline=900)
def test_objects_beyond_two_gibibytes(rank, world):
    size = (2 << 30) + 12345
    item = np.resize(np.arange(251, dtype=np.uint8), size) if rank == 0 else b"\7" * size
    first, second = gathered(item)
    assert len(first) == len(second) == size == second.count(7)
    assert (
        first[-1] == (size - 1) % 251
        and (first[: 251 << 23].reshape(-1, 251)[::997] == np.arange(251)).all()
    )
    print("peak device memory:", peak := xm.get_memory_info()["peak_bytes_used"])
    assert peak < 32 << 20
