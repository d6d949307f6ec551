"""The project's speed targets, each a ratio to a peer in the same run."""

import functools
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from torch_xla_ext import fused
from torch_xla_ext._compat import torch_2_8
from torch_xla_ext.cli.bench import large_models, workloads
from torch_xla_ext.cli.bench.report import Row, size_text, target
from torch_xla_ext.cli.bench.timing import Clock

_Run = Callable[[], object]
_PACKAGE = f"{Path(__file__).parents[2]}/"
# Many short rounds, so that a noisy machine slows both sides alike.
_RACE_SECONDS = 6
_COPIES = "copy_ and .to(), with nothing in flight"
_HELD = "all_reduce after a long computation, until it returns"
_CALLS = "Python calls in the package for a repeated all_reduce"
_SMALL_FSDP = "FSDP2 step of a small model"
_LIVE = "all_reduce, with 10,000 live tensors"


class _Race(NamedTuple):
    name: str
    make: Callable[[str], _Run]  # For "xlax", or for the peer.
    peer: str
    limit: float
    calls: int  # In each round.
    also: str | None = None  # What else of one call must not exceed the peer's.


def training_step(group: Any, region: Callable[[], Any] = nullcontext) -> _Run:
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


def _layers(region: Callable[[], Any]) -> _Run:
    """20 layers, with a small all-reduce between each two."""
    weights = [(torch.randn(512, 512) / 23).to("xla") for _ in range(20)]
    batch = torch.randn(256, 512).to("xla")

    def step() -> None:
        with region():
            x = batch
            for weight in weights:
                x = (x @ weight).tanh()
                dist.all_reduce(mean := x.mean(0), dist.ReduceOp.AVG)
                x = x - mean
        workloads.settle()

    return step


def _copy_cost(clock: Clock) -> Iterator[Row]:
    """Only a process's first measurement can have a time from before its first collective."""
    x, y = torch.ones(8).to("xla"), torch.ones(8).to("xla")
    runs = [lambda: y.copy_(x.to(torch.float64)), lambda: x + x + x]

    def relative() -> float:  # The two times are far apart, so each is set against other work.
        copying, adding = clock.race(runs, [200, 200], 60)
        return copying / adding

    before = relative()
    dist.all_reduce(torch.ones(1).to("xla"))
    yield target(_COPIES, "before any collective", relative(), before, 1.1, "")


def _held_share(clock: Clock) -> Iterator[Row]:
    x, times = torch.eye(1200).to("xla"), []
    for _ in range(8):
        dist.barrier()
        start = time.perf_counter()
        dist.all_reduce(total := (x @ x @ x @ x @ x @ x).sum())
        returned = time.perf_counter()
        total.item()
        ended = time.perf_counter()
        times.append((clock.worst(returned - start), clock.worst(ended - start)))
    held, whole = map(statistics.median, zip(*times[1:], strict=True))
    yield target(_HELD, "until the result", held, whole, 0.2)


def _live_tensors(clock: Clock) -> Iterator[Row]:
    x, times = torch.zeros(2).to("xla"), []

    def ready() -> None:
        dist.all_reduce(x)
        x.cpu()

    for count in (0, 10_000) * 5:
        live = [torch.zeros(2).to("xla") for _ in range(count)]
        ready()
        times.append(clock.race([ready], [20], 5)[0])
        del live
    few, many = statistics.median(times[::2]), statistics.median(times[1::2])
    yield target(_LIVE, "with none", many, few, 1.2)


def _python_calls(clock: Clock) -> Iterator[Row]:
    x, counts, files = torch.zeros(2).to("xla"), [], []

    def note(frame: FrameType, event: str, _: object) -> None:
        if event == "call":
            files.append(frame.f_code.co_filename)

    for _ in range(30):
        files.clear()
        sys.setprofile(note)
        dist.all_reduce(x)
        sys.setprofile(None)
        counts.append(sum(file.startswith(_PACKAGE) for file in files))
    yield target(_CALLS, "none", clock.worst(statistics.median(counts)), 1, 30, "")


def _races(groups: dict[str, Any]) -> Iterator[_Race]:
    lengths = random.Random(dist.get_rank())

    def strings(_: int) -> list[str]:
        return ["x" * lengths.randrange(20, 400) for _ in range(4)]

    def gathering(make: Callable[[int], Any], backend: str) -> _Run:
        return workloads.objects(make, backend, groups.get(backend)).run

    def gathering_array(size: int, backend: str) -> _Run:
        array = np.ones(size, np.uint8)
        return gathering(lambda _: array, backend)

    def moving(call: str, size: int, backend: str) -> _Run:
        return workloads.tensors(call, size, backend, groups.get(backend)).run

    def training(region: Callable[[], Any], backend: str) -> _Run:
        return training_step(groups[backend], region if backend == "xlax" else nullcontext)

    part, ranks = functools.partial, dist.get_world_size()
    for size in (256 << 10, 1 << 20, 4 << 20):
        name = f"all_gather_object, {size_text(size)} array, {ranks} ranks"
        yield _Race(name, part(gathering_array, size), "gloo", 1, 5)
    name = "all_gather_object, short strings"
    yield _Race(name, part(gathering, strings), "mesh_reduce", 0.05, 5)
    yield _Race(name, part(gathering, strings), "gloo", 0.8, 100)
    name = "all_gather_object, 32 MiB array"
    yield _Race(name, part(gathering_array, 32 << 20), "gloo", 0.4, 1, "peak_bytes")
    yield _Race("all_reduce, 8 B", part(moving, "all_reduce", 8), "xm", 1.1, 100)
    yield _Race("all_reduce, 4 MiB", part(moving, "all_reduce", 4 << 20), "xm", 1.05, 10)
    for call in ("scatter", "gather"):
        yield _Race(f"{call}, 4 MiB", part(moving, call, 4 << 20), "xla", 1.1, 10)
    yield _Race("DDP step", part(training, nullcontext), "xla", 1.1, 3)
    yield _Race("DDP step in fused()", part(training, fused), "xla", 1.05, 3, "executions")
    yield _Race(
        "20 layers with isolated calls",
        lambda side: _layers(nullcontext if side == "xlax" else fused),
        *("fused()", 1.5, 2),
    )
    if torch_2_8.HAS_DTENSOR:
        yield _Race(_SMALL_FSDP, large_models.small_step, large_models.XLA_FSDP, 1.2, 2)


def _run_race(clock: Clock, race: _Race) -> Iterator[Row]:
    runs, calls = [race.make("xlax"), race.make(race.peer)], [race.calls] * 2
    clock.race(runs, [4, 4], 1)
    if race.also:
        ours, theirs = (clock.one_call(run)[race.also] for run in runs)
        label, unit = ("peak memory", "B") if race.also == "peak_bytes" else (race.also, "")
        yield target(f"{race.name}: {label}", race.peer, ours, theirs, 1, unit)
    a_round = race.calls * sum(clock.race(runs, calls, 1))
    ours, theirs = clock.race(runs, calls, max(int(_RACE_SECONDS / a_round), 11))
    yield target(race.name, race.peer, ours, theirs, race.limit)


def measure(clock: Clock, groups: dict[str, Any], only: str) -> Iterator[Row]:
    figures = {_COPIES: _copy_cost, _HELD: _held_share, _LIVE: _live_tensors, _CALLS: _python_calls}
    for name, figure in figures.items():
        if only in name:
            yield from figure(clock)
    for race in _races(groups):
        if only in race.name:
            yield from _run_race(clock, race)
