"""What creating a group costs as it grows. Counts at up to 16 ranks give those at 4,096."""

import collections
import contextlib
import datetime
import json
import os
import random
import socket
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from torch_xla_ext.bootstrap import addresses, handshake

from harness import on_ranks, run_ranks, same, shared_dir

LARGE = 4096


class Counting(dist.Store):
    """A poll of one key counts once, since only the time of waiting decides how many there are."""

    def __init__(self):
        super().__init__()
        self.inner = dist.FileStore(str(shared_dir() / "store"), -1)
        self.calls, self.fetched, self.stored = set(), {}, {}

    def set(self, key, value):
        self.calls.add(("set", key))
        self.stored[key] = value
        self.inner.set(key, value)

    def get(self, key):
        self.calls.add(("get", key))
        self.fetched[key] = self.inner.get(key)
        return self.fetched[key]

    def multi_get(self, keys):
        self.calls.add(("multi_get", *keys))
        return self.inner.multi_get(keys)

    def add(self, key, amount):
        self.calls.add(("add", key))
        return self.inner.add(key, amount)

    def check(self, keys):
        self.calls.add(("check", *keys))
        return self.inner.check(keys)

    def wait(self, keys, *timeout):
        self.calls.add(("wait", *keys))
        self.inner.wait(keys, *timeout)


def sockets():
    links = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(f"/proc/self/fd/{name}"))
    return sum(link.startswith("socket:") for link in links)


def test_a_rank_makes_a_few_store_calls_and_opens_a_few_sockets():
    def main(rank, world):
        del os.environ["LOCAL_RANK"]  # No runtime is needed.
        dist.init_process_group("xlax", store=(store := Counting()), rank=rank, world_size=world)
        costs = {}
        for size in (2, 4, 8, 16):
            store.calls, store.fetched, store.stored = set(), {}, {}
            before = sockets()
            dist.new_group(range(size))
            if rank < size:
                costs[size] = len(store.calls), sockets() - before, store.fetched, store.stored
        return costs

    ranks = run_ranks(main, 16, backend=None)
    most = {size: [max(r[size][i] for r in ranks[:size]) for i in (0, 1)] for size in (2, 4, 8, 16)}
    print("store calls and sockets:", most)
    assert max(calls for calls, _ in most.values()) <= 20
    assert [most[size][1] - most[2][1] for size in (4, 8, 16)] == [1, 2, 3]
    # Each rank fetches one record of each exchange, which holds an entry for every rank.
    fetched = {size: sum(map(len, ranks[1][size][2].values())) for size in (8, 16)}
    entry = (fetched[16] - fetched[8]) / 8
    print("bytes for each pair of ranks:", entry)
    assert 0 < entry * LARGE**2 < 1e9


def test_ranks_on_a_thousand_hosts_fit_through_the_store():
    """Each exchange as 4,096 ranks would fill it, with random ports, pids and host identities."""
    draw, store = random.Random(0), dist.HashStore()
    hosts = [
        (draw.randbytes(24).hex(), f"10.{n // 256}.{n % 256}.{draw.randrange(256)}", f"worker-{n}")
        for n in range(LARGE // 4)
    ]

    def entries(rank):
        identity, address, name = hosts[rank // 4]
        ports = [draw.randrange(32768, 61000) for _ in range(3)]
        process = f"pid {draw.randrange(2**22)} on host t1v-n-5f3a9c1e-{name}"
        replica = [draw.randrange(LARGE), LARGE, 1, None]
        return identity, address, [address, *ports[:2], process], [replica, ports[2]]

    total = 0
    for name, values in enumerate(zip(*map(entries, range(LARGE)), strict=True)):
        for rank, value in enumerate(values):
            store.set(f"{name}/{rank}", json.dumps(value))
        assert handshake.exchange(store, str(name), 0, LARGE, values[0]) == list(values)
        total += len(store.get(str(name))) * LARGE
    print("bytes:", total)
    assert total < 2e9


@on_ranks(4)
def test_only_the_host_route_connects_every_rank_to_every_other(rank, world):
    def grown(call):
        before = sockets()
        call()
        return sockets() - before

    x = torch.ones(2).to("xla")
    dist.all_reduce(x)
    same(x, [4, 4])
    dist.all_gather_object([None] * world, rank)
    dist.barrier()
    assert dist.group.WORLD.engine.host.gloo is None
    if rank < 2:
        assert 1 <= grown(lambda: dist.recv(x, 0) if rank else dist.send(x, 1)) <= 3
    dist.all_reduce(y := torch.ones(1))
    same(y, [4])
    assert dist.group.WORLD.engine.host.gloo.size() == world


@on_ranks(2, victims=[1], deadline=120)
def test_idle_clients_delay_no_group_and_freeze_no_rank(rank, world):
    idle, listen = [], addresses.listen

    def with_idle_clients(*args):
        listener = listen(*args)
        idle.extend(socket.create_connection(listener.getsockname()) for _ in range(30))
        idle[-1].send(b"half a greeting")
        return listener

    with mock.patch.object(addresses, "listen", with_idle_clients):
        group = dist.new_group(timeout=datetime.timedelta(seconds=600))
    (dist.send if rank else dist.recv)(x := torch.tensor([rank + 0.0]), 1 - rank, group)
    same(x, [1])
    peers = group.engine.guard.peers
    if rank == 1:
        time.sleep(600)
    idle.extend(socket.create_connection(peers.beacons[1]) for _ in range(200))
    group.set_timeout(datetime.timedelta(seconds=2))
    with pytest.raises(dist.DistError, match="rank 1 did not make this call"):
        dist.barrier(group)


@on_ranks(2)
def test_messages_ignore_the_default_timeout_of_sockets(rank, world):
    socket.setdefaulttimeout(0.2)
    for _ in range(2):
        (dist.send if rank else dist.recv)(x := torch.tensor([rank + 0.0]), 1 - rank)
        same(x, [1])
        time.sleep(0.5)


def meet_in_threads(store, ranks, size, timeout):
    outcomes = {}

    def meet(rank):
        try:
            part = handshake.meet(store, rank, size, timeout)
            outcomes[rank] = handshake.exchange(part, "ranks", rank, size, rank)
        except handshake.AbsentError as error:
            outcomes[rank] = f"absent: {error.ranks}"

    threads = [threading.Thread(target=meet, args=(rank,)) for rank in ranks]
    for thread in threads:
        thread.start()
        time.sleep(0.02)
    for thread in threads:
        thread.join()
    return collections.Counter(map(str, outcomes.values()))


@pytest.mark.quick
def test_no_earlier_meeting_passes_for_a_later_one():
    store, draw = dist.HashStore(), random.Random(0)
    for absent in [None, 0, None, 2, None, 3, 0, None, None]:
        ranks = draw.sample([rank for rank in range(4) if rank != absent], 4 - (absent is not None))
        expected = "[0, 1, 2, 3]" if absent is None else f"absent: [{absent}]"
        assert meet_in_threads(store, ranks, 4, 30 if absent is None else 1) == {
            expected: len(ranks)
        }
