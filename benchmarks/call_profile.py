"""Print where the time of a small call or step goes, and its floor, on rank 0 of 2 on MULTICPU.

A floor does only what no checked call on the device can leave out: one round trip between the
ranks, one launch of a compiled program, and what puts the result where the caller wants it.
"""

import os
import pickle
import statistics
import time
from unittest import mock

os.environ.update(PJRT_DEVICE="MULTICPU", CPU_NUM_DEVICES="2", TPU_SKIP_MDS_QUERY="1")

import numpy as np
import torch
import torch.distributed as dist
import torch_xla
from torch.optim.optimizer import register_optimizer_step_pre_hook

from torch_xla_ext.cli.bench import large_models, targets, workloads
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.multicpu.worker import Worker
from torch_xla_ext.schedule import programs
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.transport.device import DeviceFlight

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


def launch_of(run):
    """Repeats the round trip and the one launch that `run` makes, on any inputs."""
    with mock.patch.object(programs, "run", wraps=programs.run) as launches:
        run()
    [((program, _), _)] = launches.call_args_list
    guard, call = dist.group.WORLD.engine.guard, Call("floor", "")

    def launch(tensor):
        guard.agree(call)
        return programs.run(program, [tensor])[0]

    return launch, program


def all_reduce_floor(run):
    """It passes through torch's `dist.all_reduce`, and writes the result into the tensor."""
    (launch, _), group = launch_of(run), dist.new_group()

    def allreduce(tensors, _):
        tensors[0].copy_(launch(tensors[0]))

    group.allreduce = allreduce
    return workloads.tensors("all_reduce", 8, "xlax", group).run


def object_floor(run, item):
    """It pickles and unpickles, and reads on another thread so that its wait has a deadline."""
    launch, program = launch_of(run)
    [(width,)] = program.inputs

    def load(rows):
        return [pickle.loads(row) for row in rows.numpy().reshape(-1, width)]

    def gather():
        frame, data = np.empty(width, np.uint8), pickle.dumps(item, 5)
        frame.data[: len(data)] = data
        flight = DeviceFlight(current_rank().completion, launch(torch.from_numpy(frame)), load)
        flight.wait(60)
        flight.finish()

    return gather


def ddp_floor(stock):
    """The stock backend, with a launch at the end of the backward pass."""
    step = targets.training_step(stock)

    def cut_step():
        with register_optimizer_step_pre_hook(lambda *_: torch_xla.sync()):
            step()

    return cut_step


def cases():
    """Each one's name, its calls in a round, and its variants. The last of those is the peer."""
    gloo, stock = dist.new_group(backend="gloo"), dist.new_group(backend="xla")

    ours, theirs = (workloads.tensors("all_reduce", 8, way, None).run for way in ("xlax", "xm"))
    yield "all_reduce, 8 B", 40, {"xlax": ours, "floor": all_reduce_floor(ours), "`xm`": theirs}

    strings = [letter * 200 for letter in "abcd"]
    ways = ("xlax", None), ("gloo", gloo)
    ours, theirs = (workloads.objects(lambda _: strings, *way).run for way in ways)
    floor = object_floor(ours, strings)
    yield "all_gather_object, short strings", 20, {"xlax": ours, "floor": floor, "Gloo": theirs}

    ours, theirs = targets.training_step(None), targets.training_step(stock)
    yield "DDP step", 3, {"xlax": ours, "floor": ddp_floor(stock), "stock": theirs}

    sides = "xlax", large_models.XLA_FSDP
    yield "FSDP2 step of a small model", 1, {side: large_models.small_step(side) for side in sides}


def main(rank):
    dist.init_process_group("xlax")
    round_trips, executions = spans_of(Guard, "agree"), spans_of(Worker, "_execute")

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
