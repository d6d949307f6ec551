"""Print where the time of a small call goes, and its floor, on rank 0 of 2 on MULTICPU.

The floor is what any checked call on the device must do: one round trip between the ranks, and one
launch of a compiled program. It validates, pickles and guards nothing.
"""

import os
import statistics
import time
from unittest import mock

os.environ.update(PJRT_DEVICE="MULTICPU", CPU_NUM_DEVICES="2", TPU_SKIP_MDS_QUERY="1")

import numpy as np
import torch.distributed as dist
import torch_xla

from torch_xla_ext import Options
from torch_xla_ext.cli.bench import targets, workloads
from torch_xla_ext.guard.links import Links
from torch_xla_ext.multicpu.worker import Worker
from torch_xla_ext.schedule import programs

ROUNDS = 30


def spans_of(owner, name):
    """A list that gets the start and the end of each call of this method."""
    spans, method = [], getattr(owner, name)

    def timed(*args, **kwargs):
        start = time.perf_counter()
        result = method(*args, **kwargs)
        spans.append((start, time.perf_counter()))
        return result

    setattr(owner, name, timed)
    return spans


def floor_of(run, finish):
    """Replays the one launch that `run` makes. `finish` waits for its outputs."""
    with mock.patch.object(programs, "run", wraps=programs.run) as launches:
        run()
    [launch] = launches.call_args_list
    links = dist.group.WORLD.engine.guard.links

    def replay():
        links.combine(b"ballot", max, lambda ready: ready(60))
        finish(programs.run(*launch.args))

    return replay


def cases():
    """Each one's name, its calls in a round, and its variants. The last of those is the peer."""
    unchecked = dist.new_group(pg_options=Options(checks=False))
    gloo, stock = dist.new_group(backend="gloo"), dist.new_group(backend="xla")

    def reducing(backend, group=None):
        return workloads.tensors("all_reduce", 8, backend, group).run

    floor = floor_of(ours := reducing("xlax"), lambda _: workloads.settle())
    yield "all_reduce, 8 B", 40, {"xlax": ours, "floor": floor, "`xm`": reducing("xm")}

    for name, item in [("short strings", ["x" * 200] * 4), ("256 KiB", np.ones(1 << 18, np.uint8))]:
        ours, theirs = (
            workloads.objects(lambda _, item=item: item, *way).run
            for way in [("xlax", None), ("gloo", gloo)]
        )
        floor = floor_of(ours, lambda outputs: outputs[0].cpu())
        yield f"all_gather_object, {name}", 20, {"xlax": ours, "floor": floor, "Gloo": theirs}

    groups = {"xlax": None, "`checks=False`": unchecked, "stock": stock}
    yield "DDP step", 3, {name: targets.training_step(group) for name, group in groups.items()}


def main(rank):
    dist.init_process_group("xlax")
    round_trips, executions = spans_of(Links, "combine"), spans_of(Worker, "_execute")

    def stages(run):
        round_trips.clear()
        executions.clear()
        start = time.perf_counter()
        run()
        total = time.perf_counter() - start
        agreeing, device = (sum(b - a for a, b in spans) for spans in (round_trips, executions))
        return agreeing, device, total - agreeing - device, total

    lines = [
        "| Work | Variant | Round trips | Device | The rest | Total | Ratio |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for work, calls, runs in cases():
        samples = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                run()
                samples[name] += [stages(run) for _ in range(calls)]
        rows = {
            name: list(map(statistics.median, zip(*s, strict=True))) for name, s in samples.items()
        }
        *_, peer = rows.values()
        for name, row in rows.items():
            cells = [*(seconds * 1e3 for seconds in row), row[-1] / peer[-1]]
            lines.append(f"| {work} | {name} | {' | '.join(f'{x:.2f}' for x in cells)} |")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch_xla.launch(main, start_method="fork")
