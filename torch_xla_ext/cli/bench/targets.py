"""The project's speed targets, each a ratio to a peer in the same run."""

import contextlib
import functools
import random
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torch_xla_ext import fused
from torch_xla_ext.cli.bench import workloads
from torch_xla_ext.cli.bench.report import Row, target
from torch_xla_ext.cli.bench.timing import Clock

_Run = Callable[[], object]
# Many short rounds, so that a noisy machine slows both sides alike.
_RACE_SECONDS = 10


def _training_step(group: Any, region: Callable[[], Any] = contextlib.nullcontext) -> _Run:
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0.0, batch_first=True)
    net = torch.nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).to("xla")
    ddp = DistributedDataParallel(net, process_group=group, gradient_as_bucket_view=True)
    optimizer, batch = torch.optim.SGD(ddp.parameters(), 0.01), torch.randn(8, 32, 64)

    def step() -> None:
        with region():
            optimizer.zero_grad()
            ddp(batch.to("xla")).square().mean().backward()
            optimizer.step()
        workloads.settle()

    return step


def measure(clock: Clock, groups: dict[str, Any], only: str) -> Iterator[Row]:
    lengths = random.Random(dist.get_rank())
    array = np.ones(32 << 20, np.uint8)

    def strings(_: int) -> list[str]:
        return ["x" * lengths.randrange(20, 400) for _ in range(4)]

    def gathering(make: Callable[[int], Any], backend: str) -> _Run:
        return workloads.objects(make, backend, groups.get(backend)).run

    def moving(call: str, backend: str) -> _Run:
        return workloads.tensors(call, 4 << 20, backend, groups.get(backend)).run

    def training(region: Callable[[], Any], backend: str) -> _Run:
        return _training_step(
            groups[backend], region if backend == "xlax" else contextlib.nullcontext
        )

    part = functools.partial
    # What, how to make it for a backend, the peer, the limit, calls a round, what else is limited.
    targets: list[tuple[str, Callable[[str], _Run], str, float, int, str | None]] = [
        (
            "all_gather_object, short strings",
            part(gathering, strings),
            "mesh_reduce",
            0.05,
            5,
            None,
        ),
        ("all_gather_object, short strings", part(gathering, strings), "gloo", 1.5, 100, None),
        (
            "all_gather_object, 32 MiB array",
            part(gathering, lambda _: array),
            "gloo",
            1,
            1,
            "peak_bytes",
        ),
        ("all_reduce, 4 MiB", part(moving, "all_reduce"), "xm", 1.25, 10, None),
        ("scatter, 4 MiB", part(moving, "scatter"), "xla", 1.1, 10, None),
        ("gather, 4 MiB", part(moving, "gather"), "xla", 1.1, 10, None),
        ("DDP step", part(training, contextlib.nullcontext), "xla", 1.15, 3, None),
        ("DDP step in fused()", part(training, fused), "xla", 1.05, 3, "executions"),
    ]
    for name, make, peer, limit, calls, also in targets:
        if only not in name:
            continue
        runs = [make("xlax"), make(peer)]
        clock.race(runs, [4, 4], 1)
        if also:
            ours, theirs = (clock.one_call(run)[also] for run in runs)
            label, unit = ("peak memory", "B") if also == "peak_bytes" else (also, "")
            yield target(f"{name}: {label}", peer, ours, theirs, 1, unit)
        a_round = calls * sum(clock.race(runs, [calls, calls], 1))
        ours, theirs = clock.race(runs, [calls, calls], max(int(_RACE_SECONDS / a_round), 11))
        yield target(name, peer, ours, theirs, limit)


def matmul_times() -> Iterator[float]:
    x, weight = torch.randn(1024, 1024).to("xla"), (torch.randn(1024, 1024) / 32).to("xla")
    while True:
        start = time.perf_counter()
        for _ in range(4):
            x = (x @ weight).tanh()
        workloads.settle()
        yield time.perf_counter() - start
