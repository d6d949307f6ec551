"""Real users of torch.distributed, each against one process or against Gloo."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.distributed.nn.functional as dist_fn
import torch_xla
import torchmetrics
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

from torch_xla_ext import fused

from harness import compiles, executions, on_ranks, on_shared_ranks, run_ranks, same, shared_dir

DATA = torch.randn(5, 8, 4, generator=torch.Generator().manual_seed(1))


def model(seed=0):
    torch.manual_seed(seed)
    layers = [
        torch.nn.Linear(4, 64),
        torch.nn.Tanh(),
        torch.nn.Linear(64, 64),
        torch.nn.Linear(64, 1),
    ]
    return torch.nn.Sequential(*layers)


def weights(net):
    return torch.cat([p.detach().cpu().flatten() for p in net.parameters()])


def train_step(net, optimizer, batch):
    optimizer.zero_grad()
    net(batch).square().mean().backward()
    optimizer.step()


def one_process(make_optimizer):
    net = model()
    optimizer = make_optimizer(net.parameters())
    for batch in DATA:
        train_step(net, optimizer, batch)
    return net, optimizer


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


@pytest.mark.parametrize(
    ("mode", "settings", "per_step"),
    [
        ("plain", {}, 2),
        ("plain", {"gradient_as_bucket_view": True}, 2),
        ("fused", {}, 1),
        ("compiled", {}, 1),
        ("hook", {}, 2),
        ("plain", {"find_unused_parameters": True}, None),
    ],
)
@on_ranks(2)
def test_ddp(rank, world, mode, settings, per_step):
    net = DistributedDataParallel(model(seed=rank).to("xla"), bucket_cap_mb=0.001, **settings)
    if mode == "hook":
        net.register_comm_hook(None, default_hooks.allreduce_hook)
    optimizer, counts = sgd(net.parameters()), []
    step = torch_xla.compile(train_step) if mode == "compiled" else train_step
    for batch in DATA:
        with fused() if mode == "fused" else contextlib.nullcontext():
            step(net, optimizer, batch[rank::world].to("xla"))
        torch_xla.sync()
        counts.append((compiles(), executions()))
    torch.testing.assert_close(weights(net), weights(one_process(sgd)[0]))
    assert counts[-1][0] == counts[-2][0]
    assert per_step in (None, counts[-1][1] - counts[-2][1])


def _uneven(rank, device):
    net = torch.nn.Sequential(model(), torch.nn.BatchNorm1d(1))
    net = DistributedDataParallel(net.to(device), bucket_cap_mb=0.001)
    optimizer = sgd(net.parameters())
    with net.join():
        for batch in DATA[: 2 + 2 * rank]:
            train_step(net, optimizer, batch[rank::2].to(device))
            if rank == 1:  # Reads a gradient alone.
                assert net.module[1].weight.grad.abs().item() > 0
            if device == "xla":
                torch_xla.sync()
    return weights(net)


def test_ddp_with_buffers_and_uneven_inputs():
    expected = run_ranks(lambda rank, _: _uneven(rank, "cpu"), backend="gloo")
    torch.testing.assert_close(
        run_ranks(lambda rank, _: _uneven(rank, "xla")), expected, rtol=1e-3, atol=1e-4
    )


@on_ranks(2)
def test_zero_redundancy_optimizer(rank, world):
    net = DistributedDataParallel(model().to("xla"))
    optimizer = ZeroRedundancyOptimizer(net.parameters(), torch.optim.SGD, lr=0.1, momentum=0.5)
    for batch in DATA:
        train_step(net, optimizer, batch[rank::world].to("xla"))
        torch_xla.sync()
    optimizer.consolidate_state_dict(to=1)
    plain_net, plain_optimizer = one_process(sgd)
    torch.testing.assert_close(weights(net), weights(plain_net))
    if rank == 1:
        ours, theirs = optimizer.state_dict()["state"], plain_optimizer.state_dict()["state"]
        torch.testing.assert_close(ours, theirs, check_device=False)


@pytest.mark.quick
@on_shared_ranks(2)
def test_distributed_checkpoint(rank, world):
    folder = shared_dir()
    net = model().to("xla")
    dcp.save(
        {"net": net, f"own{rank}": torch.full((3,), rank + 1.0).to("xla")},
        checkpoint_id=folder / "a",
    )
    state = {"net": model(seed=5).to("xla"), f"own{1 - rank}": torch.zeros(3).to("xla")}
    dcp.load(state, checkpoint_id=folder / "a")
    same(weights(state["net"]), weights(model()))
    same(state[f"own{1 - rank}"], [2 - rank] * 3)


@pytest.mark.quick
@on_shared_ranks(2)
def test_training_goes_on_in_the_same_group_during_an_async_save(rank, world):
    folder = shared_dir()
    saving = dcp.async_save(
        {f"own{rank}": torch.full((9,), rank + 5.0)}, checkpoint_id=folder / "b"
    )
    for _ in range(20):
        x = torch.ones(1).to("xla")
        dist.all_reduce(x)
        same(x, [2])
    saving.result()
    state = {f"own{1 - rank}": torch.zeros(9)}
    dcp.load(state, checkpoint_id=folder / "b")
    same(state[f"own{1 - rank}"], [6 - rank] * 9)


def _gradients(rank, device):
    def new(*shape):
        return torch.zeros(shape).to(device)

    functions = [
        lambda x: dist_fn.all_reduce(x),
        lambda x: dist_fn.broadcast(x, 1),
        lambda x: dist_fn.reduce(x, 0) * (rank == 0),
        lambda x: torch.cat(dist_fn.all_gather(x)),
        lambda x: torch.cat(dist_fn.gather(x, 1)),
        lambda x: dist_fn.scatter([x, 2 * x], 0),
        lambda x: torch.cat(dist_fn.all_to_all([new(2), new(2)], [x, 3 * x])),
        lambda x: dist_fn.all_to_all_single(new(2), x),
    ]
    results = []
    for function in functions:
        x = torch.tensor([1.0 + rank, 5.0 - rank]).to(device).requires_grad_()
        y = function(x)
        (y * (torch.arange(len(y)) + 1.0 + rank).to(device)).sum().backward()
        results.append((y.detach().cpu(), x.grad.cpu()))
    return results


def test_differentiable_collectives():
    expected = run_ranks(lambda rank, _: _gradients(rank, "cpu"), backend="gloo")
    torch.testing.assert_close(run_ranks(lambda rank, _: _gradients(rank, "xla")), expected)


@on_ranks(4)
def test_a_mesh_of_groups(rank, world):
    mesh = init_device_mesh("xla", (2, 2), mesh_dim_names=("data", "model"))
    assert mesh.get_coordinate() == [rank // 2, rank % 2]
    x = torch.tensor([10.0**rank]).to("xla")
    with fused():
        dist.all_reduce(x, group=mesh.get_group("model"))
        row = x.clone()
        dist.all_reduce(x, group=mesh["data"].get_group())
    same(torch.cat([row, x]), [[11, 1100][rank // 2], 1111])


@on_ranks(2)
def test_torchmetrics(rank, world):
    generator = torch.Generator().manual_seed(0)
    scores, labels = (
        torch.rand(11, generator=generator),
        torch.randint(2, (11,), generator=generator),
    )
    for make in (
        torchmetrics.classification.BinaryAccuracy,
        torchmetrics.classification.BinaryAUROC,
    ):
        expected = make(sync_on_compute=False)(scores, labels)
        metric = make().to("xla")
        metric.update(scores[rank::world].to("xla"), labels[rank::world].to("xla"))
        torch.testing.assert_close(metric.compute().cpu(), expected)
