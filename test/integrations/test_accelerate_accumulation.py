"""Gradient accumulation and clipping under accelerate, against one CPU process."""

import pytest
import torch
import torch.distributed as dist

from accelerate_helpers import (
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
    assert len(calls) == 2 * 3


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
