"""xlax and ShardedDeviceLoader under SPMD: 2 processes with 4 devices each."""

import contextlib
import functools
import os
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.distributed_checkpoint as xc
import torch_xla.runtime as xr
from torch.utils.data import DataLoader, DistributedSampler

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import ROOT, on_ranks, run_ranks, same, shared_dir, torchrun

DEVICES = {"CPU_NUM_DEVICES": 8}
POD = DEVICES | {"PJRT_LOCAL_PROCESS_RANK": "{rank}", "PJRT_LOCAL_PROCESS_COUNT": 2}
TABLE = torch.arange(64.0).view(8, 8)


def under_spmd(test):
    @on_ranks(backend=None, env=DEVICES)
    @functools.wraps(test)
    def wrapper(rank, world):
        xr.use_spmd()
        dist.init_process_group("xlax")
        test(rank, world)

    return wrapper


def forget_torchrun():
    for name in list(os.environ):
        if re.fullmatch("(LOCAL_)?(RANK|WORLD_SIZE)|MASTER_.*|TORCHELASTIC_.*", name):
            del os.environ[name]


def mesh(*shape, ids=range(8)):
    return xs.Mesh(list(ids), shape)


def sharded(values, shape=(8, 1), spec=(0, 1)):
    tensor = values.to("xla")
    xs.mark_sharding(tensor, mesh(*shape), spec)
    return tensor


def sharding(tensor):
    return torch_xla._XLAC._get_xla_sharding_spec(tensor)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@contextlib.contextmanager
def beside_a_sharded_computation():
    product = sharded(TABLE) @ sharded(TABLE, (2, 4))
    yield
    dist.barrier()
    assert "devices=" in sharding(product)
    same(product, TABLE @ TABLE)


@pytest.mark.quick
@under_spmd
def test_a_rank_is_a_process(rank, world):
    assert (dist.get_rank(), dist.get_world_size()) == (rank, 2) != (xr.process_index(), 2)
    assert (xr.addressable_runtime_device_count(), xr.global_runtime_device_count()) == (4, 8)


@pytest.mark.quick
@under_spmd
def test_objects_beside_a_sharded_computation(rank, world):
    with beside_a_sharded_computation():
        assert everyones({"rank": rank}) == [{"rank": 0}, {"rank": 1}]
        items = ["x" * 100_000 if rank else None]
        dist.broadcast_object_list(items, src=1)
        assert items == ["x" * 100_000]
        dist.scatter_object_list(items, ["a", "b"], src=0)
        gathered = [None, None] if rank == 0 else None
        dist.gather_object(items[0], gathered)
        assert gathered == [["a", "b"], None][rank]


@pytest.mark.quick
@under_spmd
def test_tensors_beside_a_sharded_computation(rank, world):
    with beside_a_sharded_computation():
        for device in ("cpu", "xla"):  # A replicated tensor counts once for each process.
            mine = torch.tensor([rank + 2.0, 10]).to(device)
            rows = torch.empty(4).to(device)
            dist.all_gather_into_tensor(rows, mine)
            same(rows, [2, 10, 3, 10])
            dist.all_reduce(mine)
            same(mine, [5, 20])
            dist.broadcast(rows.copy_(torch.arange(4.0) + rank), src=1)
            same(rows, [1, 2, 3, 4])
            (dist.recv if rank else dist.send)(mine if rank else rows[:2], 1 - rank)
            same(mine, [[5, 20], [1, 2]][rank])


def assert_refused(tensor):
    with pytest.raises(CollectiveError, match="SPMD has sharded"):
        dist.all_reduce(tensor)


@under_spmd
def test_a_sharded_tensor_is_refused(rank, world):
    tensor = sharded(TABLE)
    assert_refused(tensor)
    assert_refused(tensor if rank else TABLE.to("xla"))
    with pytest.raises(CollectiveError, match="SPMD has sharded"):
        dist.send(tensor, 1 - rank)
    whole = tensor.cpu()
    dist.all_reduce(whole)
    same(whole, TABLE * 2)


@under_spmd
def test_a_sharded_tensor_is_refused_in_any_form(rank, world):
    assert_refused(sharded(TABLE) * 2)
    assert_refused(sharded(TABLE).view(64))
    assert_refused(xs.mark_sharding(TABLE.to("xla"), mesh(8, 1), (0, 1)))
    with pytest.raises(CollectiveError, match="SPMD has sharded"):
        dist.send(sharded(TABLE) * 2, 1 - rank)


@under_spmd
def test_a_checkpoint_loads_into_another_sharding(rank, world):
    folder = shared_dir() / "checkpoint"
    uneven = torch.arange(30.0).view(10, 3)
    saved = {"a": sharded(TABLE), "b": sharded(uneven), "c": TABLE.to("xla") + 1, "step": 7}
    saved["partly replicated"] = sharded(TABLE + 2, (4, 2), (1, None))
    torch_xla.sync()
    dcp.save(saved, checkpoint_id=folder, planner=xc.SPMDSavePlanner())
    assert len([path for path in folder.glob("*.distcp") if path.stat().st_size]) == world
    loaded = {
        "a": sharded(TABLE * 0, (2, 4), (None, 1)),
        "b": sharded(uneven * 0, (4, 2)),
        "c": sharded(TABLE * 0),
        "partly replicated": sharded(TABLE * 0, (2, 4), (0, None)),
        "step": 0,
    }
    dcp.load(loaded, checkpoint_id=folder, planner=xc.SPMDLoadPlanner())
    assert loaded["step"] == 7
    same(loaded["partly replicated"], TABLE + 2)
    for name, expected in (("a", TABLE), ("b", uneven), ("c", TABLE + 1)):
        same(loaded[name], expected)


@under_spmd
def test_checkpoint_manager_saves_while_the_loop_goes_on(rank, world):
    (folder := shared_dir() / "steps").mkdir(exist_ok=True)
    settings = {"save_interval": 1, "max_to_keep": 3, "chkpt_on_preemption": False}
    for group in (None, dist.group.WORLD):
        manager = xc.CheckpointManager(str(folder), process_group=group, **settings)
        first = 0 if group is None else 4
        weight = sharded(TABLE + first, (4, 2), (None, 1))
        for step in range(first, first + 4):
            assert (manager.save if step == first else manager.save_async)(step, {"w": weight})
            weight += 1
            assert everyones(step) == [step, step]
        manager.join()
        dist.barrier()
        assert manager.all_steps()[-3:] == [first + 1, first + 2, first + 3]
    state = {"w": sharded(TABLE * 0, (2, 4))}
    manager.restore(6, state)
    same(state["w"], TABLE + 6)
    assert sorted(os.listdir(folder)) == ["5", "6", "7"]


@pytest.mark.parametrize("start", ["pod", "xla://"])
def test_other_ways_to_start(start):
    def main(rank, world):
        if start == "pod":
            forget_torchrun()
        xr.use_spmd()
        for _ in range(2):
            dist.init_process_group("xlax", init_method=None if start == "pod" else start)
            assert everyones(dist.get_rank()) == [0, 1]
            assert dist.get_rank() == xr.process_index()
            same(sharded(TABLE).sum(0), TABLE.sum(0))
            dist.destroy_process_group()

    run_ranks(main, backend=None, env=POD if start == "pod" else DEVICES)


@pytest.mark.parametrize("env", [{}, DEVICES, POD], ids=["replicas", "several devices", "pod"])
def test_spmd_after_the_group_is_refused(env):
    def main(rank, world):
        if env is POD:
            forget_torchrun()
        with pytest.raises(RuntimeError, match=r"xr.use_spmd\(\) before init_process_group"):
            dist.init_process_group("xlax")
            xr.use_spmd()

    run_ranks(main, backend=None, env=env)


@on_ranks(1, backend=None, env=DEVICES)
def test_one_process_may_start_spmd_after_the_group(rank, world):
    forget_torchrun()
    dist.init_process_group("xlax")
    xr.use_spmd()
    loader = ShardedDeviceLoader(DataLoader(TABLE, 5), "xla")
    same(torch.cat([loader.gather(batch + 1).cpu() for batch in loader]), TABLE + 1)
    assert everyones("me") == ["me"]


@under_spmd
def test_the_loader_builds_the_global_batch(rank, world):
    data = torch.arange(44.0).view(11, 4)
    read = []

    def collate(rows):
        read.extend(int(row[0]) // 4 for row in rows)
        return torch.stack(rows)

    for spec, expected in (
        (None, "{devices=[8,1]4,5,6,7,0,1,2,3}"),
        (xs.ShardingSpec(mesh(8, 1), (0, 1), minibatch=True), "{devices=[8,1]0,1,2,3,4,5,6,7}"),
        (xs.ShardingSpec(mesh(4, 2), (1, 0)), "{devices=[2,4]0,2,4,6,1,3,5,7}"),
        (xs.ShardingSpec(mesh(8, 1, ids=range(7, -1, -1)), (0, 1)), "[8,1]7,6,5,4,3,2,1,0}"),
    ):
        read.clear()
        plain = DataLoader(data, 4, collate_fn=collate)
        loader = ShardedDeviceLoader(plain, "xla", input_sharding=spec)
        for rows, batch in zip(data.split(8), loader, strict=True):
            assert len(rows) < 8 or sharding(batch).endswith(expected)
            assert batch.shape == (len(rows) + len(rows) % 2, 4)
            same(loader.gather(batch * 2), rows * 2)
        assert read == [[0, 1, 2, 3, 8, 9], [4, 5, 6, 7, 10, 10]][rank]


@under_spmd
def test_the_loader_takes_dicts_and_gathers_objects(rank, world):
    data = [{"id": i, "x": torch.full((4,), i), "text": f"s{i}"} for i in range(7)]
    specs = {"x": xs.ShardingSpec(mesh(2, 4), (0, 1))}
    for sampler in (None, DistributedSampler(data, shuffle=False)):
        plain = DataLoader(data, 2, sampler=sampler)
        loader = ShardedDeviceLoader(plain, "xla", input_sharding=specs)
        for ids, batch in zip(torch.arange(7).split(4), loader, strict=True):
            assert sharding(batch["x"]) == "{devices=[2,4]0,1,2,3,4,5,6,7}"
            assert len(batch["text"]) == 2
            gathered, numbers = loader.gather((batch, batch["id"].tolist()))
            same(gathered["x"], ids[:, None].expand(-1, 4))
            assert gathered["text"] == [f"s{i}" for i in ids]
            assert numbers == gathered["id"].tolist() == ids.tolist()


@under_spmd
def test_the_loader_refuses_batches_that_do_not_join(rank, world):
    def first_batch(collate, **settings):
        plain = DataLoader(range(8), 4, collate_fn=collate)
        return next(iter(ShardedDeviceLoader(plain, "xla", **settings)))

    with pytest.raises(CollectiveError, match=r"rank 1: batch: float32\[rows, 8\]"):
        first_batch(lambda ids: torch.zeros(4, max(ids) + 1))
    with pytest.raises(CollectiveError, match="checksum"):
        first_batch(lambda ids: (torch.tensor(ids), torch.tensor(sum(ids))))
    with pytest.raises(ValueError, match=r"names \['y'\]"):
        first_batch(lambda ids: {"x": torch.tensor(ids)}, input_sharding={"y": None})
    with pytest.raises(TypeError, match="ShardingSpec"):
        first_batch(torch.tensor, input_sharding=(0, None))
    ids, scale = first_batch(lambda ids: (torch.tensor(ids), torch.tensor(3)))
    same(ids * scale, torch.arange(8) * 3)


@pytest.mark.slow
def test_the_example():
    output = torchrun(2, ROOT / "examples/spmd.py", env=DEVICES).stdout
    assert "devices in each process: [4, 4]" in output
    assert int(re.search(r"right on (\d+) of 101 points", output)[1]) >= 90


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 2})
def test_memory_figures_are_those_of_the_fullest_device(rank, world):
    xr.use_spmd()
    before = torch.xla.memory_allocated()
    x = torch.ones(2, 1024).to("xla")
    xs.mark_sharding(x, xs.Mesh([0, 1], (2,)), (0, None))
    torch_xla.sync(wait=True)
    assert torch.xla.memory_allocated() - before == x.nbytes // 2
    assert torch.xla.max_memory_allocated() >= x.nbytes // 2
