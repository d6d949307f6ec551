"""Trains a sharded model under SPMD, checkpoints it, and evaluates the restored copy.

Two processes with four devices each, on any machine:

    PJRT_DEVICE=MULTICPU CPU_NUM_DEVICES=8 torchrun --nproc-per-node 2 examples/spmd.py
"""

import shutil
import tempfile

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch_xla.experimental.distributed_checkpoint import CheckpointManager

from torch_xla_ext import ShardedDeviceLoader


def make_points(count):
    """Points in the plane. The label says whether both coordinates have the same sign."""
    points = torch.randn(count, 2)
    return TensorDataset(points, (points.prod(1) > 0).long())


def make_model(mesh):
    model = nn.Sequential(nn.Linear(2, 32), nn.ReLU(), nn.Linear(32, 2)).to(torch_xla.device())
    xs.mark_sharding(model[0].weight, mesh, ("model", None))
    xs.mark_sharding(model[2].weight, mesh, (None, "model"))
    return model


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main():
    xr.use_spmd()  # Before the process group.
    dist.init_process_group("xlax")
    torch.manual_seed(0)  # All processes must build the same data and the same weights.
    devices = xr.global_runtime_device_count()
    mesh = xs.Mesh(list(range(devices)), (devices // 2, 2), ("data", "model"))
    by_rows = xs.ShardingSpec(mesh, ("data", None))

    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, xr.addressable_runtime_device_count())
    report(f"devices in each process: {counts}")

    def load(data, **settings):
        loader = DataLoader(data, batch_size=32, **settings)  # 32 for each process.
        return ShardedDeviceLoader(loader, torch_xla.device(), input_sharding=by_rows)

    train, test = load(make_points(512), shuffle=True), load(make_points(101))
    model = make_model(mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for epoch in range(8):
        for points, labels in train:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(points), labels)
            loss.backward()
            optimizer.step()
        report(f"epoch {epoch}: loss {loss.item():.3f}")

    # Across hosts, use a folder that all of them can reach.
    folder = [tempfile.mkdtemp() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(folder)
    checkpoints = CheckpointManager(folder[0], save_interval=1, chkpt_on_preemption=False)
    checkpoints.save(0, model.state_dict())
    restored = make_model(mesh)
    state = restored.state_dict()
    checkpoints.restore(0, state)
    restored.load_state_dict(state)

    hits = []
    with torch.no_grad():
        for points, labels in test:
            hits += test.gather(restored(points).argmax(1) == labels).tolist()
    report(f"the restored model is right on {sum(hits)} of {len(hits)} points")

    dist.barrier()
    if dist.get_rank() == 0:
        shutil.rmtree(folder[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
