"""Calls from threads, signal handlers and forked workers."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from torch_xla_ext import CollectiveError

from harness import on_ranks, on_shared_ranks, own_output, same


def gathered(group):
    everyone = [None] * group.size()
    dist.all_gather_object(everyone, dist.get_rank(), group)
    return everyone


@on_ranks(2, timeout=20)
def test_threads_make_their_first_calls_at_once(rank, world):
    def first_call(index, group):
        time.sleep(0.05 * ((index + rank) % 3))  # The ranks start them in different orders.
        return gathered(group)

    for _ in range(3):
        groups = [dist.new_group() for _ in range(3)]
        with ThreadPoolExecutor(3) as pool:
            results = pool.map(first_call, range(3), groups)
            dist.barrier(dist.new_group())
            assert list(results) == [[0, 1]] * 3
    os.write(1, b"stdout is back\n")
    assert "stdout is back" in own_output()


@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_shared_ranks(2)
def test_a_call_in_a_signal_handler_is_refused_and_the_group_goes_on(rank, world, device):
    refusals = []

    def save(*_):
        try:
            dist.barrier()
        except CollectiveError as error:
            refusals.append(str(error))

    x = torch.ones(2).to(device)
    dist.barrier()
    if rank == 0:
        signal.signal(signal.SIGTERM, save)
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGTERM)).start()
    else:
        time.sleep(1.5)
    dist.all_reduce(x)
    same(x, [2, 2])
    assert len(refusals) == (rank == 0)
    assert all("barrier at" in text and "interrupted all_reduce" in text for text in refusals)
    assert gathered(dist.group.WORLD) == [0, 1]


@on_shared_ranks(2)
def test_a_call_in_a_dataloader_worker_is_refused(rank, world):
    for call in (dist.barrier, lambda: gathered(dist.group.WORLD)):
        loader = DataLoader([0], num_workers=1, collate_fn=lambda _, call=call: call())
        with pytest.raises(RuntimeError, match=f"process that rank {rank} forked"):
            list(loader)
    assert gathered(dist.group.WORLD) == [0, 1]


@on_ranks(2)
def test_a_forked_child_can_destroy_its_copy_of_the_group(rank, world):
    dist.all_reduce(x := torch.ones(2).to("xla"))
    if not (child := os.fork()):
        signal.alarm(20)
        dist.destroy_process_group()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    same(x, [2.0, 2.0])
    assert gathered(dist.group.WORLD) == [0, 1]
