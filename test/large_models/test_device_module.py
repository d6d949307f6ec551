"""`torch.xla`, and what an NCCL script says about its device."""

import os

import pytest
import torch
import torch.distributed as dist
import torch_xla
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

from harness import executions, on_ranks, on_shared_ranks, python, same


def draw():
    return torch.rand(3, device="xla").tolist()


@pytest.mark.quick
@on_ranks(2, backend=None)
def test_a_script_written_for_nccl_changes_only_its_names(rank, world):
    local_rank = int(os.environ["LOCAL_RANK"])
    assert torch.xla.is_available() and torch.xla.device_count() == world
    torch.manual_seed(7)
    torch.xla.set_device(local_rank)
    assert not torch.xla.is_initialized()
    device = torch.device(f"xla:{local_rank}")
    dist.init_process_group(device_id=device)
    assert dist.get_backend() == dist.get_default_backend_for_device("xla") == "xlax"
    seeded_early = draw()
    torch.xla.manual_seed(7)
    assert draw() == seeded_early

    model = torch.nn.Linear(1, 1).to(device)
    model = DistributedDataParallel(model, device_ids=[local_rank], output_device=local_rank)
    model(torch.tensor([rank + 1.0])).backward()
    model(torch.tensor([rank + 1.0], device=device)).backward()
    dist.barrier(device_ids=[local_rank])
    same(model.module.weight.grad, [[3]])


@on_shared_ranks(2)
def test_the_local_rank_names_this_device_in_every_factory(rank, world):
    def made(device):
        x = torch.arange(3.0, device=device)
        return [
            *(x, x.to(device), torch.ones(2).to(device, torch.int32), x.to(device, torch.half)),
            *(torch.zeros(2, device=device), torch.full((2,), 3, device=device)),
            *(torch.eye(2, device=device), torch.linspace(0, 1, 3, device=device)),
            *(torch.ones_like(x, device=device), x.new_ones(2, device=device)),
            *(torch.tensor([1, 2], device=device), torch.as_tensor(2.0, device=device)),
            torch.randperm(4, device=device).sort().values,
            torch.randn(2, device=device).isfinite(),
        ]

    for ours, expected in zip(made(f"xla:{rank}"), made("cpu"), strict=True):
        assert (ours.device, ours.dtype) == (torch_xla.device(), expected.dtype)
        same(ours, expected)
    assert torch.xla.current_device() == torch_xla.device().index
    with pytest.raises(ValueError, match=f"xla:{rank} by its local rank, got xla:5"):
        torch.xla.set_device(5)


@on_ranks(2, backend=None)
def test_a_mesh_alone_starts_the_job(rank, world):
    mesh = init_device_mesh("xla", (world,))
    dist.all_reduce(x := torch.ones(1, device="xla"), group=mesh.get_group())
    assert (dist.get_backend(), x.item(), mesh.get_coordinate()) == ("xlax", 2, [rank])
    with pytest.raises(RuntimeError, match="at most the job's 2 ranks, got one of 4"):
        init_device_mesh("xla", (2, 2))


@on_ranks(2, backend=None)
def test_a_cpu_job_stays_on_gloo_and_opens_no_device(rank, world):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (world,))
    assert dist.get_backend_config(mesh.get_group()) == "cpu:gloo"
    assert not torch.xla.is_initialized()


@on_shared_ranks(2)
def test_a_random_state_repeats_the_draws_of_later_steps(rank, world):
    def later_draws():
        first = draw()
        torch_xla.sync()
        return first, draw()

    torch.manual_seed(3)
    draw()
    undisturbed = later_draws()
    torch.manual_seed(3)
    draw()
    state = torch.xla.get_rng_state()
    assert later_draws() == undisturbed
    torch.xla.set_rng_state(state)
    assert later_draws() == undisturbed
    with pytest.raises(ValueError, match=r"Expected a state from torch\.xla\.get_rng_state"):
        torch.xla.set_rng_state(torch.get_rng_state())


@on_shared_ranks(2)
def test_the_device_follows_torchs_seed_but_not_a_forked_one(rank, world):
    torch.manual_seed(rank)
    everyone = [None] * world
    dist.all_gather_object(everyone, [draw(), draw()])
    assert everyone[0] != everyone[1]
    torch.manual_seed(rank)
    first = draw()
    for settings in ({}, {"device_type": "xla", "devices": [0]}):
        with torch.random.fork_rng(**settings):
            torch.manual_seed(99)
            draw()
    assert [first, draw()] == everyone[rank]
    with torch.random.fork_rng(devices=[]):  # It restores only the CPU's state, as with a GPU.
        torch.manual_seed(rank)
    assert draw() == first


@on_shared_ranks(2)
def test_streams_keep_order_and_synchronize_launches(rank, world):
    x = torch.ones(4).to("xla")
    torch.xla.synchronize()
    before, side = executions(), torch.xla.Stream()
    with torch.xla.stream(side):
        assert torch.xla.current_stream() is side
        y = x + 1
        event = side.record_event()
    torch.xla.current_stream().wait_event(event)
    y *= 3
    assert torch.xla.current_stream() is torch.xla.default_stream() and executions() == before
    event.synchronize()
    assert executions() == before + 1 and event.query()
    same(y, [6] * 4)
    assert executions() == before + 1
    with pytest.raises(ValueError, match="enable_timing"):
        event.elapsed_time(event)


@on_shared_ranks(2)
def test_memory_figures_follow_the_tensors(rank, world):
    torch.xla.synchronize()
    idle, size = torch.xla.memory_allocated(), 4 << 20
    x = torch.ones(size, dtype=torch.uint8).to("xla")
    torch.xla.synchronize()
    assert torch.xla.memory_allocated() - idle == pytest.approx(size, rel=0.01)
    del x
    assert torch.xla.max_memory_allocated() >= idle + size * 0.99
    torch.xla.reset_peak_memory_stats()
    assert torch.xla.max_memory_allocated() < idle + size / 2
    assert torch.xla.get_device_properties().total_memory == torch.xla.mem_get_info()[1] > size


def test_the_module_is_there_without_torch_xla_being_loaded():
    program = (
        "import sys, torch; torch.manual_seed(0)\n"
        "print(torch.xla.is_available(), torch.xla.is_initialized(), 'torch_xla' in sys.modules)"
    )
    assert python("-c", program).stdout == "True False False\n"
