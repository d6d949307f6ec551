"""Prepared models on XLA, against DistributedDataParallel over Gloo on the CPU."""

import copy
import importlib
import math

import pytest
import torch
import torch.distributed as dist
import torch_xla
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

from harness import compiles, executions, on_shared_ranks, same


def start(**options):
    importlib.import_module("torch_xla_ext.accelerate")
    return Accelerator(**options)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


class Experts(nn.Module):
    """Each rank uses a different expert of one shape, and none uses the last."""

    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.norm = nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)
        self.experts = nn.ModuleList(nn.Linear(2, 2) for _ in range(3))
        self.last = nn.Linear(2, 2, bias=False)
        self.last.weight = self.first.weight

    def forward(self, rows, rank):
        return self.last(self.experts[rank](self.norm(self.first(rows))))


def inputs(rank):
    return torch.randn(4, 2, generator=torch.Generator().manual_seed(rank)) + rank


def train(model, optimizer, rank, style, clip):
    rows = inputs(rank).to(next(model.parameters()).device)

    def closure():
        model.zero_grad()
        loss = model(rows, rank).square().mean()
        loss.backward()
        if style == "clip":
            clip(model.parameters(), 0.1)
        if style != "plain" and rank == 0:
            assert loss.item() > 0  # A read on one rank must not hang.
        return loss

    for _ in range(2):
        if style == "plain":
            closure()
            optimizer.step()
        elif style == "keyword":
            optimizer.step(closure=closure)
        else:
            optimizer.step(closure)
        torch_xla.sync()
    with torch.no_grad():
        # torch_xla tracks the biased variance, in one process too.
        getattr(model, "module", model).norm.running_var.fill_(1)
        output = model.eval()(rows, 0)
    return output, list(model.parameters()), list(model.buffers())


def sgd(parameters):
    # The decay shows whether a parameter that no rank has used was given a gradient.
    return torch.optim.SGD(parameters, lr=0.1, weight_decay=0.1)


def train_beside_ddp(
    accelerator, style, prepare_optimizer, share=slice(None), ignore=(), **options
):
    rank, gloo = dist.get_rank(), dist.new_group(backend="gloo")
    model = Experts(rank)
    model._ddp_params_and_buffers_to_ignore = ignore
    twin = DistributedDataParallel(
        copy.deepcopy(model), process_group=gloo, find_unused_parameters=True, **options
    )
    optimizer = sgd(list(twin.parameters())[share])
    expected = train(twin, optimizer, rank, style, nn.utils.clip_grad_norm_)

    optimizer = sgd(list(model.parameters())[share])  # Made before the model moves.
    model = accelerator.prepare(model)
    if prepare_optimizer:
        optimizer = accelerator.prepare(optimizer)
    close(train(model, optimizer, rank, style, accelerator.clip_grad_norm_), expected)
    assert model.last.weight is model.first.weight and model.first.weight.is_xla
    return model, optimizer


@pytest.mark.parametrize(
    ("style", "prepare_optimizer"),
    [("closure", False), ("keyword", False), ("clip", True), ("closure", True), ("plain", True)],
)
@on_shared_ranks(backend=None, by_ordinal=True)
def test_training_equals_ddp(rank, world, style, prepare_optimizer):
    train_beside_ddp(start(), style, prepare_optimizer)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_ranks_may_optimize_different_parameters(rank, world):
    train_beside_ddp(start(), "plain", False, share=slice(rank, 8, 2))


@on_shared_ranks(backend=None, by_ordinal=True)
def test_what_ddp_is_told_to_ignore_is_ignored(rank, world):
    train_beside_ddp(start(), "plain", True, ignore=["norm.bias", "norm.running_mean"])


@on_shared_ranks(backend=None, by_ordinal=True)
def test_broadcast_buffers_can_be_turned_off(rank, world):
    accelerator = start(kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False)])
    train_beside_ddp(accelerator, "plain", True, broadcast_buffers=False)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_the_buffers_and_the_average_join_the_steps_one_program(rank, world):
    model, optimizer = train_beside_ddp(start(), "plain", True)
    for _ in range(3):
        before = compiles(), executions()
        model.zero_grad()
        model.train()(inputs(rank).to("xla"), rank).square().mean().backward()
        optimizer.step()
        torch_xla.sync()
    assert (compiles(), executions()) == (before[0], before[1] + 1)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_one_rank_can_evaluate_alone(rank, world):
    model, optimizer = train_beside_ddp(start(), "plain", True)
    model.train()(inputs(rank).to("xla"), rank).square().mean().backward()
    optimizer.step()
    torch_xla.sync()
    if rank == 0:
        with torch.no_grad():
            assert model.eval()(inputs(0).to("xla"), 0).isfinite().all().item()


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_graph_outlives_a_step_that_updates_other_layers(rank, world):
    model, _ = train_beside_ddp(start(), "plain", True)
    hidden = model.train().norm(inputs(rank).to("xla"))
    sgd(model.experts[2].parameters()).step()
    hidden.sum().backward()


@on_shared_ranks(backend=None, by_ordinal=True)
def test_clipping_different_parameters_on_each_rank_is_refused(rank, world):
    accelerator = start()
    model, _ = train_beside_ddp(accelerator, "plain", True)
    model.train()
    model.zero_grad()
    model(inputs(rank).to("xla"), rank).sum().backward()
    with pytest.raises(ValueError, match="only some ranks passed 4 of them"):
        accelerator.clip_grad_norm_([p for p in model.parameters() if p.grad is not None], 1)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_prepare_keeps_the_parameter_objects(rank, world):
    accelerator = start()
    model, calls = Experts(0), []
    weight, held = model.first.weight, model.norm.weight.view(2)
    weight.label = "tied"
    weight.register_hook(lambda gradient: calls.append(gradient.device))
    model.experts[0].bias = model.norm.weight  # The view keeps this one from being reused.
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    assert model.first.weight is model.last.weight is weight and weight.label == "tied"
    assert model.experts[0].bias is model.norm.weight and model.norm.weight.is_xla and held.is_cpu
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, model.parameters()))
    weight.sum().backward()
    assert calls == [accelerator.device]
    assert start().prepare(nn.Sequential(model.first))[0].weight is weight  # It has moved already.


@pytest.mark.parametrize(("prepare_model", "norm_type"), [(True, 2), (False, math.inf)])
@on_shared_ranks(backend=None, env={"MULTICPU_STRICT": 0})  # torch_xla's FSDP traces its rank.
def test_training_with_fsdp_shards_equals_one_process(rank, world, prepare_model, norm_type):
    def network(seed):
        torch.manual_seed(0)
        first = nn.Linear(2, 4)
        torch.manual_seed(seed)
        return nn.Sequential(first, nn.Linear(4, 1))

    accelerator = start()
    # Only the first layer is sharded. Trainer prepares just the optimizer of such a model.
    whole = network(0)
    whole(torch.cat([inputs(0), inputs(1)])).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1, norm_type)
    sgd(whole.parameters()).step()

    model = network(rank if prepare_model else 0).to("xla")
    model[0] = XlaFullyShardedDataParallel(model[0])
    if prepare_model:
        model = accelerator.prepare(model)
    optimizer = accelerator.prepare(sgd(model.parameters()))
    accelerator.backward(model(inputs(rank).to("xla")).square().mean())
    close(accelerator.clip_grad_norm_(model.parameters(), 0.1, norm_type), norm)
    optimizer.step()
    torch_xla.sync()
    for shard, expected in zip(model[0].parameters(), whole[0].parameters(), strict=True):
        close(accelerator.gather(shard).flatten()[: expected.numel()], expected.flatten())
    close(list(model[1].parameters()), list(whole[1].parameters()))


def sharded_over_one_rank():
    return XlaFullyShardedDataParallel(
        nn.Linear(2, 2).to("xla"),
        sharding_groups=[[0], [1]],
        sharding_rank=0,
        sharding_world_size=1,
    )


@on_shared_ranks(backend=None, by_ordinal=True)
def test_prepare_leaves_fsdp_shards_alone(rank, world):
    accelerator, layer = start(), sharded_over_one_rank()
    shard = next(layer.parameters()).detach().cpu()
    same(next(accelerator.prepare(layer).parameters()), shard)


@pytest.mark.parametrize(("prepare_model", "norm_type"), [(True, 2), (False, 2), (False, math.inf)])
@on_shared_ranks(4, backend=None, env={"MULTICPU_STRICT": 0})
def test_each_sharding_group_clips_by_the_norm_of_its_model(rank, world, prepare_model, norm_type):
    accelerator, groups = start(), [[0, 2], [1, 3]]
    torch.manual_seed(0)
    whole, layer = nn.Linear(2, 4), nn.Linear(2, 4)
    layer.load_state_dict(whole.state_dict())
    whole(torch.cat([inputs(peer) for peer in groups[rank % 2]])).square().mean().backward()
    norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1, norm_type)

    layer = XlaFullyShardedDataParallel(
        layer.to("xla"), sharding_groups=groups, sharding_rank=rank // 2, sharding_world_size=2
    )
    layer = accelerator.prepare(layer) if prepare_model else layer
    accelerator.backward(layer(inputs(rank).to("xla")).square().mean())
    torch_xla.sync()
    close(accelerator.clip_grad_norm_(layer.parameters(), 0.1, norm_type), norm)
    for shard, expected in zip(layer.parameters(), whole.parameters(), strict=True):
        flat = torch.cat([expected.grad.flatten(), torch.zeros(2 * shard.numel())])
        close(shard.grad.flatten(), flat.split(shard.numel())[rank // 2])
