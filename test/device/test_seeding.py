"""`torch.manual_seed` reaches the device from the rank's threads, and from no other."""

import json
import os
import struct
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.data import DataLoader

from harness import needs_dtensor, on_ranks, on_shared_ranks, shared_dir

alone = on_shared_ranks(1, backend=None)


def draw():
    return torch.rand(3, device="xla").tolist()


def draws_of(seed, count=1):
    torch_xla.manual_seed(seed)
    return [draw() for _ in range(count)]


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


@pytest.mark.quick
@on_ranks(1, backend=None)
def test_a_seed_waits_for_the_runtime_and_needs_no_group(rank, world):
    torch.manual_seed(5)
    with torch.random.fork_rng():
        torch.manual_seed(6)
    with torch.random.fork_rng():
        torch.manual_seed(7)
        assert not torch.xla.is_initialized()
        inside = draw()
    first = in_thread(draw)
    dist.init_process_group("xlax")
    assert [inside, first, draw()] == draws_of(7) + draws_of(5, 2)


@alone
def test_a_thread_that_trains_seeds_the_device(rank, world):
    def train():
        torch.manual_seed(8)
        with torch.random.fork_rng():
            torch.manual_seed(9)
            inside = draw()
        first = draw()
        torch.manual_seed(10)
        return [inside, first, draw()]

    assert in_thread(train) == draws_of(9) + draws_of(8) + draws_of(10)


class Seeding(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        with torch.random.fork_rng():
            torch.manual_seed(index)
        torch.manual_seed(index)
        return torch.rand(1)


@pytest.mark.parametrize("workers", [0, 1])
@alone
def test_a_thread_or_a_worker_that_loads_does_not(rank, world, workers):
    torch.manual_seed(4)
    first = draw()
    in_thread(lambda: [x.to("xla") for x in DataLoader(Seeding(), num_workers=workers)])
    assert [first, draw()] == draws_of(4, 2)


@alone
def test_fork_rng_restores_the_device_unless_it_is_given_no_devices(rank, world):
    [inside], after = draws_of(9), draws_of(4, 2)
    for devices, expected in [(None, after[1]), ([0], after[1]), ([], draws_of(9, 2)[1])]:
        torch.manual_seed(4)
        draw()
        with torch.random.fork_rng(devices):
            torch.manual_seed(9)
            assert draw() == inside
        assert draw() == expected


@alone
def test_a_state_of_version_1_loads(rank, world):
    torch.xla.set_rng_state(torch.tensor([*struct.pack("<QQQQ", 1, 7, 7, 7)], dtype=torch.uint8))
    assert [draw()] == draws_of(7)
    with pytest.raises(ValueError, match="Expected a state"):
        torch.xla.set_rng_state(torch.xla.get_rng_state()[:-1])


def replicated(mesh):
    """A draw that all ranks must share."""
    mine = dtensor.rand(2, device_mesh=mesh, placements=[dtensor.Replicate()]).to_local().tolist()
    dist.all_gather_object(everyone := [None] * mesh.size(), mine)
    assert everyone == [mine] * mesh.size()
    return tuple(mine)


@needs_dtensor
@on_ranks(2)
def test_replicas_stay_together_whatever_is_restored(rank, world):
    mesh = init_device_mesh("xla", (world,))
    torch.manual_seed(30 + rank)
    early = torch.xla.get_rng_state()
    seen = [replicated(mesh)]
    xm.set_rng_state(xm.get_rng_state())
    seen.append(replicated(mesh))
    with xm.fork_rng():
        draw()
    seen.append(replicated(mesh))
    torch.compile(torch.rand_like, backend="openxla")(torch.ones(2).to("xla"))
    seen.append(replicated(mesh))
    assert len(set(seen)) == 4
    torch.xla.set_rng_state(early)
    assert [replicated(mesh) for _ in seen] == seen
    for seed in (torch_xla.manual_seed, torch.manual_seed):
        seed(30)
        assert replicated(mesh) == seen[0]


def launched(rank):
    draws = []
    for _ in range(2):
        torch.manual_seed(rank)
        draws.append(torch.rand_like(torch.ones(2).to("xla")).tolist())
        if not dist.is_initialized():
            dist.init_process_group("xlax")
    (shared_dir() / f"draws{rank}").write_text(json.dumps(draws))
    dist.destroy_process_group()


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 2})
def test_each_rank_of_torch_xla_launch_has_its_own_seed(rank, world):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    torch_xla.launch(launched, start_method="fork")
    first, second = (json.loads((shared_dir() / f"draws{r}").read_text()) for r in range(2))
    assert first[0] == first[1] != second[0] == second[1]


@needs_dtensor
@on_ranks(2, backend=None)
def test_accelerates_state_holds_the_seed_of_dtensors(rank, world):
    from accelerate import Accelerator

    import torch_xla_ext.accelerate  # noqa: F401

    accelerator, mesh = Accelerator(), init_device_mesh("xla", (world,))
    torch.manual_seed(30 + rank)
    replicated(mesh)
    accelerator.save_state(shared_dir() / "state")
    later = [replicated(mesh), draw()]
    torch.manual_seed(rank)
    accelerator.load_state(shared_dir() / "state")
    assert [replicated(mesh), draw()] == later
    path = shared_dir() / "state" / f"dtensor_seed_{accelerator.process_index}.json"
    saved = json.loads(path.read_text())
    assert saved["version"] == 1
    path.write_text(json.dumps(saved | {"version": 2}))
    with pytest.raises(ValueError, match=r"Expected version 1 in .*dtensor_seed.*, got 2"):
        accelerator.load_state(shared_dir() / "state")
