"""With XLA_DISABLE_FUNCTIONALIZATION, a call gives the right value or names the variable."""

import contextlib

import pytest
import torch
import torch.distributed as dist

from torch_xla_ext import fused

from harness import on_shared_ranks, same

on_unfunctionalized_ranks = on_shared_ranks(2, env={"XLA_DISABLE_FUNCTIONALIZATION": 1})

# Each writes into views of a 4 x 4 table, and most read from views of it.
CALLS = {
    "all_reduce": lambda t, rank: dist.all_reduce(t[1]),
    "all_reduce twice": lambda t, rank: [dist.all_reduce(row) for row in (t[1], t[1], t[2])],
    "reduce": lambda t, rank: dist.reduce(t[1] if rank else t[1].clone(), 1),
    "broadcast": lambda t, rank: dist.broadcast(t.view(-1)[2:7], 1),
    "all_gather": lambda t, rank: dist.all_gather([t[0], t[3]], t[1]),
    "all_gather_into_tensor": lambda t, rank: dist.all_gather_into_tensor(t[:2].view(-1), t[3]),
    "gather": lambda t, rank: dist.gather(t[2], [t[0], t[1]] if rank == 0 else None, 0),
    "scatter": lambda t, rank: dist.scatter(t[2], [t[0], t[1]] if rank == 1 else None, 1),
    "reduce_scatter_tensor": lambda t, rank: dist.reduce_scatter_tensor(t[0], t[2:].view(-1)),
    "all_to_all_single": lambda t, rank: dist.all_to_all_single(t[:2], t[2:]),
    "send": lambda t, rank: dist.send(t[1], 1) if rank == 0 else dist.recv(t[2], 0),
}


@pytest.mark.parametrize("in_region", [False, True])
@pytest.mark.parametrize("name", CALLS)
@on_unfunctionalized_ranks
def test_a_call_on_views_reaches_their_base(rank, world, name, in_region):
    expected = torch.arange(16.0).reshape(4, 4) + 100 * rank
    table = (expected - 1).to("xla") + 1
    CALLS[name](expected, rank)
    with fused() if in_region else contextlib.nullcontext():
        CALLS[name](table, rank)
    same(table, expected)


@on_unfunctionalized_ranks
def test_a_view_that_was_reduced_still_follows_its_base(rank, world):
    table = torch.ones(2, 2).to("xla")
    dist.all_reduce(row := table[1])
    table += 1
    same(row, [3, 3])


@on_unfunctionalized_ranks
def test_ddp_is_refused(rank, world):
    with pytest.raises(RuntimeError, match="XLA_DISABLE_FUNCTIONALIZATION"):
        torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2).to("xla"))
