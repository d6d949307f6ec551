"""A torchrun job of four ranks that loses one, resumes from its checkpoint, then loses its link.

Each rank leaves what it saw as JSON files in the folder given as the argument.
"""

import datetime
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_ext import CollectiveError

STEPS, FATAL_STEP, VICTIM = 6, 3, 3

folder = Path(sys.argv[1])
checkpoint = folder / "checkpoint.pt"
attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group("xlax", timeout=datetime.timedelta(seconds=300))
rank, device = dist.get_rank(), torch_xla.device()


def note(name, value):
    (folder / f"partial{rank}").write_text(json.dumps(value))
    (folder / f"partial{rank}").rename(folder / f"{name}{rank}.json")


def values():
    def mine(where=device):
        return (torch.arange(4) + 10 * rank).to(where)

    seen = {name: mine() for name in ("all_reduce", "broadcast", "all_to_all", "across", "recv")}
    seen["cpu"] = mine("cpu")
    dist.all_reduce(seen["all_reduce"])
    dist.all_reduce(seen["cpu"])
    dist.broadcast(seen["broadcast"], 3)
    dist.all_to_all_single(seen["all_to_all"], mine())
    across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    dist.all_reduce(seen["across"], group=across)
    sent = dist.isend(mine(), rank ^ 2)
    dist.recv(seen["recv"], rank ^ 2)
    sent.wait()
    seen["xm"] = xm.all_reduce("sum", mine())
    objects = [None] * 4
    dist.all_gather_object(objects, str(rank) * 10**5)
    return {name: x.cpu().tolist() for name, x in seen.items()} | {"objects": objects}


def train():
    first, weights = torch.load(checkpoint) if checkpoint.exists() else (0, torch.zeros(2))
    weights = weights.to(device)
    for step in range(first, STEPS):
        if (attempt, step, rank) == (0, FATAL_STEP, VICTIM):
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = torch.tensor([rank, step], dtype=torch.float32).to(device)
        dist.all_reduce(gradient)
        weights = 2 * weights + gradient
        if rank == 0:
            torch.save((step + 1, weights.cpu()), folder / "partial.pt")
            (folder / "partial.pt").rename(checkpoint)
        dist.barrier()
    return {"attempt": attempt, "first": first, "weights": weights.cpu().tolist()}


if attempt == 0:
    note("values", values())
try:
    note("trained", train())
except CollectiveError as error:
    note("killed", [error.culprits, str(error)])
    raise

while not (folder / "cut").exists():
    time.sleep(0.05)
dist.group.WORLD.set_timeout(datetime.timedelta(seconds=4))
try:
    dist.all_reduce(torch.ones(2).to(device))
except CollectiveError as error:
    note("cut", [error.culprits, str(error)])
