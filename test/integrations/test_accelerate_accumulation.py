"""Gradient accumulation and clipping under accelerate, against one CPU process."""

import pytest
import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm

from accelerate_helpers import (
    INPUTS,
    new_model,
    reference,
    start,
    train,
)
from harness import compiles, on_ranks, on_shared_ranks, same


# With 5 steps in an epoch, the last window of 2 or 3 is short.
@pytest.mark.parametrize(
    ("window", "clip"), [(1, None), (3, None), (2, "clip_grad_norm_"), (2, "clip_grad_value_")]
)
@on_shared_ranks(backend=None, by_ordinal=True)
def test_training_equals_one_process(rank, world, window, clip):
    torch.testing.assert_close(train(start(), window, clip), reference(window, clip))


# torch_xla replaces `torch.nn.utils.clip_grad_norm_`, but a script may have imported torch's.
CLIPPERS = {"torch_xla": torch.nn.utils, "torch": torch.nn.utils.clip_grad}


@pytest.mark.parametrize("plain_backward", [False, True])
@pytest.mark.parametrize(
    ("clipper", "clip"),
    [("torch_xla", "clip_grad_norm_"), ("torch", "clip_grad_norm_"), ("torch", "clip_grad_value_")],
)
@on_shared_ranks(backend=None, by_ordinal=True)
def test_torchs_own_clipping_sees_the_average(rank, world, clipper, clip, plain_backward):
    backward = (lambda loss: (loss / 2).backward()) if plain_backward else None
    trained = train(start(), 2, clip, CLIPPERS[clipper], backward)
    torch.testing.assert_close(trained, reference(2, clip))


def prepared():
    accelerator, model = start(), new_model(0)
    accelerator.gradient_accumulation_steps, accelerator.sync_gradients = 1, True
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    model.label = "kept"
    assert accelerator.prepare(model) is model and model.label == "kept"
    return accelerator, model, accelerator.prepare(optimizer)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_backward_averages_outside_no_sync(rank, world):
    accelerator, model, _ = prepared()
    other = accelerator.prepare(new_model(0))
    with accelerator.no_sync(model):
        accelerator.backward((model.bias + other.bias).sum() * rank)
    same(model.bias.grad, [rank])
    same(other.bias.grad, [0.5])
    accelerator.backward((model.bias if rank == 0 else model.weight).sum() * 4)
    if rank == 0:  # One rank can read them, and take their norm.
        same(model.bias.grad, [2.5])
        same(model.weight.grad, [[2, 2]])
        same(torch.nn.utils.clip_grad_norm_(model.parameters(), 100, float("inf")), 2.5)
    assert other.weight.grad is None
    accelerator.wait_for_everyone()


def average_with_dist(optimizer):
    for parameter in optimizer.param_groups[0]["params"]:
        dist.all_reduce(parameter.grad)
        parameter.grad /= dist.get_world_size()
    optimizer.step()


BY_HAND = {
    "reduce_gradients": lambda optimizer: (xm.reduce_gradients(optimizer), optimizer.step()),
    "optimizer_step": xm.optimizer_step,
    "dist": average_with_dist,
}


@pytest.mark.parametrize("name", BY_HAND)
@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_script_that_also_averages_by_hand(rank, world, name):
    (accelerator, model, optimizer), whole = prepared(), new_model(0)
    accelerator.backward(model(INPUTS[rank::2].to("xla")).square().mean())
    BY_HAND[name](optimizer.optimizer if name != "dist" else optimizer)  # `xm` takes no wrapper.
    whole(INPUTS).square().mean().backward()
    torch.optim.SGD(whole.parameters(), lr=0.05).step()
    torch.testing.assert_close(model.state_dict(), whole.state_dict(), check_device=False)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_backward_pass_too_many_on_one_rank_is_an_error(rank, world):
    accelerator, model, optimizer = prepared()
    accelerator.backward(model.bias.sum())
    with pytest.raises(RuntimeError, match=r"the ranks are at backward and step.*no_sync"):
        accelerator.backward(model.bias.sum()) if rank == 0 else optimizer.step()


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_second_run_compiles_nothing(rank, world):
    accelerator = start()
    train(accelerator, 2, "clip_grad_value_")
    before = compiles()
    train(accelerator, 2, "clip_grad_value_")
    assert compiles() == before


@on_ranks(backend=None, by_ordinal=True)  # It patches the class of the group.
def test_gradients_are_averaged_once_for_each_window(rank, world):
    accelerator, calls = start(), []
    reduce_all = type(dist.group.WORLD).allreduce_coalesced
    type(dist.group.WORLD).allreduce_coalesced = lambda *a: calls.append(1) or reduce_all(*a)
    train(accelerator, 2, "clip_grad_norm_")
    train(accelerator, 2, "clip_grad_norm_", torch.nn.utils)
    assert len(calls) == 2 * 2 * 3


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_gradient_that_grows_after_clipping_is_averaged_again(rank, world):
    accelerator = start()
    model = new_model(0)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    model.bias.sum().backward()
    accelerator.clip_grad_norm_(model.parameters(), 100)
    (model.bias.sum() * rank).backward()
    optimizer.step()
    same(model.bias.grad, [1.5])
