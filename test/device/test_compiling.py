"""A compiled function reads its inputs at each call, whatever the first call's inputs shared."""

import pytest
import torch
import torch_xla

from harness import compiles, on_shared_ranks, same

pytestmark = pytest.mark.quick


def pair(value):
    return torch.tensor([value, value + 1.0]).to("xla")


def after_a_launch():
    x = pair(2)
    kept = [x + 1, x.clone()]
    torch_xla.sync()
    return x, kept[1]


def a_copy_used_later():
    x, y = pair(2), pair(4)
    other = torch.empty_like(x).copy_(x)
    torch_xla.sync()
    _ = x + 1, other + 1
    return x, y


FIRST_INPUTS = {
    "inputs of an earlier launch": after_a_launch,
    "a copy used later": a_copy_used_later,
    "a copy": lambda: (x := pair(2), torch.empty_like(x).copy_(x)),
    "an alias": lambda: (x := pair(2), x.detach()),
    "equal scalars": lambda: [torch.tensor(3.0).to("xla") for _ in range(2)],
    "a scalar equal to a constant": lambda: [torch.tensor(x).to("xla") for x in (5.0, 1.0)],
}


@pytest.mark.parametrize("name", FIRST_INPUTS)
@on_shared_ranks(1, backend=None)
def test_later_inputs_are_read(rank, world, name):
    def function(a, b):
        return a * 2 - b * 5

    torch.compiler.reset()
    compiled, first = torch.compile(function, backend="openxla"), FIRST_INPUTS[name]()
    same(compiled(*first), function(*[x.cpu() for x in first]))
    before = compiles()
    for step in range(2):
        later = [torch.full(first[0].shape, value + step) for value in (10.0, 7.0)]
        same(compiled(*[x.to("xla") for x in later]), function(*later))
    assert compiles() == before
