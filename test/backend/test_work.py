"""Handles of unfinished calls: short waits, futures, and many messages at once."""

import datetime
import os
import signal
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch_xla

from harness import on_ranks, on_shared_ranks, same, shared_dir

SHORT = datetime.timedelta(seconds=0.2)


def wait_for_file(name):
    while not (shared_dir() / name).exists():
        time.sleep(0.02)


@pytest.mark.parametrize("call", ["all_reduce", "irecv", "barrier"])
@on_shared_ranks(2)
def test_a_wait_that_runs_out_can_be_repeated(rank, world, call):
    x = torch.full((2,), rank + 1.0)
    start, expected = {
        "all_reduce": (lambda: dist.all_reduce(x, async_op=True), 3),
        "irecv": (lambda: dist.isend(x, 0) if rank else dist.irecv(x, 1), 2),
        "barrier": (lambda: dist.barrier(async_op=True), rank + 1),
    }[call]
    if rank == 1:
        wait_for_file("ran out")
    work = start()
    if rank == 0:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=r"can be waited for again: rank 1"):
                work.wait(SHORT)
        (shared_dir() / "ran out").touch()
    assert work.wait()
    same(x, [expected] * 2)
    dist.barrier()


@on_ranks(2, victims=[1])
def test_ctrl_c_interrupts_the_wait_for_a_future(rank, world):
    if rank == 0:
        future = dist.all_reduce(torch.ones(2), async_op=True).get_future()
        for awaited in (future, future.then(lambda done: done.value())):
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            with pytest.raises(KeyboardInterrupt):
                awaited.wait()


@on_shared_ranks(2)
def test_unfinished_messages_share_threads(rank, world):
    count, before = 3000, threading.active_count()
    tensors = [torch.tensor([i if rank == 0 else -1]) for i in range(count)]
    works = [dist.isend(x, 1) for x in tensors[: count // 2]] if rank == 0 else []
    assert threading.active_count() < before + 10
    dist.barrier()
    if rank == 1:
        works = [dist.irecv(x, 0) for x in tensors]
    assert threading.active_count() < before + 10
    dist.barrier()
    if rank == 0:
        works += [dist.isend(x, 1) for x in tensors[count // 2 :]]
    for work in works:
        work.wait()
    same(torch.cat(tensors), range(count))


@on_shared_ranks(2)
def test_sends_end_in_the_order_in_which_they_are_received(rank, world):
    x = torch.ones(1)
    if rank == 0:
        first, second = dist.isend(x, 1, tag=1), dist.isend(x, 1, tag=2)
        second.wait()
        assert not first.is_completed()
        (shared_dir() / "second").touch()
        first.wait()
    else:
        dist.recv(x, 0, tag=2)
        wait_for_file("second")
        dist.recv(x, 0, tag=1)


@on_shared_ranks(2)
def test_a_future_fills_an_xla_tensor_while_the_main_thread_launches(rank, world):
    for step in range(40):
        if rank == 0:
            dist.send(torch.full((3,), float(step)).to("xla"), 1)
            continue
        inbox, busy = torch.zeros(3).to("xla") - 1, torch.zeros(3).to("xla")
        future = dist.irecv(inbox, 0).get_future()
        while not future.done():
            busy += 1
            torch_xla.sync()
        same(inbox, [step] * 3)
