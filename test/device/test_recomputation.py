"""`checkpoint` gives the CPU's results, whatever the function does with its inputs."""

import types

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from harness import executions, on_shared_ranks

alone = on_shared_ranks(1, backend=None)
both_forms = pytest.mark.parametrize("reentrant", [False, True])


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result * 2 if func in (torch.Tensor.sin, torch.Tensor.clone) else result


# Each case gets `checkpoint`, a leaf and a plain tensor, and gives the result to differentiate.
def attribute(call, x, plain):
    plain.scale = 3.0
    return call(lambda a, b: a.sin() * (b * getattr(b, "scale", 1.0)), x, plain)


def attribute_in_a_list(call, x, plain):
    plain.scale = 3.0
    return call(lambda a, more: a.sin() * (more[0] * getattr(more[0], "scale", 1.0)), x, [plain])


def identity(call, x, plain):
    return call(lambda a, b: a.sin() * (b * (5 if b is plain else 1)), x, plain)


def parameter(call, x, plain):
    weight = nn.Parameter(plain)
    return call(lambda a, b: a.sin() * (b * (2 + isinstance(b, nn.Parameter))), x, weight)


def subclass(call, x, plain):
    result = call(lambda a, b: a.cos() * b.sin(), x, plain.as_subclass(Doubling))
    return result.as_subclass(torch.Tensor)


def wrapper_subclass(call, x, plain):
    return call(lambda a, b: a.sin() * (b.a + 3 * b.b), x, TwoTensor(plain, plain + 1))


def two_views(call, x, plain):
    def block(a, more):
        more[0].add_(1)
        return a.sin() * more[1].flatten().clone()

    return call(block, x, [plain[:2], plain.view(2, 2)])


def written_in_place(call, x, plain):
    return call(lambda a, more: a.sin() * more[0].mul_(2).clone(), x, [plain])


def written_by_closure(call, x, plain):
    def block(a, more):
        plain.add_(1)
        return a.sin() * more[0].clone()

    return call(block, x, [plain])


def written_argument(call, x, plain):
    return call(lambda a, b: a.sin() * b.mul_(2).clone(), x, plain)


def written_through_data(call, x, plain):
    def block(a, b):
        b.data.mul_(2)
        return a.sin() * b.clone()

    return call(block, x, plain)


def also_by_closure(call, x, plain):
    return call(lambda a: a.sin() * x, x)


def expanded(call, x, plain):
    return call(lambda a, b: (a * b).sin(), x.expand(3, 4), plain[:1].expand(3, 4))


def appended_to(call, x, plain):
    def block(a, more):
        more.append(more[-1] + 1)
        return a.sin() * more[-1]

    return call(block, x, [plain])


def gradient_inside(call, x, plain):
    def block(a):
        with torch.enable_grad():
            return torch.autograd.grad((a.sin() * x).sum(), x, create_graph=True)[0] * a

    return call(block, x)


CASES = [
    *(attribute, attribute_in_a_list, identity, parameter, subclass, wrapper_subclass),
    *(two_views, written_in_place, written_by_closure, written_argument, written_through_data),
    *(also_by_closure, expanded, appended_to, gradient_inside),
]


def outcome(case, device, reentrant):
    x = torch.tensor([0.5, 1.0, 1.5, 2.0]).to(device).requires_grad_()
    plain = torch.tensor([2.0, 3.0, 4.0, 5.0]).to(device)
    try:
        result = case(lambda *args: checkpoint(*args, use_reentrant=reentrant), x, plain)
        result.sum().backward()
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return {"refused": True}
    torch_xla.sync()
    return {"result": result.detach().cpu(), "gradient": x.grad.cpu(), "plain": plain.cpu()}


@both_forms
@pytest.mark.parametrize("case", CASES)
@alone
def test_the_recomputation_sees_the_inputs_as_on_the_cpu(rank, world, case, reentrant):
    torch.testing.assert_close(outcome(case, "xla", reentrant), outcome(case, "cpu", reentrant))


@alone
def test_a_keyword_may_be_written_after_the_call(rank, world):
    def gradient(device):
        x, calls = torch.ones(2).to(device).requires_grad_(), torch.zeros(()).to(device)
        result = checkpoint(lambda calls, x: x.sin(), calls=calls, x=x, use_reentrant=False)
        calls += 1
        return torch.autograd.grad(result.sum(), x)[0].cpu()

    torch.testing.assert_close(gradient("xla"), gradient("cpu"))


@pytest.mark.parametrize("reach", ["closure", "object", "from the CPU"])
@alone
def test_dropout_repeats_when_no_argument_is_on_the_device(rank, world, reach):
    x = torch.ones(64).to("cpu" if reach == "from the CPU" else "xla").requires_grad_()
    function, *args = {
        "closure": [lambda: F.dropout(x)],
        "object": [lambda box: F.dropout(box.x), types.SimpleNamespace(x=x)],
        "from the CPU": [lambda y: F.dropout(y.to("xla")), x],
    }[reach]
    result = checkpoint(function, *args, use_reentrant=False)
    result.sum().backward()
    assert x.grad.tolist() == result.tolist()


@both_forms
@alone
def test_an_input_is_not_computed_again_after_the_backward_pass(rank, world, reentrant):
    x, table = torch.ones(3).to("xla").requires_grad_(), torch.arange(3.0).to("xla")
    torch_xla.sync()
    checkpoint(lambda a, b: (a * b[0]).sin(), x, [table], use_reentrant=reentrant).sum().backward()
    before = executions()
    assert table.tolist() == [0, 1, 2]
    assert executions() == before


@both_forms
@on_shared_ranks(1, backend=None, env={"XLA_DISABLE_FUNCTIONALIZATION": 1})
def test_it_needs_no_functionalization(rank, world, reentrant):
    for case in (attribute, two_views):
        torch.testing.assert_close(outcome(case, "xla", reentrant), outcome(case, "cpu", reentrant))
