"""The child process of `xlax check`. It launches the ranks, or loads the TPU compiler."""

import datetime
import faulthandler
import json
import os
import sys
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from torch_xla_ext.cli.check import startup
from torch_xla_ext.cli.check.journal import Job, Name, Reader, end_with_parent
from torch_xla_ext.errors import name_ranks


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"[:1000]


def _attempt(job: Job, number: int, rank: int, run: Callable[[], object]) -> bool:
    """Whether the case failed here."""
    job.write("start", case=number, rank=rank)
    try:
        run()
    except Exception as error:
        job.write("result", case=number, rank=rank, error=_describe(error))
        return True
    job.write("result", case=number, rank=rank, error=None)
    return False


def _rank(_: int, job: Job) -> None:
    from torch_xla_ext.cli.check.cases import cases

    timeout = datetime.timedelta(seconds=job.timeout)
    try:
        dist.init_process_group("xlax", timeout=timeout)
    except Exception as error:
        job.write("unable", error=f"init_process_group failed with {_describe(error)}")
        raise
    rank, size = dist.get_rank(), dist.get_world_size()
    everything = cases(size, timeout)
    for number, index in job.select([case.name for case in everything], rank, ranks=size):
        case = everything[index]
        if case.skip:
            job.write("done", case=number, status="skipped", detail=case.skip)
            continue
        if case.run is None:
            continue
        failed = torch.zeros(size, dtype=torch.int32)
        failed[rank] = _attempt(job, number, rank, case.run)
        try:  # On the host. It also shows that the group is fit for the next case.
            dist.all_reduce(failed)
        except Exception as error:
            job.write("broken", case=number, rank=rank, error=_describe(error))
            threading.Event().wait()  # If this rank left, it would look like a crash.
        culprits = failed.nonzero().flatten().tolist()
        status, detail = ("failed", f"on {name_ranks(culprits)}") if culprits else ("ok", "")
        job.write("done", case=number, status=status, detail=detail)
    dist.destroy_process_group()


def _run_here(job: Job, number: int, run: Callable[[], object], where: str) -> None:
    status, detail = ("failed", where) if _attempt(job, number, 0, run) else ("ok", "")
    job.write("done", case=number, status=status, detail=detail)


def _start_with_torchrun(job: Job) -> None:
    """The last cases, which the ranks have left undone so as to free their devices."""
    events = Reader(Path(job.journal)).news()
    plan = next(event for event in events if event["kind"] == "plan")
    done = {event["case"] for event in events if event["kind"] == "done"}
    for number, name in enumerate(map(Name._make, plan["names"])):
        if number >= job.first and number not in done:
            launch = partial(startup.launch, name, plan["ranks"])
            _run_here(job, number, launch, "under `xlax run`")


def _compile(job: Job, topology: str) -> None:
    os.environ["PJRT_DEVICE"] = "CPU"  # It only traces.
    from torch_xla_ext.cli.tpu.compiler import TpuCompiler

    try:
        compiler = TpuCompiler(topology)
    except (ImportError, ValueError) as error:
        job.write("unable", error=str(error))
        return
    from torch_xla_ext.cli.tpu.lowerings import lowerings
    from torch_xla_ext.cli.tpu.steps import training_steps

    def judge(write: Callable[[], bytes]) -> None:
        compiler.judge(write())

    modules = [(call, type, each.module) for call, type, each in lowerings(compiler.replicas)]
    modules += training_steps(compiler.replicas)
    names = [Name("compile", call, type) for call, type, _ in modules]
    for number, index in job.select(names, 0, ranks=compiler.replicas):
        _run_here(job, number, partial(judge, modules[index][2]), "in the compiler")


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    faulthandler.enable(all_threads=False)
    end_with_parent()
    if job.topology is not None:
        _compile(job, job.topology)
        return
    import torch_xla

    torch_xla.launch(_rank, args=(job,), start_method="fork")
    _start_with_torchrun(job)


if __name__ == "__main__":
    main()
