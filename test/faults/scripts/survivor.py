"""A job of three ranks that loses rank 1 in an all_reduce. Rank 0 handles the error; rank 2 not."""

import datetime
import os
import signal

import torch
import torch.distributed as dist

from torch_xla_ext import CollectiveError
from torch_xla_ext.transport.device import Device

dist.init_process_group("xlax", timeout=datetime.timedelta(seconds=200))
rank, how = dist.get_rank(), signal.Signals[os.environ["LOST_BY"]]
weights = torch.ones(2).to("xla")
dist.all_reduce(weights)
dist.barrier()
if how == signal.SIGSTOP:
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
if rank == 1:  # After the agreement, so the others' devices are in the collective.
    Device.start = lambda *_: os.kill(os.getpid(), how)
try:
    dist.all_reduce(loss := torch.ones(2).to("xla"))
    loss.cpu()
except CollectiveError as error:
    print(f"rank {rank} blames {error.culprits} and holds {weights.cpu().tolist()}", flush=True)
    if rank == 2:
        raise
