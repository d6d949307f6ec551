"""The cases that every rank of `xlax check` runs, in the same order."""

import datetime
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext.cli import catalog
from torch_xla_ext.cli.check.journal import START_UPS, Name
from torch_xla_ext.schedule.completion import execution_counts
from torch_xla_ext.schedule.rank import current_rank, fused

_OBJECT_CALLS = (
    "all_gather_object",
    "gather_object",
    "broadcast_object_list",
    "scatter_object_list",
)
_OBJECT_BYTES = {"small": 5, "40 KB": 40_000, "3 MB": 3_000_000}


class Case(NamedTuple):
    name: Name
    run: Callable[[], None] | None  # None if it needs the devices for ranks of its own.
    skip: str | None = None


def _fused(names: Sequence[str]) -> None:
    trials = [(name, next(catalog.trials(name))) for name in names]
    with fused():
        outcomes = [(trial, catalog.CALLS[name](trial).run()) for name, trial in trials]
    for trial, outcome in outcomes:
        trial.verify(outcome)


def _fused_in_graphs_that_differ() -> None:
    """Each rank compiles another program, which only the hardware can show to be safe."""
    trial = catalog.Trial(shape=(256, 256), op="SUM")
    x = trial.put(trial.data(trial.rank))
    with fused():
        for _ in range(trial.rank % 4):
            x = x.t().clamp(-8, 8).t()
        dist.all_reduce(x)
    trial.verify([(x, trial.reduced())])


def _objects(call: str, size: int, group: Any = None) -> None:
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    index, root = dist.get_rank(group), ranks[-1]
    is_root = dist.get_rank() == root
    objects = [{"rank": r, "data": bytes([r % 256, 1, 255]) * (size // 3 + r)} for r in ranks]
    received: list[Any] = [None] * len(ranks)
    if call == "all_gather_object":
        dist.all_gather_object(received, objects[index], group)
    elif call == "gather_object":
        dist.gather_object(objects[index], received if is_root else None, root, group)
        objects = objects if is_root else []
        received = received if is_root else []
    elif call == "broadcast_object_list":
        objects = objects[-2:]
        received = list(objects) if is_root else received[-2:]
        dist.broadcast_object_list(received, root, group)
    else:
        received = [None]
        dist.scatter_object_list(received, objects if is_root else None, root, group)
        objects = [objects[index]]
    if received != objects:
        raise AssertionError(f"expected {objects!r:.120} but got {received!r:.120}")


def _barrier() -> None:
    """The ranks time themselves from a meeting, since hosts share no clock."""
    began = time.monotonic()
    dist.all_reduce(torch.zeros(1))
    if dist.get_rank() == 0:
        time.sleep(0.5)
    dist.barrier()
    if time.monotonic() - began < 0.5:
        raise AssertionError("barrier returned before rank 0 had entered it")


def on_device() -> None:
    """Right answers that came over the host would prove nothing about the device."""
    before = execution_counts()[0]
    _objects("all_gather_object", 5)
    if execution_counts()[0] == before:
        raise AssertionError("the collective went over the host: it launched no program")


def _lacks(dtype: torch.dtype) -> str | None:
    is_missing = dtype == torch.complex128 and xr.device_type() == "TPU"
    return "a TPU has no complex128" if is_missing else None


def _world(size: int) -> Iterator[Case]:
    alone = "one rank has nobody to talk to" if size == 1 else None
    yield Case(Name("world", "collectives run on the device"), on_device, alone)
    for call in catalog.CALLS:
        for dtype in catalog.DTYPES:
            name = Name("world", call, str(dtype).removeprefix("torch."))
            yield Case(name, functools.partial(catalog.verify, call, dtype=dtype), _lacks(dtype))
    # A compiler picks other algorithms for large tensors than for a few elements.
    for call in catalog.LOWERED:
        large = functools.partial(catalog.verify, call, shape=(256, 256))
        yield Case(Name("world", "large tensors", call), large)
    yield Case(Name("world", "barrier"), _barrier)
    for call in _OBJECT_CALLS:
        for label, length in _OBJECT_BYTES.items():
            yield Case(Name("objects", call, label), functools.partial(_objects, call, length))
    for call in catalog.CALLS:
        yield Case(Name("fused", "each call", call), functools.partial(_fused, [call]))
    everything = functools.partial(_fused, list(catalog.CALLS))
    yield Case(Name("fused", "all calls in one graph"), everything)
    yield Case(Name("fused", "graphs that differ"), _fused_in_graphs_that_differ)


def _groups(size: int, timeout: datetime.timedelta) -> Iterator[Case]:
    ranks, half = list(range(size)), size // 2
    members = {
        "halves": [ranks[:half], ranks[half:]],
        "strided": [ranks[0::2], ranks[1::2]],
        "lone subgroup": [ranks[half:]],
        "untiled": [ranks[1:]],
    }

    @functools.cache
    def own_group(kind: str) -> Any:
        groups = [(part, dist.new_group(part, timeout)) for part in members[kind]]
        return next((group for part, group in groups if dist.get_rank() in part), None)

    def run(kind: str, call: str, **settings: Any) -> None:
        """A rank in no group goes on to wait on the host, with its device idle."""
        if (group := own_group(kind)) is None:
            return
        if call in _OBJECT_CALLS:
            _objects(call, _OBJECT_BYTES["40 KB"], group)
        else:
            catalog.verify(call, group=group, **settings)

    for kind in members:
        if kind == "untiled":
            skip = "needs at least 3 ranks" if size < 3 else None
        else:
            skip = "needs an even number of ranks, at least 4" if size < 4 or size % 2 else None
        if kind == "lone subgroup" and not skip and not current_rank().launches_alone:
            skip = "members cannot launch alone on this device, so subgroups take the host route"
        lowered = *catalog.LOWERED, "all_gather_object"
        for call in lowered:
            yield Case(Name(kind, "each lowering", call), functools.partial(run, kind, call), skip)
        if kind != "lone subgroup":
            continue
        for call in (*catalog.CALLS, *_OBJECT_CALLS):
            if call not in lowered:
                name = Name(kind, "other calls", call)
                yield Case(name, functools.partial(run, kind, call), skip)
        for call in catalog.LOWERED:  # These have forms of their own, as do bitwise operators.
            for dtype in (torch.int64, torch.float64):
                name = Name(kind, "64 bits", f"{call} {str(dtype).removeprefix('torch.')}")
                yield Case(name, functools.partial(run, kind, call, dtype=dtype), skip)


def cases(size: int, timeout: datetime.timedelta) -> list[Case]:
    skip = "needs a job on one host" if xr.local_process_count() != size else None
    skip = "needs a process for each rank" if current_rank().has_siblings else skip
    return [*_world(size), *_groups(size, timeout), *(Case(n, None, skip) for n in START_UPS)]
