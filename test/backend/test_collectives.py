"""Values of every tensor collective on real ranks, against answers worked out locally."""

import contextlib
import logging
import re

import pytest
import torch
import torch.distributed as dist
import torch_xla

import torch_xla_ext
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.cli import catalog

from harness import (
    compiles,
    executions,
    on_ranks,
    on_shared_ranks,
    own_output,
    run_ranks,
    same,
    shared_dir,
    to_xla,
)

NAN, INF = float("nan"), float("inf")
# One call for each lowering. The others differ only in how they cut and join tensors.
LOWERED = [
    "broadcast",
    "scatter",
    "gather",
    "all_to_all_single, uneven",
    "all_reduce",
    "reduce_scatter",
]


@on_ranks(3, deadline=600)
def test_every_lowering_and_dtype_on_the_device(rank, world):
    for dtype in catalog.DTYPES:
        for name in LOWERED:
            catalog.verify(name, dtype=dtype, full_f64=True)


@on_ranks(3)
def test_every_call_and_dtype_on_the_host(rank, world):
    for dtype in catalog.DTYPES:
        for name in catalog.CALLS:
            for shape in [(2, 3), (), (0, 2)]:
                catalog.verify(name, dtype=dtype, shape=shape, on_xla=False, full_f64=True)


@on_ranks(2)
def test_every_call_and_shape_on_the_device(rank, world):
    for name in catalog.CALLS:
        for shape, dtype in [
            ((), torch.int64),
            ((0, 2), torch.float32),
            ((3, 1, 5), torch.complex64),
        ]:
            catalog.verify(name, dtype=dtype, shape=shape)


# Large parts and wide rows take other forms, for a TPU's sake.
@on_shared_ranks(3)
def test_a_scatter_of_large_parts(rank, world):
    """The data is random bits, so NaNs are among it."""
    for dtype in (torch.float32, torch.bfloat16, torch.uint8, torch.int64):
        catalog.verify("scatter", dtype=dtype, shape=(513, 521))
    catalog.verify("scatter", dtype=torch.float16, shape=(2, 256, 256))


@on_shared_ranks(3)
def test_a_fused_scatter_of_large_parts_keeps_every_bit(rank, world):
    edges = torch.tensor([0, -(2**31), 1, 0x7F800000, 0x7F800001, -1, 0x807FFFFF - 2**32, 1 << 23])
    bits = edges.int().repeat(1 << 13)
    out = torch.zeros(1 << 16).to("xla")
    with torch_xla_ext.fused():
        dist.scatter(out, [bits.view(torch.float32).to("xla")] * world if rank == 0 else None)
    same(out.cpu().view(torch.int32), bits)


@on_shared_ranks(3)
def test_nan_wins_a_reduce_scatter_of_large_parts(rank, world):
    for op in ("MIN", "MAX"):
        parts = torch.arange(world * 1.0).roll(rank)[:, None].repeat(1, 1 << 17).bfloat16()
        parts[:, rank] = NAN
        out = torch.zeros(1 << 17, dtype=torch.bfloat16).to("xla")
        dist.reduce_scatter_tensor(out, parts.to("xla"), getattr(dist.ReduceOp, op))
        same(out[: world + 2], [NAN] * world + [(world - 1) * (op == "MAX")] * 2)


@on_shared_ranks(3)
def test_wide_rows(rank, world):
    for name in catalog.CALLS:
        trial = next(catalog.trials(name, shape=(2, 130)))
        trial.verify(catalog.CALLS[name](trial).run())
    for name in ("broadcast", "all_reduce", "reduce_scatter"):
        trial = next(catalog.trials(name, shape=(2, 130), dtype=torch.float64))
        trial.verify(catalog.CALLS[name](trial).run())


@on_ranks(2, env={"XLA_FLAGS": "--xla_dump_to={dir}/hlo{rank} --xla_dump_hlo_as_text"})
def test_data_keeps_its_rows_only_if_all_ranks_have_the_same_shapes(rank, world):
    """On a TPU, arrays of different shapes lie differently in memory."""
    values = torch.arange(1024.0)
    for shape, travels in [((4, 256), "[4,256]"), ([(4, 256), (8, 128)][rank], "[1024]")]:
        x = (values + 1024 * rank).reshape(shape).to("xla")
        dist.all_to_all_single(x, x)
        same(x.cpu().flatten(), torch.cat([values.chunk(2)[rank] + n for n in (0, 1024)]))
        dumps = sorted((shared_dir() / f"hlo{rank}").glob("*before_optimizations.txt"))
        text = "".join(dump.read_text() for dump in dumps)
        assert re.findall(r"u32(\S*)\{\S* all-to-all\(", text)[-1] == travels


@on_ranks(2)
def test_every_call_fused(rank, world):
    for dtype in (torch.float32, torch.float64, torch.bool):
        trials = [(name, next(catalog.trials(name, dtype=dtype))) for name in catalog.CALLS]
        with torch_xla_ext.fused():
            outcomes = [(trial, catalog.CALLS[name](trial).run()) for name, trial in trials]
        for trial, outcome in outcomes:
            trial.verify(outcome)


@pytest.mark.quick
@on_ranks(1)
def test_a_single_rank(rank, world):
    for name in catalog.CALLS:
        for on_xla in (True, False):
            catalog.verify(name, on_xla=on_xla)


@pytest.mark.quick
@on_ranks(2, options=torch_xla_ext.Options(checks=False))
def test_without_checks(rank, world):
    for name in catalog.CALLS:
        for on_xla in (True, False):
            trial = next(catalog.trials(name, on_xla=on_xla))
            trial.verify(catalog.CALLS[name](trial).run())
    gathered = [None] * world
    dist.all_gather_object(gathered, rank)
    assert gathered == [0, 1]


@on_ranks(3)
def test_all_roots_and_ranks_share_one_program(rank, world):
    from jaxlib import _jax

    from torch_xla_ext.multicpu import runtime

    def record(form, code, options, compile=runtime.compile_program):
        (shared_dir() / f"hlo{rank}").write_text(_jax.XlaComputation(code).as_hlo_text())
        return compile(form, code, options)

    runtime.compile_program = record
    for name, opcode in [("scatter", " reduce-scatter("), ("gather", " all-gather(")]:
        before = compiles()
        for root in range(world):
            catalog.verify(name, root=root)
        assert compiles() == before + 1
        dist.barrier()
        [program] = {(shared_dir() / f"hlo{r}").read_text() for r in range(world)}
        assert opcode in program
        dist.barrier()


@on_ranks(4, backend=None, by_ordinal=True)
def test_ranks_that_differ_from_replica_ids(replica, world):
    rank = [2, 0, 3, 1][replica]
    dist.init_process_group("xlax", rank=rank, world_size=world)
    assert (dist.get_rank(), torch_xla.runtime.global_ordinal()) == (rank, replica)
    halves = [dist.new_group([0, 1]), dist.new_group([2, 3])]
    for group in (None, halves[rank // 2]):
        for name in ["broadcast", "scatter", "gather", "all_to_all", "reduce_scatter_tensor"]:
            catalog.verify(name, group=group, root=1)
        catalog.verify("scatter", group=group, dtype=torch.float64)
    gathered = [None] * world
    dist.all_gather_object(gathered, (rank, "x" * 9000))
    assert [first for first, _ in gathered] == [0, 1, 2, 3]
    assert executions() >= 13


@pytest.mark.quick
@on_ranks(3)
def test_nan_wins_min_and_max_and_inf_stays_put(rank, world):
    for dtype in (torch.float32, torch.bfloat16, torch.float64):
        for op, last in [(dist.ReduceOp.MAX, [INF, -1]), (dist.ReduceOp.MIN, [-INF, -3])]:
            x = torch.tensor([1.0, 1.0, 1.0, [INF, 0, -INF][rank], -1.0 - rank], dtype=dtype)
            x[rank] = NAN
            x = x.to("xla")
            dist.all_reduce(x, op)
            same(x, [NAN] * 3 + last)
    x = torch.ones(2).to("xla")
    dist.all_reduce(x)
    same(x, [3, 3])


@pytest.mark.quick
@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(2)
def test_averages_and_premultiplied_sums(rank, world, device):
    x = torch.tensor([60000.0], dtype=torch.float16).to(device)
    dist.all_reduce(x, dist.ReduceOp.AVG)
    same(x, [60000])
    for factor in (0.5, torch.tensor([0.5])):
        x = torch.tensor([2.0 + 2 * rank]).to(device)
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        same(x, [3])


@pytest.mark.quick
@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(2)
def test_views_are_written_through(rank, world, device):
    base = torch.arange(12.0).reshape(3, 4).to(device)
    expected = torch.arange(12.0).reshape(3, 4)
    column = base[:, 1]
    base += rank  # The view is now stale.
    dist.all_reduce(column)
    expected = expected + rank
    expected[:, 1] = 2 * torch.arange(12.0).reshape(3, 4)[:, 1] + 1
    same(base, expected)

    whole = torch.zeros(2, 2).to(device)
    dist.all_gather(list(whole.t()), torch.tensor([1.0, 2.0]).to(device) + 10 * rank)
    same(whole, [[1, 11], [2, 12]])

    flat = torch.full((4,), float(rank + 1)).to(device)  # In place, as FSDP does it.
    dist.all_gather_into_tensor(flat, flat[2 * rank : 2 * rank + 2])
    same(flat, [1, 1, 2, 2])
    dist.all_to_all_single(flat, flat)
    same(flat, [rank + 1] * 4)

    pairs = torch.tensor([1 + 1j, 2 + 2j, 3 + 3j]).to(device)
    dist.all_reduce(pairs[1:])
    same(pairs, [1 + 1j, 4 + 4j, 6 + 6j])


@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(2)
def test_autograd_does_not_see_the_write(rank, world, device):
    weight = torch.full((2,), rank + 1.0).to(device).requires_grad_()
    scale = torch.full((2,), 3.0).to(device)
    loss = (weight * scale).sum()
    dist.broadcast(scale, 0)  # DDP does this to buffers that a backward pass still needs.
    dist.broadcast(weight, 1)
    loss.backward()
    same(weight, [2, 2])
    same(weight.grad, [3, 3])


@on_ranks(2, env={"XLA_USE_BF16": 1})
def test_tensors_that_the_device_holds_in_a_narrower_type(rank, world):
    for dtype in (torch.float32, torch.float64):
        x = torch.tensor([rank + 1, 4], dtype=dtype).to("xla")
        dist.all_reduce(x)
        dist.broadcast(x, 1)
        same(x, [3, 8])


@on_ranks(2, env={"XLA_COMPILATION_CACHE_SIZE": 2})
def test_programs_that_torch_xla_has_evicted(rank, world):
    for size in [1, 2, 3, 4, 1]:
        catalog.verify("broadcast", shape=(size,))


@pytest.mark.parametrize(
    "context",
    [torch.inference_mode, lambda: torch.device("xla"), lambda: torch.autocast("xla")],
    ids=["inference_mode", "default device", "autocast"],
)
@on_ranks(2)
def test_calls_inside_torchs_contexts(rank, world, context):
    for inside in (True, False):  # What the first round caches must serve the second.
        with context() if inside else contextlib.nullcontext():
            x, got = torch.full((2,), rank + 1.0).to("xla"), torch.zeros(2).to("xla")
            dist.all_reduce(x)
            with torch_xla_ext.fused():
                x = x + rank
                dist.broadcast(x, 1)
            dist.send(x, 1) if rank == 0 else dist.recv(got, 0)
            gathered = [None] * world
            dist.all_gather_object(gathered, got.tolist())
        assert gathered == [[0, 0], [4, 4]]


@on_ranks(2)
def test_eager_mode(rank, world):
    torch_xla.experimental.eager_mode(True)
    x = torch.ones(2).to("xla") * (rank + 1)
    dist.all_reduce(x)
    with torch_xla_ext.fused():
        dist.all_reduce(x)
    same(x, [6, 6])


@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(2)
def test_the_coalescing_manager(rank, world, device):
    xs = [torch.full((n,), rank + 1.0).to(device) for n in (2, 4)]
    with dist._coalescing_manager():
        for x in xs:
            dist.all_reduce(x)
    gathered = [torch.zeros(2 * len(x)).to(device) for x in xs]
    with dist._coalescing_manager(device=torch.device(device), async_ops=True) as batch:
        for out, x in zip(gathered, xs, strict=True):
            dist.all_gather_into_tensor(out, x)
    batch.wait()
    with dist._coalescing_manager():
        for out, x in zip(xs, gathered, strict=True):
            dist.reduce_scatter_tensor(out, x)
    same(torch.cat(xs), [6] * 6)


@on_ranks(2)
def test_sparse_cpu_tensors(rank, world):
    x = torch.sparse_coo_tensor([[rank, 2]], [1.0, 2.0], (3,))
    dist.all_reduce(x)
    same(x.to_dense(), [1, 1, 4])


@on_ranks(2)
def test_the_short_forms_of_the_groups_methods(rank, world):
    group, x = dist.group.WORLD, to_xla(torch.tensor([rank + 1.0]))
    group.allreduce(x).wait()
    group.allreduce([x], op=dist.ReduceOp.PRODUCT).wait()
    x += rank
    group.broadcast(x, 1).wait()
    group.barrier().wait()
    same(x, [10])


def test_no_collective_falls_through_to_gloo():
    words = ("reduce", "gather", "scatter", "broadcast", "alltoall", "send", "recv", "barrier")
    collectives = [name for name in dir(dist.ProcessGroup) if any(word in name for word in words)]
    collectives = [name for name in collectives if not name.startswith("__")]
    assert len(collectives) >= 20
    assert [name for name in collectives if name not in vars(ProcessGroupXlax)] == []


def _routes(rank, world):
    logging.getLogger("torch_xla_ext").setLevel(logging.DEBUG)
    groups = {
        "local": dist.new_group([1, 2], use_local_synchronization=True),
        "halves": [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2],
        "strided": [dist.new_group([0, 2]), dist.new_group(range(1, 4, 2))][rank % 2],
        "lone pair": dist.new_group([3, 1], group_desc="the others take no part"),
        "three": dist.new_group([0, 1, 3]),
        "alone": dist.new_subgroups(1)[0],
        "forced": dist.new_group(
            [0, 1], pg_options=torch_xla_ext.Options(subgroups_on_device=False)
        ),
    }
    routes = {}
    for label, group in groups.items():
        if not isinstance(group, dist.ProcessGroup):
            continue
        seen = len(own_output())
        for name in ["scatter", "gather", "reduce", "all_to_all, uneven", "reduce_scatter_tensor"]:
            catalog.verify(name, group=group)
        gathered = [None] * group.size()
        dist.all_gather_object(gathered, rank, group)
        routes[label] = set(re.findall(" takes the (.*)", own_output()[seen:]))
        assert gathered == dist.get_process_group_ranks(group)
        catalog.verify("send and recv", group=group)
    return routes


def test_every_kind_of_group():
    routes = run_ranks(_routes, 4)
    tiled = {f"device route: groups of 2 tile 4 replicas{how}" for how in ("", ", isolated")}
    assert routes[1] == {
        **dict.fromkeys(["halves", "strided", "lone pair", "local"], tiled),
        "three": {"host route: groups of 3 do not tile 4 replicas"},
        "alone": {"host route: the group has one rank"},
        "forced": {"host route: subgroups_on_device is off"},
    }
    assert routes[2].keys() == {"halves", "strided", "local", "alone"}


@on_ranks(2, env={"PJRT_DEVICE": "CPU"})
def test_ranks_with_separate_runtimes_use_the_host(rank, world):
    for name in catalog.CALLS:
        catalog.verify(name, dtype=torch.bfloat16)


@pytest.mark.parametrize("in_region", [False, True])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int16])
@on_shared_ranks(2)
def test_a_value_whose_traced_type_is_not_its_dtype(rank, world, dtype, in_region):
    x, everyone = torch.tensor([3, 2, 7], dtype=dtype).to("xla"), torch.zeros(6, dtype=dtype)
    everyone = everyone.to("xla")
    with torch_xla_ext.fused() if in_region else contextlib.nullcontext():
        dist.all_reduce(total := x % 5)
        dist.all_gather_into_tensor(everyone, x % 4)
        dist.all_reduce(rest := torch.sub(8, x))  # torch_xla leaves this one in 64 bits.
    same(total, [6, 4, 4])
    same(rest, [10, 12, 2])
    same(everyone, [3, 2, 3] * 2)
