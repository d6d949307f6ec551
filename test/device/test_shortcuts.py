"""Usual calls stay out of Python, and the calls at the edges of "usual" give the CPU's values."""

import copy
import itertools
import sys

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import inf, nan, nn, tensor
from torch.utils._pytree import tree_map_only

from torch_xla_ext.patching import kernels

from harness import compiles, on_shared_ranks

alone = on_shared_ranks(1, backend=None)
aten = torch.ops.aten
VALUES = [0.0, -1.0, 0.3, 3e38, 1e-3, inf, -inf, nan]


def kernels_entered(function):
    entered = []

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename == kernels.__file__:
            entered.append(frame.f_locals["replacement"])

    sys.setprofile(note)
    try:
        with torch.autograd.set_multithreading_enabled(False):
            function()
    finally:
        sys.setprofile(None)
    return entered


def agrees(function, *args, **tolerances):
    moved = [x.to("xla") if isinstance(x, torch.Tensor) else x for x in args]
    got = tree_map_only(torch.Tensor, torch.Tensor.cpu, function(*moved))
    torch.testing.assert_close(got, function(*args), equal_nan=True, **tolerances)


@pytest.mark.quick
@alone
def test_a_usual_step_enters_python_only_for_its_norm(rank, world):
    model = nn.Sequential(nn.Linear(4, 4), nn.SiLU(), nn.LayerNorm(4), nn.Softmax(-1)).to("xla")
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.ones(2, 4).to("xla")

    def step():
        ((model(batch)[:, :2] - 0.5).pow(2).sum(1) / 3).mean().backward()
        optimizer.step()

    step()
    assert len(kernels_entered(step)) == 2
    assert len(kernels_entered(lambda: batch.long().exp())) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
@alone
def test_arithmetic_with_each_kind_of_second_operand(rank, world, dtype):
    numbers = [0, 1, 6, -3, 2**40, 0.1, 1e39, 1e-50, inf, nan]
    on_cpu = [tensor(3), tensor(0.3), tensor(1e-50, dtype=torch.float64)]

    def results(x):
        functions = torch.add, torch.sub, torch.div
        pairs = itertools.product(functions, [*numbers, *on_cpu, x.flip(0), x[2], x[2].double()])
        return torch.stack([function(x, y) for function, y in pairs] + [aten.div.Scalar(x, 1e39)])

    agrees(results, tensor([0.0, -1.0, 0.3, 300.0, inf, nan], dtype=dtype))


@alone
def test_comparisons_on_both_sides_of_the_shortcut(rank, world):
    def results(x, longs):
        pairs = [(x, x[:, None]), (x, 0.3), *((longs, y) for y in (6, -1, 2**53 + 1, 5.5, True))]
        names = "eq", "ne", "lt", "le", "gt", "ge"
        return [getattr(torch, name)(*pair) for name in names for pair in pairs], x.isneginf()

    agrees(results, tensor(VALUES), tensor([6, 5, -1, 2**53, 2**53 + 1]))


@alone
def test_sums_on_both_sides_of_the_shortcut(rank, world):
    def results(x):
        calls = itertools.product([x, x[0, 0]], [None, (), 0, -1], [None, torch.float64])
        return [f(y, dim, dtype=to) for y, dim, to in calls for f in (torch.sum, torch.mean)]

    agrees(results, torch.arange(6.0).view(2, 3))


@alone
def test_dropout_draws_the_same_mask_for_each_dtype(rank, world):
    masks = []
    for dtype in (torch.float32, torch.bfloat16):
        torch.manual_seed(0)
        masks.append(torch.ones(999, dtype=dtype).to("xla").bernoulli(0.3).float().cpu())
    assert torch.equal(*masks) and 250 < masks[0].sum() < 350


@alone
def test_a_norm_is_one_node_whose_numbers_are_operands(rank, world):
    twin = nn.BatchNorm1d(3, momentum=None)  # Its momentum is then 1 / the count of batches.
    layer, counts = copy.deepcopy(twin).to("xla"), []
    for step in range(4):
        x = torch.arange(6.0).view(2, 3) ** 2 + step
        layer.eps = twin.eps = 0.11 * (step + 1)
        result = layer(x.to("xla"))
        assert "aten::mul" not in torch_xla._XLAC._get_xla_tensors_text([result])
        torch_xla.sync()
        counts.append(compiles())
        torch.testing.assert_close(result.cpu(), twin(x))
        torch.testing.assert_close(layer.running_var.cpu(), twin.running_var)
    assert counts[-1] == counts[-2]


@pytest.mark.parametrize("shape", [(0, 4), (4,), (2, 3, 4)])
@alone
def test_a_norm_of_any_shape_keeps_float64(rank, world, shape):
    def results(x, weight):
        result = F.layer_norm(x.requires_grad_(), [4], weight.requires_grad_(), eps=0.1)
        return result.detach(), torch.autograd.grad(result.square().sum(), (x, weight))

    x = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    agrees(results, x, torch.arange(4.0).double() / 3, rtol=1e-12, atol=1e-12)


@alone
def test_a_norm_refuses_integers(rank, world):
    with pytest.raises(RuntimeError, match="floating point"):
        F.layer_norm(torch.ones(2, 4, dtype=torch.int64).to("xla"), [4])


@alone
def test_a_norm_takes_a_tensor_that_holds_another_type(rank, world):
    x, weight = torch.arange(8.0).view(2, 4), torch.eye(4)
    product = x.bfloat16().to("xla") @ weight.to("xla")  # torch_xla allows it, and keeps float32.
    result = F.layer_norm(product, [4]).cpu()
    torch.testing.assert_close(result, F.layer_norm(x.to(result.dtype), [4]))
