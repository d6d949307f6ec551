"""`torch.accelerator` in an xlax job, and the parts of torch that ask it."""

import io

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from harness import executions, factory_index, on_ranks, on_shared_ranks, same, shared_dir

accelerator = torch.accelerator


@on_ranks(2, backend=None)
def test_it_appears_with_the_job_and_then_picks_the_backend(rank, world):
    assert not accelerator.is_available() and torch.get_device_module() is torch.cpu
    dist.init_process_group("xlax")
    assert accelerator.is_available() and torch.get_device_module() is torch.xla
    device = accelerator.current_accelerator(check_available=True)
    assert (device, accelerator.device_count()) == (torch.device("xla"), world)
    assert dist.get_default_backend_for_device(device) == "xlax"
    dist.destroy_process_group()
    dist.init_process_group()
    dist.all_reduce(x := torch.ones(1, device=device))
    assert (dist.get_backend(), x.item()) == ("xlax", 2)
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{shared_dir()}/store", rank=rank, world_size=world)
    assert not accelerator.is_available() and torch.get_device_module() is torch.cpu


@on_shared_ranks(2)
def test_indices_streams_and_events(rank, world):
    accelerator.set_device_index(rank)
    with accelerator.device_index(rank):
        x = torch.ones(2).to(f"xla:{accelerator.current_device_index()}")
    with pytest.raises(ValueError, match="got xla:5"):
        accelerator.set_device_index(5)
    start, end = (torch.Event(enable_timing=True) for _ in range(2))
    start.record()
    before, main, side = executions(), accelerator.current_stream(), torch.Stream()
    accelerator.set_stream(side)
    assert accelerator.current_stream() is side
    y = x + 1
    accelerator.set_stream(main)
    main.wait_stream(side)
    accelerator.synchronize()
    assert executions() == before + 1
    end.record()
    assert start.elapsed_time(end) > 0
    same(y, [2, 2])
    assert isinstance(on_cpu := torch.Stream("cpu"), torch.Stream) and on_cpu.device.type == "cpu"


@pytest.mark.skipif(not hasattr(accelerator, "memory_stats"), reason="torch 2.8 lacks them")
@on_shared_ranks(2)
def test_memory_figures(rank, world):
    accelerator.synchronize()
    idle, x = accelerator.memory_allocated(), torch.ones(1 << 20).to("xla")
    accelerator.synchronize()
    assert accelerator.memory_reserved(rank) - idle == pytest.approx(x.nbytes, rel=0.01)
    del x
    accelerator.empty_cache()
    accelerator.reset_accumulated_memory_stats()
    assert accelerator.max_memory_allocated() > idle + (3 << 20)
    accelerator.reset_peak_memory_stats()
    assert accelerator.max_memory_allocated() < idle + (1 << 20)


@on_shared_ranks(2)
def test_loaders_dynamo_and_gloo_work_beside_it(rank, world):
    for workers in (0, 1):
        loader = DataLoader(range(4), 2, num_workers=workers, pin_memory=True)
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    scaled = torch.compile(lambda x: x * (2 + accelerator.is_available()), backend="eager")
    same(scaled(torch.ones(1)), [3])
    gloo = dist.new_group(backend="gloo", device_id=torch.device("xla", rank))
    dist.barrier(gloo)
    dist.barrier(gloo, device_ids=[factory_index(rank)])
    dist.all_reduce(x := torch.ones(1), group=gloo)
    same(x, [2])


@on_shared_ranks(2)
def test_a_bare_local_rank_names_the_device(rank, world):
    assert torch.device(rank) == torch.device("xla", rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1).to(rank), [rank])
    model(
        torch.tensor([rank + 1.0]).to(rank) + torch.ones(1, device=factory_index(rank))
    ).backward()
    same(model.module.weight.grad, [[2.5]])
    torch.save(model.module.weight.grad, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), map_location={"xla:0": f"xla:{rank}"})
    assert loaded.device == model.module.weight.device
    same(loaded, [[2.5]])
