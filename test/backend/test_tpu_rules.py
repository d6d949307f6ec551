"""xlax keeps the rules of a TPU, which the strict device enforces.

Each program runs twice: as it is, and with the part of xlax that keeps the rule taken out.
"""

import contextlib
import datetime
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch_xla
import torch_xla.core.xla_model as xm
from torch.nn.parallel import DistributedDataParallel

from torch_xla_ext import CollectiveError, Options, fused
from torch_xla_ext.backend import decision, lone_launch
from torch_xla_ext.guard import guard
from torch_xla_ext.hlo.lowering import Collectives
from torch_xla_ext.schedule.scheduler import Scheduler
from torch_xla_ext.transport.transfer import Transfer

from harness import executions, on_ranks, own_output, run_ranks, same


def xla(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype).to("xla")


def lone_pair(rank, world):
    pair = dist.new_group([0, 1])
    if rank < 2:
        swapped, highest = xla(0, 0), xla(rank + 2**40, dtype=torch.int64)
        wide = xla(rank - 0.5, dtype=torch.float64)
        dist.all_to_all_single(swapped, xla(10 * rank, 10 * rank + 1), group=pair, async_op=True)
        dist.all_reduce(highest, dist.ReduceOp.MAX, pair, async_op=True)
        dist.broadcast(wide, 1, pair, async_op=True)
    dist.all_reduce(total := xla(1), async_op=True)
    same(total, [4])
    if rank < 2:
        same(swapped, [rank, 10 + rank])
        same(highest, [2**40 + 1])
        same(wide, [0.5])


def overlapping_groups(rank, world):
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    x, y = xla(2), xla(3)
    with fused():
        if rank in (0, 1):
            dist.all_reduce(x, group=first)
        if rank in (1, 2):
            dist.all_reduce(y, group=second)
    same(y, [6 if rank in (1, 2) else 3])


def rooted_calls(rank, world):
    x, parts = xla(rank + 2), [xla(0), xla(0)]
    with fused():
        x = x * 2
        dist.gather(x, parts if rank == 0 else None, 0)
        dist.scatter(x, parts[::-1] if rank == 0 else None, 0)
        dist.all_gather(parts, x)
        dist.reduce(x, 1)
    same(torch.cat([*parts, x]), [6, 4, 10 if rank else 6])


def parts_of_other_shapes(rank, world):
    shapes = (2, 3), (3, 2)
    parts = [torch.zeros(shape).to("xla") for shape in shapes]
    dist.all_gather(parts, torch.full(shapes[rank], rank + 2.0).to("xla"))
    same(parts[1], torch.full((3, 2), 3))


def log_beside_a_functional_gather(rank, world):
    part = xla(rank + 2) * 3
    metric = part.square() if rank == 0 else None
    whole = funcol.all_gather_tensor(part, 0, dist.group.WORLD) + 0
    if rank == 0:
        (whole.std() + metric).item()
    torch_xla.sync()
    same(whole, [6, 9])


def metric_before_a_region(rank, world):
    x, whole = xla(rank + 2), xla(0, 0)
    metric = x.square() if rank == 0 else None
    with fused():
        dist.all_gather_into_tensor(whole, x)
    same(whole, [2, 3])
    assert metric is None or metric.item() == 4


def xm_in_a_ddp_step(rank, world):
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False).to("xla"))
    model(xm.all_reduce("sum", xla(rank + 2, rank + 2))).sum().backward()
    torch_xla.sync()
    same(model.module.weight.grad, [[5, 5]])


def xm_after_ours(rank, world):
    def step(x):
        dist.all_reduce(x)
        return xm.all_reduce("sum", x, scale=0.5)

    same(torch_xla.compile(step, full_graph=True)(xla(rank + 2)), [5])


def launch_while_waiting(rank, world):
    """Rank 0 waits so long for rank 1 that it launches, in case that is what rank 1 needs."""
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=6))
    x, first, second = xla(rank + 2), xla(0, 0), xla(0, 0)
    with fused():
        dist.all_gather_into_tensor(first, x)
        time.sleep(3 * rank)
        dist.all_gather_into_tensor(second, x * 2)
    same(torch.cat([first, second]), [2, 3, 4, 6])


def region_without_flush(self, alike=False, region=Scheduler.region):
    self.flush = lambda: None
    opened = contextlib.ExitStack()
    opened.enter_context(region(self, alike=alike))
    del self.flush
    return opened


AS_IN_THE_WORLD = property(lambda self: False, lambda self, value: None)
SAME_PROGRAM, SAME_ORDER = "must run the same program", "in the same order"
PINS = "both pinned and unpinned"
# A program, its ranks, what to replace to take the fix out, and the device's complaint then.
CASES = [
    (
        lone_pair,
        4,
        (Collectives, "_is_subgroup", AS_IN_THE_WORLD),
        "waits for every chip",
    ),
    (overlapping_groups, 4, (Scheduler, "pending_hash", lambda self: 0), SAME_ORDER),
    (rooted_calls, 2, (Transfer, "is_symmetric", True), SAME_PROGRAM),
    (parts_of_other_shapes, 2, (Transfer, "form", 1), SAME_PROGRAM),
    (log_beside_a_functional_gather, 2, (decision, "only_all_reduces", bool), SAME_PROGRAM),
    (metric_before_a_region, 2, (Scheduler, "region", region_without_flush), SAME_PROGRAM),
    (launch_while_waiting, 2, (guard, "LATE", 0), SAME_PROGRAM),
    (xm_in_a_ddp_step, 2, (Scheduler, "flush_xm_collectives", lambda self: None), PINS),
    (xm_after_ours, 2, (Scheduler, "before_xm_collective", lambda self: None), PINS),
]
each_case = pytest.mark.parametrize(
    ("program", "world", "removal", "complaint"), CASES, ids=[case[0].__name__ for case in CASES]
)


@each_case
def test_the_rule_is_kept(program, world, removal, complaint):
    run_ranks(program, world)


@each_case
def test_without_its_fix_the_strict_device_objects(program, world, removal, complaint):
    def attempt(rank, world):
        with mock.patch.object(*removal, create=True), pytest.raises(Exception) as caught:
            program(rank, world)
        return str(caught.value)

    victims = [r for r in range(world) if r != 1]  # Rank 1 takes part in every conflict.
    message = run_ranks(attempt, world, victims=victims)[1]
    assert "MULTICPU_STRICT: rank" in message and complaint in message, message


@on_ranks(4, options=Options(checks=False))
def test_ranks_that_compare_nothing_keep_one_order_of_groups(rank, world):
    overlapping_groups(rank, world)


@on_ranks(2)
def test_a_full_graph_step_may_hold_rooted_and_uneven_calls(rank, world):
    def step(x):
        parts = [torch.zeros(1, device="xla"), torch.zeros(2, device="xla")]
        dist.all_gather(parts, x)
        dist.reduce(total := torch.cat(parts), 0)
        return total

    got = torch_xla.compile(step, full_graph=True)(xla(*[rank + 2] * (rank + 1)))
    same(got, [2, 3, 3] if rank else [4, 6, 6])


@on_ranks(2)
def test_functional_collectives_are_compared(rank, world):
    with pytest.raises(CollectiveError, match=r"(?s)rank 0: all_reduce.*SUM.*rank 1: .*MAX"):
        funcol.all_reduce(xla(3), ("sum", "max")[rank], dist.group.WORLD)
    same(funcol.all_reduce(xla(3), "sum", dist.group.WORLD) + 0, [6])


def pairs_add_up(rank):
    """The number of programs that two lone pairs' sums took."""
    pairs, x = [dist.new_group([0, 1]), dist.new_group([0, 2])], xla(rank + 2)
    before = executions()
    for pair in pairs if rank == 0 else pairs[rank - 1 : rank]:
        dist.all_reduce(x, group=pair)
    same(x, [[9, 5, 9, 5][rank]])
    return executions() - before


@on_ranks(4)
def test_members_that_can_launch_alone_stay_on_the_device(rank, world):
    assert pairs_add_up(rank) == [2, 1, 1, 0][rank]
    assert "host route" not in own_output()


@on_ranks(4, backend=None)
def test_members_that_cannot_launch_alone_take_the_host_route(rank, world):
    from torch_xla_ext.multicpu import strict

    strict.MEET_ALL.add("all-reduce")
    lone_launch._PATIENCE_SECONDS = 1.0
    dist.init_process_group("xlax")
    assert pairs_add_up(rank) == 0
    assert own_output().count("subgroups take the slower host route") == (rank < 3)
    dist.all_reduce(x := xla(2))
    same(x, [8])
