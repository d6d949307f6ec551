"""A call returns at launch. Its guarantees hold wherever the caller waits afterwards."""

import contextlib
import datetime
import os
import signal
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_ext import fused
from torch_xla_ext.multicpu.worker import Worker
from torch_xla_ext.schedule.in_flight import LIMIT

from fault_helpers import (
    LONG,
    can_be_saved,
    fails,
    hold_launch,
    ones,
    shorten,
    stop,
    wait_for,
    works,
)
from harness import on_ranks, on_shared_ranks, same, shared_dir


def steps(x):
    for _ in range(2 * LIMIT):
        x = x + 1
        torch_xla.sync()


WAITS = {
    "cpu": lambda x: x.cpu(),
    "item": lambda x: x.sum().item(),
    "copy_": lambda x: torch.empty(4).copy_(x),
    "add_": lambda x: torch.zeros(()).add_(x.sum()),
    "fallback": lambda x: x.unique(),
    "save": lambda x: xm.save(x, shared_dir() / "saved", master_only=False),
    "wait_device_ops": lambda x: (xm.wait_device_ops(), x.cpu()),
    "synchronize": lambda x: torch.xla.synchronize(),
    "barrier": lambda x: dist.barrier(),
    "steps": steps,
}


@pytest.mark.quick
@pytest.mark.parametrize("async_op", [False, True])
@on_shared_ranks(2)
def test_a_call_returns_while_a_peer_has_yet_to_launch(rank, world, async_op):
    x = ones()
    if rank == 1:
        hold_launch(lambda: wait_for("returned"))
    work = dist.all_reduce(x, async_op=async_op)
    if rank == 0:
        assert not (work and work.is_completed())
        (shared_dir() / "returned").touch()
    same(x + 1, [3] * 4)


@pytest.mark.parametrize(
    ("how", "wait"),
    [*(("killed", wait) for wait in WAITS), ("frozen", "item"), ("frozen", "steps")],
)
@on_ranks(2, victims=[1], deadline=60)
def test_a_rank_that_is_lost_after_the_agreement_is_named(rank, world, how, wait):
    x, weights = ones(), ones()
    shorten(LONG if how == "killed" else 2)
    if rank == 1:
        hold_launch(lambda: stop(how))
    dist.all_reduce(x)
    fails(lambda: WAITS[wait](x), [1], r"all_reduce\(.* at test_in_flight.py", "rank 1")
    can_be_saved(weights, 1, how)
    fails(x.cpu, [1], "all_reduce")
    fails((x * 2).sum().item, [1], "all_reduce")


@on_ranks(2, victims=[1], deadline=60)
def test_a_rank_can_save_after_a_later_call_has_failed(rank, world):
    weights, x = ones(), ones()
    shorten(2)
    dist.all_reduce(weights)
    if rank == 1:
        xm.wait_device_ops()
        hold_launch(lambda: stop("frozen"))
    dist.all_reduce(x)
    fails(lambda: dist.all_reduce(ones()), [1], "frozen")
    can_be_saved(weights, 2, "frozen")
    fails(x.cpu, [1], "frozen")


@pytest.mark.parametrize("how", ["frozen", "killed"])
@on_ranks(4, victims=[1, 2, 3], deadline=90)
def test_a_rank_that_is_lost_before_its_fused_graph_runs_is_named(rank, world, how):
    """The graph holds calls of two groups, and only the first has lost a member."""
    rows, columns = (
        dist.new_subgroups_by_enumeration(groups)[0]
        for groups in ([[0, 1], [2, 3]], [[0, 2], [1, 3]])
    )
    for group in (rows, columns):
        works(group)
    shorten(LONG if how == "killed" else 4)
    x, y = ones(), ones()
    with fused():
        dist.all_reduce(x, group=rows)
        dist.all_reduce(y, group=columns)
        if rank == 1:
            time.sleep(0.5)
            stop(how)
    if rank == 0:
        rows.set_timeout(datetime.timedelta(seconds=2))
        fails(x.cpu, [1], "all_reduce")
    else:
        time.sleep(600)


@pytest.mark.parametrize("region", [contextlib.nullcontext, fused])
@on_shared_ranks(2)
def test_ctrl_c_ends_a_read_and_loses_nothing(rank, world, region):
    x = ones()
    if rank == 1:
        hold_launch(lambda: wait_for("interrupted"))
    with region():
        dist.all_reduce(x)
    if rank == 0:
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            x.cpu()
        (shared_dir() / "interrupted").touch()
    same(x, [2] * 4)
    works()


@on_ranks(2)
def test_the_calls_in_flight_are_bounded(rank, world):
    x, launched = ones(), 0
    works()
    if rank == 1:  # Its device is held up, but not its calls.
        hold_device(lambda: wait_for("counted"))
    else:

        def count():
            while launched < LIMIT:
                time.sleep(0.05)
            time.sleep(1)
            (shared_dir() / "counted").write_text(str(launched))

        threading.Thread(target=count).start()
    for _ in range(2 * LIMIT):
        dist.all_reduce(x)
        launched += 1
    same(x, [2 ** (2 * LIMIT)] * 4)
    assert int((shared_dir() / "counted").read_text()) == LIMIT


@on_ranks(2)
def test_a_rank_that_leaves_first_lets_its_device_finish(rank, world):
    x = ones()
    works()
    if rank == 1:
        hold_device(lambda: time.sleep(5))
    dist.all_reduce(x)
    if rank == 1:
        dist.destroy_process_group()
    same(x, [2] * 4)


def hold_device(until):
    """From now on, this rank's device runs each program only once `until` returns."""
    execute = Worker._execute
    Worker._execute = lambda *args: (until(), execute(*args))


def python_calls(work):
    """The functions of this package that run during `work`."""
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    work()
    sys.setprofile(None)
    return [code.co_name for code in calls if "torch_xla_ext" in code.co_filename]


@pytest.mark.parametrize("region", [contextlib.nullcontext, fused])
@on_shared_ranks(2)
def test_a_copy_on_the_device_costs_two_python_calls_whatever_is_in_flight(rank, world, region):
    x, y = ones(), ones()
    with region():
        dist.all_reduce(x)
        for copy in (lambda: y.copy_(x), lambda: x.to(torch.float64)):
            assert len(python_calls(copy)) <= 2
    same(y, [2] * 4)


@on_ranks(2, env={"LOCAL_RANK": "{rank}"})
def test_set_device_makes_the_local_rank_a_name_of_the_device_at_any_time(rank, world):
    works()
    torch.xla.set_device(rank)
    for _ in range(40):
        same(torch.ones(1).to(f"xla:{rank}") + torch.ones(1, device=f"xla:{rank}"), [2])
    dist.all_reduce(x := torch.ones(1).to(f"xla:{rank}"))
    same(x.to(f"xla:{rank}", torch.int32), [2])
