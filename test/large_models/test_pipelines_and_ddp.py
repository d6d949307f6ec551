"""Pipelines, SyncBatchNorm and PowerSGD, against one CPU process."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

from torch_xla_ext import fused

from harness import compiles, on_shared_ranks
from parallel_helpers import batch, close, mlps, same_weights, sgd, train, train_both


@pytest.mark.parametrize("kind", ["GPipe", "1F1B", "Interleaved1F1B"])
@on_shared_ranks(2)
def test_a_pipeline(rank, world, kind):
    torch.manual_seed(0)
    count = 4 if "Interleaved" in kind else 2
    twin = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(count)))
    mine = copy.deepcopy(twin[rank::world]).to("xla")
    stages = [
        pipelining.PipelineStage(module, rank + i * world, count, torch.device("xla", rank))
        for i, module in enumerate(mine)
    ]
    schedule = getattr(pipelining, f"Schedule{kind}")(
        stages if count > world else stages[0], 4, loss_fn=F.mse_loss
    )
    optimizer, counts = sgd(mine), []
    for step in range(4):
        if rank == 0:
            schedule.step(batch(step).to("xla"))
        else:
            schedule.step(target=batch(step).flip(-1).to("xla"))
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        counts.append(compiles())
    assert counts[-1] == counts[-2]
    train(twin, sgd(twin), range(4), device="cpu")
    same_weights(mine, twin[rank::world])


@pytest.mark.parametrize(
    ("settings", "rows"),
    [({}, 3), ({"momentum": None, "affine": False}, 8), ({"track_running_stats": False}, 4)],
    ids=str,
)
@on_shared_ranks(2)
def test_sync_batch_norm_with_batches_of_any_size(rank, world, settings, rows):
    twin = nn.BatchNorm1d(2, **settings)
    layer = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(twin)).to("xla")
    mine = slice(rows, None) if rank else slice(rows)
    for step in range(2):
        full = (batch(step).view(8, 2, 2) + 100).requires_grad_()
        x = full.detach()[mine].to("xla").requires_grad_()
        ours, expected = layer(x), twin(full)
        for output in (ours, expected):
            output.sin().sum().backward()
        close(ours, expected[mine], 1e-3)
        close(x.grad, full.grad[mine], 1e-3)
    for ours, expected in zip(layer.buffers(), twin.buffers(), strict=True):
        close(ours, expected, 1e-4)
    close(layer.eval()(full.to("xla")), twin.eval()(full), 1e-3)


@on_shared_ranks(2)
def test_sync_batch_norm_in_ddp(rank, world):
    model, twin = (each.insert(2, nn.BatchNorm1d(8)) for each in mlps())
    model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model).to("xla"))
    train_both(model, twin, steps=range(4), part=(rank, world), tolerance=1e-4)


@pytest.mark.slow
@on_shared_ranks(2)
def test_power_sgd_loses_nothing_at_full_rank(rank, world):
    model, twin = mlps()
    model = DistributedDataParallel(model.to("xla"))
    state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2, min_compression_rate=0.1)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    costs = train(model, sgd(model), range(6), part=(rank, world))
    assert costs[-1][0] == 0 and state.total_numel_after_compression
    train(twin, sgd(twin), range(6), device="cpu")
    same_weights(model, twin, 1e-3)


@pytest.mark.parametrize("as_view", [False, True], ids=["copies", "views"])
@pytest.mark.parametrize("region", [contextlib.nullcontext, fused], ids=["default", "fused"])
@on_shared_ranks(2)
def test_ddp_stores_no_bucket_for_each_parameter(rank, world, region, as_view):
    def used():
        torch.xla.synchronize()
        return torch.xla.memory_allocated()

    gc.collect()
    idle, model_bytes = used(), 12 * 64 * 64 * 4
    torch.manual_seed(0)
    twin = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(12)))
    model = DistributedDataParallel(copy.deepcopy(twin).to("xla"), gradient_as_bucket_view=as_view)
    for step in range(3):  # The second one makes new buckets. The third adds to the gradients.
        x = batch(step).repeat(1, 16)
        for each in (model, twin) if step < 2 else ():
            each.zero_grad()
        with region():
            model(x.chunk(world)[rank].to("xla")).sum().backward()
        # The weights, the bucket and its views. Copied gradients take three times their size.
        assert used() - idle < (3.2 if as_view else 6.2) * model_bytes
        (twin(x).sum() / world).backward()
        for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
            close(ours.grad, theirs.grad, 1e-6)
