"""torch's own `checkpoint` on XLA tensors."""

import functools
import os
import re

import pytest
import torch
import torch.nn.functional as F
import torch_xla
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from harness import compiles, on_shared_ranks, shared_dir

FORMS = {
    "reentrant": lambda f, x: checkpoint(f, x, use_reentrant=True),
    "non-reentrant": lambda f, x: checkpoint(f, x, use_reentrant=False),
    "by keyword": lambda f, x: checkpoint(lambda x: f(x), x=x, use_reentrant=False),
    "nested": lambda f, x: checkpoint(FORMS["non-reentrant"], f, x, use_reentrant=False),
    "selective": lambda f, x: checkpoint(
        f,
        x,
        use_reentrant=False,
        context_fn=functools.partial(
            create_selective_checkpoint_contexts,
            [torch.ops.aten.addmm.default, torch.ops.aten.clone.default],
        ),
    ),
}
# Without a process group, as a script for one device has it.
alone = on_shared_ranks(1, backend=None)


def train(call):
    torch.manual_seed(0)
    torch_xla.manual_seed(0)
    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.5), nn.Tanh()) for _ in range(2)
    ).to("xla")
    optimizer, counts = torch.optim.SGD(blocks.parameters(), 0.5), []
    for _ in range(4):
        optimizer.zero_grad()
        x = torch.randn(4, 8).to("xla").requires_grad_()
        for block in blocks:
            x = F.dropout(call(block, x), 0.25)
        x.square().mean().backward()
        optimizer.step()
        torch_xla.sync()
        counts.append(compiles())
    assert counts[1] == counts[-1]
    return [weight.cpu() for weight in blocks.parameters()]


@pytest.mark.parametrize("form", FORMS)
@alone
def test_the_recomputation_has_the_same_dropout_mask(rank, world, form):
    torch.testing.assert_close(train(FORMS[form]), train(lambda f, x: f(x)))


@pytest.mark.parametrize("reentrant", [False, True])
@alone
def test_arguments_keep_their_roles(rank, world, reentrant):
    def block(x, again, mask, scale, more):
        assert reentrant or x is again  # The reentrant form detaches each argument by itself.
        assert not mask.requires_grad
        return (x * mask * scale).sin() * more[0], x.argmax()

    def gradient(device, call):
        x = torch.tensor([1.0, 2.0, float("inf")]).to(device).requires_grad_()
        mask, more = torch.tensor([True, False, True]).to(device), [torch.ones(3).to(device)]
        call(block, x, x, mask, 3.0, more)[0].sum().backward()
        return x.grad.cpu()

    ours = gradient("xla", functools.partial(checkpoint, use_reentrant=reentrant))
    torch.testing.assert_close(ours, gradient("cpu", lambda f, *args: f(*args)), equal_nan=True)


@pytest.mark.parametrize("form", ["reentrant", "non-reentrant"])
@on_shared_ranks(1, backend=None, env={"XLA_FLAGS": "--xla_dump_to={dir}/dump"})
def test_the_compiled_step_needs_less_memory(rank, world, form):
    def planned_bytes(call):
        torch_xla.sync()
        x = torch.randn(2048, 8).to("xla").requires_grad_()
        for block in blocks:
            x = call(block, x)
        x.square().mean().backward()
        del x
        torch_xla.sync(wait=True)
        blocks.zero_grad()
        reports = (shared_dir().parent / "dump").glob("*memory-usage-report.txt")
        return int(re.search(r"\d+", max(reports, key=os.path.getmtime).read_text())[0])

    blocks = nn.ModuleList(
        nn.Sequential(nn.Linear(8, 128 + len(form)), nn.Tanh(), nn.Linear(128 + len(form), 8))
        for _ in range(8)
    ).to("xla")
    assert planned_bytes(FORMS[form]) < 0.5 * planned_bytes(lambda f, x: f(x))
