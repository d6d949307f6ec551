"""When ranks disagree, stall or die, every healthy rank gets an error that says who and what."""

import ctypes
import datetime
import gc
import os
import re
import signal
import socket
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

from torch_xla_ext import CollectiveError, Options, fused
from torch_xla_ext.transport import gloo
from torch_xla_ext.transport.device import Device

from fault_helpers import CAN_CANCEL, LONG, SHORT, can_be_saved, fails, ones, shorten, stop, works
from harness import on_ranks, own_output, run_ranks, same, shared_dir


@pytest.mark.quick
@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(3)
def test_every_kind_of_disagreement(rank, world, device):
    odd = rank == 2

    def x(size=5, dtype=torch.float32):
        return ones(size, device, dtype)

    cases = [
        (
            lambda: dist.all_reduce(x(7 if odd else 5)),
            r"ranks 0, 1: all_reduce\(.*\[5\], SUM\) at test_faults.py:\d+\n"
            r"  rank 2: +all_reduce\(.*\[7\]",
        ),
        (lambda: dist.all_reduce(x((2, 3) if odd else (3, 2))), r"\[2, 3\]"),
        (lambda: dist.all_reduce(x(5, torch.int32 if odd else torch.float32)), "int32"),
        (lambda: dist.all_reduce(x(), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM), "MAX"),
        (lambda: dist.broadcast(x(), int(odd)), "src=1"),
        (lambda: dist.barrier() if odd else dist.all_reduce(x()), "barrier"),
        (lambda: dist.all_gather_object([0] * 3, 0) if odd else dist.all_reduce(x()), "_object"),
        (lambda: dist.all_reduce(ones(5, "cpu" if odd else "xla")), "cpu float32"),
        (
            lambda: dist.all_to_all_single(x(6 if odd else 3), x(6 if odd else 3)),
            "Rank 0 sends 1 elements to rank 2, which expects 2",
        ),
    ]
    for call, pattern in cases:
        fails(call, [2], 'disagree at collective #\\d+ of group "default"', pattern)
    with fused():
        fails(cases[0][0], [2])
    assert not met.metric_data("ExecuteTime")
    works()


@pytest.mark.quick
@on_ranks(4)
def test_culprits_are_global_ranks_and_a_tie_blames_both_sides(rank, world):
    pair = dist.new_group([1, 3])
    if rank in (1, 3):
        fails(lambda: dist.all_reduce(ones(rank), group=pair), [1, 3], "rank 3: all_reduce")


@on_ranks(2, backend=None)
def test_a_rank_goes_on_after_a_group_could_not_be_made(rank, world):
    with mock.patch.object(gloo, "connect", side_effect=OSError), pytest.raises(OSError):
        dist.init_process_group("xlax")
    gc.collect()
    same(ones() + 1, [2] * 4)


@on_ranks(2, backend=None)
def test_ranks_must_have_the_same_options(rank, world):
    fails(
        lambda: dist.init_process_group("xlax", pg_options=Options(fuse=rank == 0)),
        [0, 1],
        "fuse=False",
    )


@pytest.mark.quick
@on_ranks(2)
def test_wrong_arguments_raise_before_anything_is_sent(rank, world):
    sparse = torch.ones(2).to_sparse()
    for call, pattern in [
        (lambda: dist.broadcast(ones(), 2), "one of the group's 2 ranks, got 2"),
        (lambda: dist.reduce(ones(), -1), "got -1"),
        (lambda: dist.all_gather([ones()] * 3, ones()), "one entry for each .* got 3"),
        (lambda: dist.all_gather([ones(2)] * 2, ones()), r"tensor_list\[\d\]"),
        (lambda: dist.all_gather([ones(4, "cpu")] * 2, ones()), "one device"),
        (lambda: dist.all_gather_into_tensor(ones(7), ones()), "2 x 4 elements"),
        (lambda: dist.all_gather_into_tensor(ones(8, dtype=torch.int32), ones()), "one dtype"),
        (lambda: dist.reduce_scatter_tensor(ones(), ones(9)), "2 x 4 elements"),
        (
            lambda: dist.all_to_all_single(ones(), ones(), [2, 2], [1, 2]),
            "add up to the input's 4 rows",
        ),
        (lambda: dist.all_to_all_single(ones(), ones(), [5, -1], [2, 2]), "none negative"),
        (lambda: dist.all_to_all_single(ones(3), ones(3)), "pass input_split_sizes"),
        (lambda: dist.all_reduce(ones(), dist.ReduceOp.BXOR), "integer or bool"),
        (lambda: dist.all_reduce(ones(dtype=torch.bool), dist.ReduceOp.AVG), "floating-point"),
        (lambda: dist.broadcast(sparse, 0), "to_dense"),
        (lambda: dist.all_reduce(torch.ones(1, device="meta")), "on meta"),
        (lambda: dist.send(ones(), 1 - rank, tag=-1), "tag"),
        (lambda: dist.send(ones(), 5), "got 5"),
    ]:
        assert isinstance(fails(call, [rank], pattern), ValueError)
    assert not met.metric_data("ExecuteTime")
    works()


@pytest.mark.quick
@on_ranks(3)
def test_one_ranks_wrong_arguments_fail_the_call_everywhere(rank, world):
    fails(lambda: dist.scatter(ones(), [ones()] * 2 if rank == 1 else None, 1), [1], "scatter_list")
    works()
    if rank == 0:  # A call that the others never make leaves them alone.
        fails(lambda: dist.broadcast(ones(), 9), [0])
    works()


CALLS = {
    "all_reduce": lambda: dist.all_reduce(ones()),
    "all_gather_object": lambda: dist.all_gather_object([None] * 4, 0),
    "barrier": lambda: dist.barrier(),
    "broadcast": lambda: dist.broadcast(ones(4, "cpu"), 1, async_op=True).wait(),
}


@pytest.mark.parametrize(
    ("how", "victims", "call"),
    [
        ("absent", [2], "all_reduce"),
        ("absent", [0, 3], "broadcast"),
        ("frozen", [2], "barrier"),
        ("frozen", [0], "all_gather_object"),
        ("killed", [2], "all_gather_object"),
        ("killed", [0], "all_reduce"),
    ],
)
def test_a_lost_rank_is_named(how, victims, call):
    def main(rank, world):
        weights = ones() * 2
        shorten(LONG if how == "killed" else SHORT)
        if rank in victims:
            stop(how)
        if rank == 1 and how == "killed":  # It finds the others' verdict waiting.
            time.sleep(3)
        start = time.monotonic()
        fails(CALLS[call], victims, rf"{call}\(.*test_faults.py", f"ranks? {victims[0]}")
        if how == "killed":
            assert time.monotonic() - start < 10
        else:
            assert re.search(rf"WARNING.*has waited.*ranks? {victims[0]}", own_output())
        for later in CALLS.values():  # A failed group stays failed.
            fails(later, victims)
        torch.save((weights + 1).cpu(), shared_dir() / f"saved{rank}")
        same(torch.load(shared_dir() / f"saved{rank}"), [3] * 4)
        dist.destroy_process_group()

    run_ranks(main, 4, victims=victims, deadline=60)


@on_ranks(4, victims=[2, 3], timeout=LONG, deadline=60)
def test_a_death_is_noticed_while_waiting_for_a_late_rank(rank, world):
    works()
    if rank > 1:
        stop("killed" if rank == 2 else "absent")
    fails(dist.barrier, [2], "killed")


@on_ranks(3, victims=[2])
def test_a_rank_that_is_held_up_elsewhere_is_not_blamed(rank, world):
    pair = dist.new_group([1, 2], timeout=datetime.timedelta(seconds=2 * SHORT))
    shorten()
    if rank == 2:
        stop("frozen")
    fails(lambda: dist.barrier(pair if rank == 1 else None), [2], "frozen")


@pytest.mark.parametrize("how", ["absent", "killed"])
@on_ranks(3, victims=[1])
def test_a_lost_sender_is_named(rank, world, how):
    shorten(LONG if how == "killed" else SHORT)
    if rank == 1:
        stop(how)
    if rank == 0:
        fails(lambda: dist.recv(ones(), 1), [1], r"recv\(float32\[4\], src=1")


@on_ranks(3, victims=[1])
def test_monitored_barrier_has_its_own_timeout(rank, world):
    dist.monitored_barrier()
    if rank != 1:
        fails(lambda: dist.monitored_barrier(timeout=datetime.timedelta(seconds=2)), [1], "2 s")


@on_ranks(3, victims=[1])
def test_a_rank_that_does_not_create_the_group_is_named(rank, world):
    if rank != 1:
        fails(
            lambda: dist.new_group(timeout=datetime.timedelta(seconds=2)),
            [1],
            "rank 1 did not join",
        )


@on_ranks(3)
def test_a_rank_may_leave_once_its_part_is_done(rank, world):
    pair = dist.new_group([1, 2])
    works()
    if rank == 0:
        return dist.destroy_process_group()
    time.sleep(3.5 * (rank == 1))
    x = ones(device="cpu")
    dist.all_reduce(x, group=pair)
    same(x, [2] * 4)


@pytest.mark.parametrize("how", ["frozen", "killed"])
@on_ranks(3, victims=[1])
def test_a_rank_that_is_lost_after_the_agreement(rank, world, how):
    weights = ones()
    shorten(LONG if how == "killed" else SHORT)
    if rank == 1:
        Device.start = lambda *_: stop(how)
    fails(works, [1], "all_reduce", "rank 1")
    can_be_saved(weights, 1, how)


@on_ranks(2, victims=[1], env=CAN_CANCEL)
def test_a_stalled_xm_collective_is_reported(rank, world):
    shorten(1)
    met.clear_counters()  # The monitor must not be misled.
    time.sleep(1)
    if rank == 1:
        stop("frozen")
    with pytest.raises(
        RuntimeError, match=r"(?s)stalled.*rank 1 stopped answering.*Last calls.*all_reduce"
    ):
        xm.all_reduce("sum", ones()).cpu()
    fails(dist.barrier, [1], "stalled")


@on_ranks(2)
def test_an_idle_device_is_not_a_stalled_one(rank, world):
    shorten(1)
    torch_xla._XLAC._clear_xla_metrics()  # Now more programs seem launched than finished.
    time.sleep(8)
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=30))
    works()


@on_ranks(2)
def test_ctrl_c_ends_a_wait_and_tells_the_others(rank, world):
    works()
    if rank == 0:
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            dist.all_reduce(ones())
        (shared_dir() / "interrupted").touch()
    while not (shared_dir() / "interrupted").exists():
        time.sleep(0.05)
    fails(dist.barrier, [0], "KeyboardInterrupt")


@on_ranks(2, victims=[1], timeout=LONG, deadline=60)
def test_a_forked_worker_does_not_hide_its_parents_death(rank, world):
    works()
    if rank == 1:
        stop("killed" if os.fork() else "absent")
    fails(dist.barrier, [1])


@on_ranks(2, timeout=600)
def test_torchs_way_to_change_the_timeout(rank, world):
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
    if rank == 0:
        with pytest.raises(CollectiveError, match=r"timeout is 1 s.*rank 1 did not make"):
            dist.barrier()


@on_ranks(2)
def test_a_gloo_side_group_refuses_xla_tensors(rank, world):
    """torch would leave them unchanged without a word."""
    gloo, x = dist.new_group(backend="gloo"), torch.ones(2).to("xla")
    for call in [
        lambda: dist.all_reduce(x, group=gloo),
        lambda: dist.broadcast(x, 0, gloo),
        lambda: dist.all_gather([x.clone(), x.clone()], x, gloo),
        lambda: dist.recv(x, 1 - rank, gloo),
    ]:
        with pytest.raises(ValueError, match="expected CPU tensors, got XLA tensors"):
            call()
    dist.all_reduce(on_cpu := x.cpu(), group=gloo)
    same(on_cpu, [2, 2])


@pytest.mark.parametrize("holds_gil", [False, True])
@on_ranks(2, victims=[1])
def test_the_error_says_where_an_absent_rank_is(rank, world, holds_gil):
    def stuck_in_a_download():
        (ctypes.PyDLL(None) if holds_gil else time).sleep(600)

    pids = [None] * world
    dist.all_gather_object(pids, os.getpid())
    shorten()
    if rank == 1:
        stuck_in_a_download()
    error = fails(works, [1], f"Rank 1 is pid {pids[1]} on host {re.escape(socket.gethostname())}")
    assert ("in stuck_in_a_download" in str(error)) is not holds_gil


@on_ranks(2, victims=[1], env=CAN_CANCEL)
def test_a_stall_is_reported_after_the_first_xlax_group_is_gone(rank, world):
    dist.destroy_process_group()
    dist.init_process_group("gloo", f"file://{shared_dir()}/store", rank=rank, world_size=world)
    first, second = dist.new_group(backend="xlax"), dist.new_group(backend="xlax")
    works(second)
    dist.destroy_process_group(first)
    second.set_timeout(datetime.timedelta(seconds=1))
    if rank == 1:
        stop("frozen")
    with pytest.raises(RuntimeError, match=r"(?s)stalled.*rank 1 stopped answering"):
        xm.all_reduce("sum", ones()).cpu()
