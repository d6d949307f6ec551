"""torch_xla's own collectives and SPMD on MULTICPU."""

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from harness import (
    on_ranks,
    own_output,
    run_ranks,
    same,
    shared_dir,
)
from multicpu_helpers import replicas

pytestmark = pytest.mark.quick


@replicas(4)
def test_stock_xm_collectives(rank, world):
    assert (xr.global_ordinal(), xr.world_size(), xr.process_count()) == (rank, world, world)
    rows = torch.arange(16.0).view(4, 4)
    x = rows[rank].to("xla")
    results = [
        (xm.all_reduce("sum", x), rows.sum(0)),
        (xm.all_reduce("max", x, groups=[[0, 2], [1, 3]]), rows[2 + rank % 2]),
        (xm.all_gather(x, pin_layout=False), rows.flatten()),
        (xm.reduce_scatter("sum", x, 1.0, 0, world), rows.sum(0)[rank : rank + 1]),
        (xm.all_to_all(x, 0, 0, world), rows[:, rank]),
        (xm.collective_permute(x, [[r, (r + 1) % 4] for r in range(4)]), rows[rank - 1]),
    ]
    torch_xla.sync()
    results.append((xm.all_gather(x), rows.flatten()))  # It pads by the rank, so it runs alone.
    torch_xla.sync()
    for actual, expected in results:
        same(actual, expected)
    assert xm.mesh_reduce("ranks", rank, list) == [0, 1, 2, 3]


@on_ranks(backend=None, by_ordinal=True)
def test_stock_xla_backend(rank, world):
    dist.init_process_group("xla", init_method="xla://")
    total, sent = (torch.tensor([rank + 1.0], device="xla") for _ in range(2))
    gathered = [torch.zeros(1, device="xla") for _ in range(world)]
    dist.all_gather(gathered, total)
    dist.all_reduce(total)
    dist.broadcast(sent, src=1)
    same(torch.cat([*gathered, total, sent]), [1, 2, 3, 2])


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 2})
def test_collectives_between_threads_are_refused(rank, world):
    def thread(index):
        with pytest.raises(RuntimeError, match="start one process for each device"):
            xm.all_reduce("sum", torch.ones(1, device="xla")).cpu()

    pjrt.initialize_multiprocess(0, 1)
    pjrt.spawn_threads(thread)


@pytest.mark.parametrize("world", [1, 2])
def test_spmd_is_right_and_quiet(world):
    def multiply(rank, world):
        xr.use_spmd()
        mesh = xs.Mesh(list(range(4)), (4,), ("x",))
        a, b = torch.arange(32.0).view(4, 8), torch.arange(16.0).view(8, 2)
        left, right = a.to("xla"), b.to("xla")
        xs.mark_sharding(left, mesh, (None, "x"))
        xs.mark_sharding(right, mesh, ("x", None))
        same(left @ right, a @ b)
        assert xr.addressable_runtime_device_count() == 4 // world
        assert own_output() == ""

    run_ranks(multiply, world, backend=None, env={"CPU_NUM_DEVICES": 4})


DUMPS = {"XLA_FLAGS": "--xla_dump_to={dir}/hlo{rank}"}


def assert_reduce_scatters_were_replaced(rank):
    """XLA:CPU's own is wrong in a few runs of a hundred, so no program may be left with one."""
    dumps = (shared_dir() / f"hlo{rank}").glob("*after_optimizations.txt")
    programs = "".join(dump.read_text() for dump in dumps)
    assert " all-to-all(" in programs and " reduce-scatter(" not in programs
    given = min((shared_dir() / f"hlo{rank}").glob("multicpu_*")).read_text()
    assert "version 1" in given and " reduce-scatter(" in given


@on_ranks(env=DUMPS)
def test_large_reduce_scatters_are_right_every_time(rank, world):
    x, due = torch.full((2, 4 << 20), rank + 2.0).to("xla"), torch.full((1, 4 << 20), 5.0)
    for _ in range(15):
        assert torch.equal(xm.reduce_scatter("sum", x, 1.0, 0, world).cpu(), due)
        torch_xla.sync()
    assert_reduce_scatters_were_replaced(rank)


@replicas(env=DUMPS)
def test_a_reduce_scatter_of_columns(rank, world):
    columns = torch.arange(8.0).reshape(2, 4)
    largest = xm.reduce_scatter("max", (columns - 3 * rank).to("xla"), 1.0, 1, world)
    same(largest, columns.chunk(2, 1)[rank])
    assert_reduce_scatters_were_replaced(rank)


@replicas(env=DUMPS)
def test_collectives_of_several_tensors(rank, world):
    several = [torch.full((size,), rank + 2.0).to("xla") for size in (4, 6)]
    same(torch.cat(xm.reduce_scatter("sum", several, 1.0, 0, world, pin_layout=False)), [5] * 5)
    same(torch.cat(xm.all_gather(several, pin_layout=False))[[0, 4, 8, 14]], [2, 3, 2, 3])
    assert_reduce_scatters_were_replaced(rank)


@on_ranks(2, backend=None, env={"CPU_NUM_DEVICES": 4})
def test_a_reduce_scatter_under_spmd(rank, world):
    xr.use_spmd()
    xs.set_global_mesh(xs.Mesh(list(range(4)), (1, 4)))
    values = torch.arange(64.0).reshape(8, 8)
    x = xs.enable_manual_sharding(values.to("xla"), (None, None)).global_tensor
    x = torch_xla._XLAC._xla_spmd_reduce_scatter("sum", x, 1.0, 0, 4, [[0, 1, 2, 3]])
    same(xs.disable_manual_sharding(x, (1, None), (8, 8)).global_tensor, values * 4)
