"""`fully_shard` and tensor parallel train to the weights of one CPU process."""

import contextlib
import copy
import functools

import pytest
import torch
import torch_xla
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    FullyShardedDataParallel,
    MixedPrecisionPolicy,
    fully_shard,
)
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import loss_parallel

from torch_xla_ext import fused

from harness import compile_recorded, executions, on_ranks, on_shared_ranks, run_ranks
from parallel_helpers import (
    adam,
    batch,
    close,
    language_models,
    mesh_of,
    mlps,
    next_token,
    regression,
    same_weights,
    sgd,
    shard,
    split,
    tokens,
    train,
    train_both,
)

REGIONS = {"default": contextlib.nullcontext, "fused": fused, "compiled": None}
OPTIONS = {
    "kept after forward": {"reshard_after_forward": False},
    "root resharded too": {"reshard_after_forward": True},
    "by the last dimension": {"shard_placement_fn": lambda p: Shard(p.dim() - 1)},
}


@pytest.mark.quick
@pytest.mark.parametrize("region", ["default", "fused"])
@pytest.mark.parametrize("hidden", [8, 3, 1], ids=["even", "uneven", "empty"])
@on_shared_ranks(2)
def test_training_with_clipping(rank, world, hidden, region):
    model, twin = mlps(hidden)
    shard(model, mesh_of())
    train_both(model, twin, adam, part=(rank, world), clip=0.1, region=REGIONS[region])


@pytest.mark.parametrize("name", OPTIONS)
@on_shared_ranks(2)
def test_options(rank, world, name):
    model, twin = mlps()
    train_both(shard(model, mesh_of(), **OPTIONS[name]), twin, part=(rank, world))


@pytest.mark.parametrize("hidden", [8, 3])
@on_shared_ranks(2)
def test_a_step_in_torch_xla_compile(rank, world, hidden):
    model, twin = mlps(hidden)
    optimizer = sgd(shard(model, mesh_of()))

    @torch_xla.compile
    def step(x):
        regression(model, x).backward()
        optimizer.step()
        optimizer.zero_grad()

    for i in range(3):
        x, before = batch(i).chunk(world)[rank].to("xla"), executions()
        step(x)
    assert (executions() - before == 1) == (hidden == 8)
    train(twin, sgd(twin), device="cpu")
    same_weights(model, twin)


@pytest.mark.parametrize("reduce_dtype", [torch.float32, torch.float16], ids=str)
@on_shared_ranks(2)
def test_mixed_precision(rank, world, reduce_dtype):
    model, twin = mlps()
    shard(model, mesh_of(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, reduce_dtype))
    seen = []
    model[0].register_forward_pre_hook(lambda module, _: seen.append(module.weight.dtype))
    train_both(model, twin, tolerance=2e-2, part=(rank, world))
    assert set(seen) == {torch.bfloat16}


@on_shared_ranks(2)
def test_a_start_from_the_meta_device(rank, world):
    model, twin = mlps(3)
    shard(model.to("meta"), mesh_of()).to_empty(device="xla")
    model[0].reset_parameters()
    assert len(model[0].weight.full_tensor().cpu().unique()) == 12
    options = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
    states.set_model_state_dict(model, twin.state_dict() if rank == 0 else {}, options=options)
    train_both(model, twin, part=(rank, world))


def accumulated(model, x, switch=None):
    """Two microbatches. The first is reduced only if `switch` is None."""
    first, second = x.chunk(2)
    switch = getattr(model, switch or "", lambda _: None)
    switch(False)
    (regression(model, first) / 2).backward()
    switch(True)
    return regression(model, second) / 2


@pytest.mark.parametrize(
    "switch", [None, "set_requires_gradient_sync", "set_reshard_after_backward"]
)
@on_shared_ranks(2)
def test_accumulation(rank, world, switch):
    model, twin = mlps()
    loss = functools.partial(accumulated, switch=switch)
    train_both(shard(model, mesh_of()), twin, part=(rank, world), loss=loss)


@on_shared_ranks(2)
def test_tied_frozen_and_reused_weights_with_two_forward_passes(rank, world):
    def build(model):
        model[0].bias.requires_grad_(False)
        model.extend([model[0], nn.Tanh(), nn.Linear(8, 4, bias=False)])
        model[6].weight = model[2].weight
        return model

    def loss(model, x):
        with torch.no_grad():
            model(x)
        return regression(model, x) + regression(model, -x)

    model, twin = map(build, mlps())
    for module in (model[0], model[3], model):
        fully_shard(module)
    train_both(model, twin, part=(rank, world), loss=loss)


@pytest.mark.parametrize("inside", [True, False])
@on_shared_ranks(2)
def test_with_activation_checkpointing(rank, world, inside):
    model, twin = language_models()
    block = checkpoint_wrapper(model[1]) if inside else model[1]
    fully_shard(block, mesh=mesh_of())
    model[1] = block if inside else checkpoint_wrapper(block)
    fully_shard(model, mesh=mesh_of())
    train_both(model, twin, part=(rank, world), data=tokens, loss=next_token)


@on_shared_ranks(2)
def test_one_rank_logs_and_inputs_come_from_the_cpu(rank, world):
    def loss(model, x):
        value = model(x).square().mean() + model(x)[:, 0].mean()
        if rank == 0:
            assert abs(value.item()) < 9
        return value

    model, twin = mlps()
    shard(model, mesh_of())
    train(model, sgd(model), part=(rank, world), device="cpu", loss=loss)
    train(twin, sgd(twin), device="cpu", loss=loss)
    same_weights(model, twin)


@on_shared_ranks(2)
def test_only_the_shards_stay_between_forward_and_backward(rank, world):
    def used():
        torch.xla.synchronize()
        return torch.xla.memory_allocated()

    idle, whole_bytes = used(), 8 * 256 * 256 * 4
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8)))
    model[3].requires_grad_(False)
    for module in (*model, model):
        fully_shard(module, mesh=mesh_of())
    assert used() - idle < 0.52 * whole_bytes
    for _ in range(2):
        loss = model(torch.ones(1, 256)).sum()
        assert used() - idle < 0.52 * whole_bytes
        loss.backward()
        assert used() - idle < 1.02 * whole_bytes
        model.zero_grad()


@on_shared_ranks(2)
def test_a_write_to_a_saved_tensor_is_still_caught(rank, world):
    model = nn.Sequential(nn.Linear(4, 4), nn.Sigmoid(), nn.ReLU(inplace=True), nn.Linear(4, 4))
    fully_shard(model, mesh=mesh_of(), reshard_after_forward=True)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        model(batch(0)).sum().backward()


@on_shared_ranks(2)
def test_unshard_and_reshard_by_hand(rank, world):
    model, twin = mlps(3)
    shard(model, mesh_of())
    model[0].unshard(async_op=True).wait()
    assert type(model[0].weight) is nn.Parameter
    close(model[0].weight, twin[0].weight)
    model[0].reshard()
    close(model(batch(0)), twin(batch(0)))


@on_shared_ranks(2)
def test_cpu_offload_is_refused_by_name(rank, world):
    with pytest.raises(NotImplementedError, match="offload_policy=CPUOffloadPolicy"):
        fully_shard(nn.Linear(2, 2), mesh=mesh_of(), offload_policy=CPUOffloadPolicy())


@pytest.mark.parametrize(
    ("vocabulary", "region"), [(12, "default"), pytest.param(11, "fused", marks=pytest.mark.slow)]
)
@on_ranks(2)  # Not shared: torch would reuse a gradient's shape that it cached for the other size.
def test_tensor_parallel(rank, world, vocabulary, region):
    model, twin = language_models(vocabulary)
    with loss_parallel():
        split(model, mesh_of())
        train_both(model, twin, data=tokens, loss=next_token, clip=0.5, region=REGIONS[region])


@pytest.mark.parametrize("region", ["default", "fused"])
@on_shared_ranks(4)
def test_hsdp_with_accumulation(rank, world, region):
    model, twin = mlps()
    shard(model, mesh_of(replicate=2, shard=2))
    loss = functools.partial(accumulated, switch="set_requires_all_reduce")
    train_both(model, twin, part=(rank, world), loss=loss, region=REGIONS[region])


@pytest.mark.parametrize(("hidden", "region"), [(5, "default"), (8, "fused")])
@on_shared_ranks(4)
def test_resharding_to_fewer_ranks(rank, world, hidden, region):
    model, twin = mlps(hidden)
    shard(model, mesh_of(), reshard_after_forward=2)
    train_both(model, twin, part=(rank, world), region=REGIONS[region])


def train_in_two_dimensions(rank, world, region):
    model, twin = language_models()
    mesh = mesh_of(dp=2, tp=2)
    split(model, mesh["tp"])
    for module in (model[1], model):
        fully_shard(module, mesh=mesh["dp"])
    with loss_parallel():
        options = {"data": tokens, "loss": next_token, "clip": 0.5, "region": REGIONS[region]}
        train_both(model, twin, adam, 1e-4, part=(rank // 2, 2), **options)


@pytest.fixture(scope="module", params=["fused", pytest.param("default", marks=pytest.mark.slow)])
def graphs_in_two_dimensions(request, tmp_path_factory):
    """Trains on 4 ranks, compares with one CPU process, and gives the files of rank 0's graphs."""
    folder = tmp_path_factory.mktemp("graphs")
    record = {"XLA_SAVE_TENSORS_FILE": folder / "graphs{rank}", "XLA_SAVE_TENSORS_FMT": "hlo"}
    run_ranks(functools.partial(train_in_two_dimensions, region=request.param), 4, env=record)
    return list(folder.glob("graphs0*"))


@pytest.mark.slow
def test_fsdp_with_tensor_parallel_trains_on_the_device(graphs_in_two_dimensions):
    graphs = "".join(path.read_text() for path in graphs_in_two_dimensions)
    assert " all-gather(" in graphs and " reduce-scatter(" in graphs


@pytest.mark.tpu_compiler
def test_fsdp_with_tensor_parallel_compiles_for_tpus(graphs_in_two_dimensions):
    for topology in ("v5e:2x2", "v6e:2x2"):
        assert compile_recorded(topology, graphs_in_two_dimensions) >= 2


class Recurrent(nn.LSTM):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(torch.stack([x, x.flip(-1)]))[0][-1]


class Slope(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        slope = torch.func.grad(lambda y: (y @ self.weight.T).tanh().sum())(x)
        return super().forward(slope)


@pytest.mark.parametrize("kind", [Recurrent, Slope])
@on_shared_ranks(2)
def test_layers_that_cache_their_weights_or_use_torch_func(rank, world, kind):
    torch.manual_seed(0)
    model = copy.deepcopy(twin := kind())
    fully_shard(model, mesh=mesh_of(), reshard_after_forward=True)
    train_both(model, twin, part=(rank, world))


@on_shared_ranks(2)
def test_version_1_is_refused_by_name(rank, world):
    for device in ("xla", "cpu"):
        with pytest.raises(NotImplementedError, match=r"version 1.*fully_shard"):
            FullyShardedDataParallel(nn.Linear(2, 2).to(device))
