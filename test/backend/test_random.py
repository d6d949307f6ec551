"""Random draws on the device do not depend on where xlax cuts the graph."""

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_ext import fused

from harness import compiles, on_shared_ranks


def empty_region():
    with fused():
        pass


def draws(cut_after):
    """Three steps of three draws each. The graph is cut after those in `cut_after`."""
    torch_xla.manual_seed(7)
    values = []
    for _ in range(3):
        for _ in range(3):
            values.append(torch.rand(2, device="xla"))
            if len(values) in cut_after:
                empty_region()
        torch_xla.sync()
    return [value.tolist() for value in values]


@pytest.mark.quick
@pytest.mark.parametrize("cut_after", [(1,), (3,), (1, 2, 5), tuple(range(10))])
@on_shared_ranks(2)
def test_a_cut_changes_no_draw(rank, world, cut_after):
    plain = draws(())
    assert len({tuple(value) for value in plain}) == 9
    assert draws(cut_after) == plain


@on_shared_ranks(2)
def test_ranks_that_flush_at_different_points_draw_alike(rank, world):
    torch_xla.manual_seed(1)
    message = torch.ones(2).to("xla")
    if rank == 0:
        dist.send(message, 1)
    first = torch.rand(3, device="xla")
    if rank == 1:
        dist.recv(message, 0)
    torch_xla.sync()
    everyone = [None] * world
    dist.all_gather_object(everyone, [first.tolist(), torch.rand(3, device="xla").tolist()])
    assert everyone[0] == everyone[1]


@on_shared_ranks(2)
def test_a_seed_that_is_set_after_a_cut_holds(rank, world):
    def after_seeding():
        xm.set_rng_state(5)
        first = torch.rand(2, device="xla")
        torch_xla.sync()
        return first.tolist(), torch.rand(2, device="xla").tolist()

    plain = after_seeding()
    dist.all_reduce(torch.rand(2, device="xla"))
    assert after_seeding() == plain


@on_shared_ranks(2)
def test_a_loop_that_draws_and_never_syncs_stops_compiling(rank, world):
    seen, counts = set(), []
    for _ in range(6):
        dist.all_reduce(x := torch.rand(2, device="xla"))
        seen.add(tuple(x.tolist()))
        counts.append(compiles())
    assert len(seen) == 6 and counts[2] == counts[-1]
