"""An SPMD checkpoint of one process, which has no group."""

import torch
import torch.distributed.checkpoint as dcp
import torch_xla.distributed.spmd as xs
import torch_xla.experimental.distributed_checkpoint as xc
import torch_xla.runtime as xr

from harness import on_ranks, same, shared_dir


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 4})
def test_a_shard_that_two_devices_hold_is_saved(rank, world):
    xr.use_spmd()
    values, mesh = torch.arange(16.0).view(4, 4), xs.Mesh(list(range(4)), (2, 2))
    saved, loaded = values.to("xla"), torch.zeros(4, 4)
    xs.mark_sharding(saved, mesh, (1, None))
    options = {"checkpoint_id": shared_dir() / "state", "no_dist": True}
    dcp.save({"w": saved}, planner=xc.SPMDSavePlanner(), **options)
    dcp.load({"w": loaded}, **options)
    same(loaded, values)
