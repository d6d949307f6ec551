"""Long runs that CI has no time for: `make soak ARGS="[--seed N] [calls] [ranks] [faults]"`."""

import argparse
import collections
import concurrent.futures
import contextlib
import datetime
import gc
import io
import multiprocessing
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import conftest  # noqa: F401  Makes this process the warm parent.
import pytest
import torch
import torch.distributed as dist

from torch_xla_ext import CollectiveError, fused

from harness import compiles, run_ranks, same

CALLS, WARM_UP = 20_000, 2_000
MAX_GROWTH_MIB = 8
FAULTS, AT_A_TIME = 50, 2
FROZEN_TIMEOUT, KILLED_TIMEOUT = 6, 600
WIDTH = 12


class Mix:
    """Calls in an order that the seed decides, each on new data and checked against the answer."""

    def __init__(self, rank, world, seed):
        self.rank, self.world = rank, world
        self.random = random.Random(seed)
        self.generator = torch.Generator().manual_seed(seed)
        self.half, _ = dist.new_subgroups(world // 2)
        self.kinds = [getattr(self, name) for name in vars(Mix) if name.startswith("call_")]

    def step(self, kind=None):
        kind = kind or self.random.choice(self.kinds)
        self.device = self.random.choice(["xla", "xla", "xla", "cpu"])
        self.root = self.random.randrange(self.world)
        shape = (self.world, self.world, WIDTH)
        self.data = torch.randint(1000, shape, generator=self.generator).float()  # Of all ranks.
        kind(self.data[self.rank].to(self.device, copy=True))

    def room(self, *shape):
        return torch.full(shape, -1.0).to(self.device)

    def objects(self):
        sizes = [self.random.choice([1, 100, 30_000]) for _ in range(self.world)]
        return [{"rank": r, "blob": self.random.randbytes(n)} for r, n in enumerate(sizes)]

    def call_all_reduce(self, x):
        dist.all_reduce(x)
        same(x, self.data.sum(0))

    def call_async_all_reduce(self, x):
        dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).wait()
        same(x, self.data.amax(0))

    def call_fused_all_reduce(self, x):
        with fused():
            dist.all_reduce(x)
        same(x, self.data.sum(0))

    def call_subgroup_all_reduce(self, x):
        dist.all_reduce(x, group=self.half)
        same(x, self.data[dist.get_process_group_ranks(self.half)].sum(0))

    def call_broadcast(self, x):
        dist.broadcast(x, self.root)
        same(x, self.data[self.root])

    def call_all_gather(self, x):
        out = self.room(*self.data.shape)
        dist.all_gather_into_tensor(out, x)
        same(out, self.data)

    def call_reduce_scatter(self, x):
        out = self.room(1, WIDTH)
        dist.reduce_scatter_tensor(out, x)
        same(out, self.data.sum(0)[self.rank, None])

    def call_all_to_all(self, x):
        out = self.room(*x.shape)
        dist.all_to_all_single(out, x)
        same(out, self.data[:, self.rank])

    def call_send_and_recv(self, x):
        out, source = self.room(*x.shape), (self.rank - 1) % self.world
        sent = dist.isend(x, (self.rank + 1) % self.world)
        dist.recv(out, source)
        sent.wait()
        same(out, self.data[source])

    def call_barrier(self, x):
        dist.barrier()

    def call_all_gather_object(self, x):
        objects, out = self.objects(), [None] * self.world
        dist.all_gather_object(out, objects[self.rank])
        assert out == objects

    def call_broadcast_object_list(self, x):
        objects = self.objects()
        out = list(objects) if self.rank == self.root else [None] * self.world
        dist.broadcast_object_list(out, self.root)
        assert out == objects

    def call_scatter_object_list(self, x):
        objects, out = self.objects(), [None]
        dist.scatter_object_list(out, objects if self.rank == self.root else None, self.root)
        assert out == [objects[self.rank]]


def usage():
    dist.barrier()
    time.sleep(0.5)  # The threads of finished calls end.
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])

    def fewest(folder):  # A peer's probe holds a descriptor for a moment.
        return min(time.sleep(0.01) or len(os.listdir(folder)) for _ in range(10))

    return {
        "MiB": round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, 1),
        "threads": fewest("/proc/self/task"),
        "descriptors": fewest("/proc/self/fd"),
        "compiles": compiles(),
    }


def many_calls(seed):
    def main(rank, world):
        mix, samples = Mix(rank, world, seed), {}
        for count in range(1, CALLS + 1):
            mix.step()
            if count in (WARM_UP, CALLS // 2, CALLS):
                samples[count] = usage()
        return samples

    ranks = run_ranks(main, 4, timeout=120, deadline=1800)
    for rank, samples in enumerate(ranks):
        for count, sample in samples.items():
            print(f"  rank {rank} after {count:6} calls: {sample}")
    for samples in ranks:
        first, last = samples[WARM_UP], samples[CALLS]
        assert last["MiB"] - first["MiB"] < MAX_GROWTH_MIB, "memory grew"
        for name in ("threads", "descriptors", "compiles"):
            assert last[name] <= first[name], f"{name} grew"


def many_ranks(seed):
    def main(rank, world):
        mix = Mix(rank, world, seed)
        for kind in mix.kinds * 4:
            mix.step(kind)
        return 4 * len(mix.kinds)

    print(f"  16 ranks made {run_ranks(main, 16, timeout=300, deadline=900)[0]} calls each")


def fault_run(seed, port):
    """Returns the signal, and the seconds from it until the last survivor had named the victim."""
    choose = random.Random(seed)
    victim, how = choose.randrange(4), choose.choice(["KILL", "STOP"])
    fatal_call, delay = choose.randrange(20), choose.uniform(0, 0.05)

    def main(rank, world):
        mix = Mix(rank, world, seed)
        dist.barrier()
        timeout = KILLED_TIMEOUT if how == "KILL" else FROZEN_TIMEOUT
        for group in (dist.group.WORLD, mix.half):
            group.set_timeout(datetime.timedelta(seconds=timeout))
        stamp = Path(os.environ["SHARED_DIR"], "stamp")
        with pytest.raises(CollectiveError) as caught:
            for count in range(sys.maxsize):
                if (rank, count) == (victim, fatal_call):  # From outside, so the GIL has no say.
                    script = f"sleep {delay:.4f}; touch {stamp}; kill -{how} {os.getpid()}"
                    subprocess.Popen(["sh", "-c", script])
                mix.step()
        assert caught.value.culprits == [victim], str(caught.value)
        seconds = time.time() - stamp.stat().st_mtime
        assert how == "STOP" or seconds < 10, f"named after {seconds:.1f} s: {caught.value}"
        dist.destroy_process_group()
        return seconds

    with contextlib.redirect_stdout(io.StringIO()) as output:
        try:
            times = run_ranks(main, 4, victims=[victim], env={"MASTER_PORT": port}, timeout=120)
        except pytest.fail.Exception as failure:
            return "failed", f"seed {seed}, {how} of rank {victim}: {failure}\n{output.getvalue()}"
    return how, max(seconds for seconds in times if seconds is not None)


def quiet_ports():
    """Free ports below the ephemeral range, where another run's connection cannot take them."""
    for port in range(random.randrange(20_000, 30_000), 32_768):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


def many_faults(seed):
    outcomes = collections.defaultdict(list)
    seeds = range(seed, seed + FAULTS)
    with concurrent.futures.ProcessPoolExecutor(
        AT_A_TIME, multiprocessing.get_context("fork")
    ) as pool:
        for how, outcome in pool.map(fault_run, seeds, quiet_ports()):
            outcomes[how].append(outcome)
            if how == "failed":
                print(outcome)
    for how, name in [("KILL", "killed"), ("STOP", "frozen")]:
        if times := sorted(outcomes[how]):
            median, worst = times[len(times) // 2], times[-1]
            print(f"  {len(times)} {name}: named in {median:.1f} s (median), {worst:.1f} s (worst)")
    assert not outcomes["failed"], f"{len(outcomes['failed'])} of {FAULTS} runs failed"


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    parts = {"calls": many_calls, "ranks": many_ranks, "faults": many_faults}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; the default is all")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"expected parts among {list(parts)}, got {sorted(unknown)}")
    for name in arguments.parts or parts:
        print(f"{name}:")
        start = time.monotonic()
        parts[name](arguments.seed)
        print(f"  passed in {time.monotonic() - start:.0f} s")
