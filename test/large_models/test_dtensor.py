"""DTensor on XLA, against the same operators on whole CPU tensors."""

import copy
import io
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
import torch_xla
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication, register_sharding
from torch.utils.checkpoint import checkpoint

from torch_xla_ext import fused

from harness import on_shared_ranks, same
from parallel_helpers import close, mesh_of, whole

PLACEMENTS = Shard(0), Shard(1), Replicate()


def values(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rows(tensor, placement=PLACEMENTS[0]):
    return distribute_tensor(
        tensor.detach().requires_grad_(tensor.requires_grad), mesh_of(), [placement]
    )


@pytest.mark.quick
@pytest.mark.parametrize("shape", [(4, 6), (5, 3), (1, 3)], ids=["even", "uneven", "empty"])
@on_shared_ranks(2)
def test_every_placement_becomes_every_other(rank, world, shape):
    full = values(*shape)
    for source, target in itertools.permutations(PLACEMENTS, 2):
        x = rows(full + rank, source)  # The values of rank 0 count.
        with fused():
            moved = x.redistribute(placements=[target]) * 2
        part = [*full.chunk(2, target.dim), full[:0]][rank] if target.is_shard() else full
        same(moved.to_local(), part * 2)
    for target in PLACEMENTS:
        sums = DTensor.from_local((full * (rank + 1)).to("xla"), mesh_of(), [Partial()])
        close(sums.redistribute(placements=[target]), 3 * full)


WITH_PLAIN_OPERANDS = {
    "product": lambda x, s: x * s,
    "reversed": lambda x, s: s / (x.exp() + 1),
    "in place": lambda x, s: (x * 1).mul_(s).add_(2),
    "made inside an operator": lambda x, s: torch.where(x > 0, x, 0.5),
    "made in backward": lambda x, s: x.clamp(-0.5, 0.5),
    "three operands": lambda x, s: torch.addcmul(x, x, s),
    "mean": lambda x, s: x.mean() / s,
    "views": lambda x, s: x.t().unsqueeze(0)[:, 1:].transpose(1, 2).reshape(4, -1) + s,
}


@pytest.mark.parametrize("name", WITH_PLAIN_OPERANDS)
@on_shared_ranks(2)
def test_a_plain_operand_leaves_a_dtensor_in_both_passes(rank, world, name):
    full, function = values(4, 3).requires_grad_(), WITH_PLAIN_OPERANDS[name]
    x = rows(full)
    ours, expected = function(x, torch.tensor(3.0).to("xla")), function(full, torch.tensor(3.0))
    for result in (ours, expected):
        result.square().sum().backward()
    assert type(ours) is type(x.grad) is DTensor
    close(ours, expected)
    close(x.grad, full.grad)


@on_shared_ranks(2)
def test_a_plain_tensor_is_refused_unless_it_is_taken_as_replicated(rank, world):
    x, bias = rows(values(4, 3)), values(3).to("xla")
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        x + bias
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        F.layer_norm(x, (3,), bias)
    with implicit_replication():
        close(
            torch.cat([x + bias, bias[None]]),
            torch.cat([values(4, 3) + values(3), values(3)[None]]),
        )


@on_shared_ranks(2)
def test_an_operator_with_a_rule_of_the_users_takes_a_plain_operand(rank, world):
    x = rows(values(4, 3))

    @register_sharding(torch.ops.aten.fmax.default)
    def rule(x, floor):
        return [([Shard(0)], [Shard(0), Replicate()])]

    close(x.fmax(torch.tensor(0.25).to("xla")), values(4, 3).clamp(min=0.25))


@on_shared_ranks(2)
def test_writes_reach_views_and_bases_across_steps(rank, world):
    full = values(4, 6)
    x = rows(full)
    view, local = x.view(4, 2, 3), x.to_local()
    torch_xla.sync()
    view.mul_(2)
    torch_xla.sync()
    local.add_(1)
    same(whole(x), full * 2 + 1)
    same(whole(view), (full * 2 + 1).view(4, 2, 3))


@on_shared_ranks(2)
def test_a_dtensor_is_copied_saved_and_moved(rank, world):
    full = values(3, 2)
    x = rows(full)
    torch.save(x, saved := io.BytesIO())
    loaded = torch.load(io.BytesIO(saved.getvalue()), weights_only=False)
    for other in (copy.deepcopy(x), loaded, x.cpu().to("xla"), x.double().float()):
        assert type(other) is DTensor and other.is_xla
        same(whole(other.t()), full.t())
    same(x.new_tensor([1.0]), [1])
    assert "Shard(dim=0)" in repr(x) and torch.equal(x, loaded)


def everyones(x):
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, x.to_local().tolist())
    return found


@pytest.mark.parametrize("placement", [Shard(0), Replicate()], ids=str)
@on_shared_ranks(2)
def test_replicas_draw_the_same_values_and_shards_do_not(rank, world, placement):
    def draws():
        torch.manual_seed(5)
        if rank == 0:  # Neither may disturb what the ranks share.
            torch.rand(1, device="xla")
            torch_xla.sync()
        x = dtensor.ones(2, 32, device_mesh=mesh_of(), placements=[placement])
        made = [
            *(x.clone().normal_(), x.clone().uniform_(), F.dropout(x), torch.rand_like(x)),
            dtensor.randn(2, 32, device_mesh=mesh_of(), placements=[placement]),
            x.clone().normal_(generator=torch.Generator().manual_seed(1)),
            x.clone().normal_(),
        ]
        return [everyones(each) for each in made]

    first = draws()
    assert all((mine == theirs) == placement.is_replicate() for mine, theirs in first)
    assert first[0] != first[-1] and draws() == first


@on_shared_ranks(2)
def test_checkpointing_repeats_a_dtensors_dropout(rank, world):
    x = rows(torch.ones(4, 8, requires_grad=True))
    y = checkpoint(lambda x: F.dropout(x).square(), x, use_reentrant=False)
    y.sum().backward()
    same(whole(x.grad), 2 * whole(y))
    assert set(whole(y).flatten().tolist()) == {0, 4}


@pytest.mark.parametrize(
    ("placement", "heads", "mask"),
    [
        (Shard(1), (4, 4), (3, 3)),
        (Shard(1), (4, 2), (2, 4, 3, 3)),
        (Shard(1), (4, 1), None),
        (Shard(1), (6, 3), None),
        (Shard(1), (3, 3), (2, 1, 3, 3)),
        (Shard(0), (2, 2), (2, 1, 3, 3)),
        (Shard(2), (2, 2), None),
    ],
    ids=str,
)
@on_shared_ranks(2)
def test_attention(rank, world, placement, heads, mask):
    inputs = [values(2, heads[0], 3, 4), values(2, heads[1], 3, 4) + 1, values(2, heads[1], 3, 5)]
    inputs = [x.requires_grad_() for x in inputs + ([values(*mask)] if mask else [])]
    ours = [rows(x, placement) for x in inputs[:3]] + [rows(x, Replicate()) for x in inputs[3:]]
    results = [
        F.scaled_dot_product_attention(*each, is_causal=not mask, enable_gqa=True)
        for each in (ours, inputs)
    ]
    for result in results:
        result.square().sum().backward()
    close(*results)
    for x, expected in zip(ours, inputs, strict=True):
        close(x.grad, expected.grad, 1e-4)


@pytest.mark.parametrize("length", [3, 1])
@pytest.mark.parametrize("placement", PLACEMENTS, ids=str)
@on_shared_ranks(2)
def test_layer_norm(rank, world, placement, length):
    inputs = [x.requires_grad_() for x in (values(length, 4), values(4), values(4) + 1)]
    ours = [rows(inputs[0], placement), *(rows(x, Replicate()) for x in inputs[1:])]
    results = [F.layer_norm(x, (4,), *rest) for x, *rest in (ours, inputs)]
    for result in results:
        result.square().sum().backward()
    for x, expected in zip(ours, inputs, strict=True):
        close(x.grad, expected.grad, 1e-4)


@pytest.mark.parametrize("norm", [2, float("inf")])
@on_shared_ranks(2)
def test_clipping_uses_the_norm_of_the_whole(rank, world, norm):
    twins = [torch.nn.Parameter(values(*shape)) for shape in ((3, 2), (2, 4))]
    ours = [torch.nn.Parameter(rows(x, p)) for x, p in zip(twins, PLACEMENTS, strict=False)]
    for x in ours + twins:
        x.grad = x.detach() * 2
    close(*(torch.nn.utils.clip_grad_norm_(each, 0.5, norm) for each in (ours, twins)))
    for each in (ours, twins):
        total = torch.nn.utils.get_total_norm([x.grad for x in each], norm, foreach=True)
        torch.nn.utils.clip_grads_with_norm_(each, 0.25, total, foreach=True)
    for x, twin in zip(ours, twins, strict=True):
        close(x.grad, twin.grad)


@on_shared_ranks(2)
def test_a_functional_result_is_an_ordinary_tensor(rank, world):
    total = funcol.all_reduce(values(2, 3).to("xla"), "sum", dist.group.WORLD)
    assert type(total) is torch.Tensor
    total[0].add_(1)
    same(total.t(), (2 * values(2, 3) + torch.tensor([[1], [0]])).t())


@on_shared_ranks(2)
def test_the_autograd_forms_of_functional_collectives(rank, world):
    def on_gloo(y, receive, send, group):
        return differentiable.all_to_all_single(
            y.new_empty(sum(receive), 4), y, receive, send, group
        )

    def run(device, group, exchange):
        x = (values(4, 2) + rank).to(device).requires_grad_()
        y = funcol.all_gather_tensor_autograd(x, 1, group) * (rank + 1)
        send, receive = [[1, 3], [4, 0]][rank], [[1, 4], [3, 0]][rank]
        y = exchange(y, receive, send, group).sin()
        y = funcol.reduce_scatter_tensor_autograd(y.sum(0), "sum", 0, group)
        y.square().sum().backward()
        return y.tolist(), x.grad.tolist()

    torch.testing.assert_close(
        run("xla", dist.group.WORLD, funcol.all_to_all_single_autograd),
        run("cpu", dist.new_group(backend="gloo"), on_gloo),
        rtol=1e-5,
        atol=1e-5,
    )


def updated(x, y):
    x.mul_(0.9).add_(y, alpha=2).lerp_(y, 0.25).addcmul_(y, y, value=0.5).div_(3)
    return x.addcdiv_(y, (y * y / 2 + 1).add_(1), value=-0.1) + y


@pytest.mark.parametrize("shape", [(4, 6), (1, 3)], ids=["even", "uneven"])
@on_shared_ranks(2)
def test_an_optimizers_arithmetic(rank, world, shape):
    full, other = values(*shape), values(*shape).flip(1)
    for first, second in itertools.product(PLACEMENTS[:2], PLACEMENTS):
        x, y, expected = rows(full, first), rows(other, second), full.clone()
        view = x.view(shape)
        with torch.no_grad():
            close(updated(x, y), updated(expected, other))
        close(view, expected)


@on_shared_ranks(2)
def test_arithmetic_without_gradients_keeps_dtensors_rules(rank, world):
    weight, counts = rows(values(4, 6).requires_grad_()), rows(torch.arange(4))
    partial = DTensor.from_local(torch.ones(2).to("xla"), mesh_of(), [Partial()])
    loss = weight.square().sum()
    with torch.no_grad():
        close(partial * partial, torch.full((2,), 4.0))
        assert (counts / 2).dtype == (counts / 2)._spec.tensor_meta.dtype == torch.float32
        weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
