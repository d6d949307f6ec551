"""The child process of `xlax check`. It launches the ranks, or loads the TPU compiler."""

import datetime
import faulthandler
import json
import os
import signal
import sys
import threading
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist

from torch_xla_ext.cli.check.journal import Job, Name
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


def _compile(job: Job, topology: str) -> None:
    from torch_xla_ext.cli import tpu_compiler

    try:
        compiler = tpu_compiler.TpuCompiler(topology)
    except (ImportError, ValueError) as error:
        job.write("unable", error=str(error))
        return
    programs = list(tpu_compiler.lowerings(compiler.replicas))
    names = [Name("compile", call, type) for call, type, _ in programs]
    for number, index in job.select(names, 0, ranks=compiler.replicas):
        failed = _attempt(job, number, 0, partial(compiler.compile, programs[index][2].module()))
        status, detail = ("failed", "in the compiler") if failed else ("ok", "")
        job.write("done", case=number, status=status, detail=detail)


def _end_with_parent() -> None:
    """The parent holds the other end of stdin, and made this process the leader of its group."""
    os.read(0, 1)
    os.killpg(os.getpid(), signal.SIGKILL)


def main() -> None:
    job = Job(**json.loads(sys.argv[1]))
    faulthandler.enable(all_threads=False)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if job.topology is not None:
        _compile(job, job.topology)
        return
    import torch_xla

    torch_xla.launch(_rank, args=(job,), start_method="fork")


if __name__ == "__main__":
    main()
