"""Print where the time of a 4 MiB scatter and gather goes, on rank 0 of 2 on MULTICPU."""

import os
import statistics
import time

os.environ.update(PJRT_DEVICE="MULTICPU", CPU_NUM_DEVICES="2", TPU_SKIP_MDS_QUERY="1")

import torch.distributed as dist
import torch_xla

from torch_xla_ext import Options
from torch_xla_ext.cli.bench import workloads
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.multicpu.worker import Worker

ROUNDS, CALLS = 60, 20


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


def main(rank):
    dist.init_process_group("xlax")
    groups = {
        "xlax": None,
        "xlax, `checks=False`": dist.new_group(pg_options=Options(checks=False)),
        "stock": dist.new_group(backend="xla"),
    }
    agreements, programs = spans_of(Guard, "agree"), spans_of(Worker, "_execute")

    def stages(run):
        agreements.clear()
        programs.clear()
        start = time.perf_counter()
        run()
        end, began, ended = time.perf_counter(), programs[0][0], programs[-1][1]
        agreeing = sum(b - a for a, b in agreements)
        return began - start - agreeing, agreeing, ended - began, end - ended, end - start

    lines = [
        "| Call | Backend | Launching | Agreeing | Device | Finishing | Total | Ratio |",
        "|---|---|--:|--:|--:|--:|--:|--:|",
    ]
    for call in ("scatter", "gather"):
        runs = {name: workloads.tensors(call, 4 << 20, name, g).run for name, g in groups.items()}
        samples = {name: [] for name in runs}
        for _ in range(ROUNDS):
            for name, run in runs.items():
                run()
                samples[name] += [stages(run) for _ in range(CALLS)]
        rows = {
            name: list(map(statistics.median, zip(*s, strict=True))) for name, s in samples.items()
        }
        for name, row in rows.items():
            cells = [*(seconds * 1e3 for seconds in row), row[-1] / rows["stock"][-1]]
            lines.append(f"| {call} | {name} | {' | '.join(f'{x:.2f}' for x in cells)} |")
    if rank == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    torch_xla.launch(main, start_method="fork")
