"""`torch.distributed.checkpoint` across layouts, rank counts and devices."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import staging
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor import parallel as tp

from harness import ROOT, free_port, on_shared_ranks, python, run_ranks, same, shared_dir
from parallel_helpers import adam, mesh_of, mlps, same_weights, shard, train, whole


def state_of(model, optimizer):
    return dict(zip("mo", states.get_state_dict(model, optimizer), strict=True))


def resume(model, folder, **options):
    """Load two steps, make a third, and compare with three steps on the CPU."""
    optimizer, twin = adam(model), mlps(5)[1]
    dcp.load(state := state_of(model, optimizer), checkpoint_id=folder)
    states.set_state_dict(
        model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"]
    )
    train(model, optimizer, [2], **options)
    train(twin, adam(twin), device="cpu")
    same_weights(model, twin)


def test_a_checkpoint_loads_into_other_layouts_and_a_cpu_job(tmp_path):
    def save(rank, world):
        model = shard(mlps(5)[0], mesh_of())
        train(model, optimizer := adam(model), range(2), part=(rank, world))
        saving = dcp.async_save(state_of(model, optimizer), checkpoint_id=tmp_path)
        train(model, optimizer, [7], part=(rank, world))  # It must not reach the checkpoint.
        saving.result()
        resume(shard(mlps(5)[0], mesh_of()), tmp_path, part=(rank, world))
        model = mlps(5)[0].to("xla")
        tp.parallelize_module(model[0], mesh_of(), tp.ColwiseParallel(use_local_output=False))
        tp.parallelize_module(model[2], mesh_of(), tp.RowwiseParallel())
        resume(model, tmp_path)

    def on_one_rank(rank, world):
        resume(shard(mlps(5)[0], mesh_of()), tmp_path)

    run_ranks(save, 2)
    run_ranks(on_one_rank, 1)
    run_ranks(lambda *_: resume(mlps(5)[0], tmp_path, device="cpu"), 1, backend="gloo")


SAVES = {
    "save": lambda state, to: dcp.save(state, checkpoint_id=to),
    "threads": lambda state, to: dcp.save(
        state, storage_writer=dcp.FileSystemWriter(to, thread_count=2)
    ),
    "async": lambda state, to: dcp.async_save(state, checkpoint_id=to),
    "async, staged by the writer": lambda state, to: dcp.async_save(
        state, storage_writer=dcp.FileSystemWriter(to)
    ),
    "async, staged on a thread": lambda state, to: dcp.async_save(
        state,
        checkpoint_id=to,
        async_stager=staging.DefaultStager(staging.StagingOptions(False, False, True, False)),
    ),
}


@pytest.mark.parametrize("way", SAVES)
@on_shared_ranks(2)
def test_values_that_are_still_pending_are_saved(rank, world, way):
    def state(scale, dim):
        made = {f"rows {n}": torch.arange(n * 3.0).view(n, 3) for n in (1, 3, 4)}
        made = {name: distribute_tensor(x, mesh_of(), [Shard(dim)]) for name, x in made.items()}
        made["plain"] = torch.arange(4).to("xla", torch.bfloat16)
        return {name: x * scale for name, x in made.items()}

    saving = SAVES[way](saved := state(2, 0), shared_dir() / "saved")
    if "thread" in way and "async" in way:
        saving.staging_completion.result()
        saving = saving.upload_completion
    for x in saved.values():
        x.zero_()
    if "async" in way:
        saving.result()
    dcp.load(loaded := state(0, 1), checkpoint_id=shared_dir() / "saved")
    for name, expected in state(2, 0).items():
        same(whole(loaded[name]), whole(expected))


@pytest.mark.slow
def test_the_example_resumes_on_another_rank_count(tmp_path):
    def losses(ranks, steps, folder):
        done = python(
            *("-m", "torch_xla_ext.cli", "run", "--nproc-per-node", ranks),
            *("--master-port", free_port(), ROOT / "examples" / "train_fsdp.py"),
            *("--steps", steps, "--folder", tmp_path / folder),
        )
        return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]

    resumed, straight = losses(2, 3, "a") + losses(3, 6, "a"), losses(1, 6, "b")
    assert len(straight) == 6 and straight[-1] < straight[0]
    assert resumed == pytest.approx(straight, abs=1e-3)
