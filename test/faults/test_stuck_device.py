"""A TPU cannot cancel a collective. After a frozen peer, nothing may wait for the device."""

import contextlib
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_ext import fused
from torch_xla_ext.multicpu.worker import Worker
from torch_xla_ext.schedule.rank import current_rank

from fault_helpers import CAN_CANCEL, fails, hold_launch, ones, shorten, stop, wait_for
from harness import on_ranks, same, shared_dir

STUCK = "is stuck in that collective"


def lose_a_collective(rank, region=contextlib.nullcontext):
    """Its result, which will never come."""
    shorten(2)
    if rank == 1:
        hold_launch(lambda: stop("frozen"))
    with region():
        dist.all_reduce(lost := ones())
    return lost


@pytest.mark.parametrize("region", [contextlib.nullcontext, fused])
@on_ranks(2, victims=[1], deadline=120)
def test_computed_tensors_are_saved_and_all_else_raises(rank, world, region):
    other = dist.new_group()
    model = torch.nn.Linear(3, 3).to("xla")
    model.bias.data.add_(1)
    torch_xla.sync()
    expected = {name: x.cpu() for name, x in model.state_dict().items()}
    lost = lose_a_collective(rank, region)
    later = lost + 1
    torch_xla.sync()
    fails(lost.cpu, [1], "frozen")

    for wait in [
        *(lost.cpu, later.cpu, later.tolist, lost.sum().item, model.weight.t().cpu),
        lambda: torch.zeros(4).copy_(later),
        lambda: torch.zeros(()).add_(lost.sum()),
        *(torch.xla.synchronize, xm.wait_device_ops),
        lambda: dist.barrier(other),
    ]:
        fails(wait, [1], STUCK)
    for _ in range(40):  # More than the runtime's queue holds.
        later = later + 1
        torch_xla.sync()
    fails(later.cpu, [1], STUCK)

    path = shared_dir() / "saved"
    for save in (torch.save, lambda *given: xm.save(*given, master_only=False)):
        save(model.state_dict(), path)
        torch.testing.assert_close(torch.load(path), expected, check_device=False)
    safetensors.torch.save_file({k: x.half() for k, x in model.state_dict().items()}, path)
    same(safetensors.torch.load_file(path)["bias"], expected["bias"].half())
    dist.destroy_process_group()


@on_ranks(2, deadline=120)
def test_the_device_is_used_again_once_the_peer_has_done_its_part(rank, world):
    weights = ones()
    shorten(2)
    if rank == 1:
        hold_launch(lambda: wait_for("stuck"))
    dist.all_reduce(x := ones())
    if rank == 0:
        fails(x.cpu, [], "did not finish")
        fails((weights + 1).cpu, [], STUCK)
        (shared_dir() / "stuck").touch()
        while current_rank().failures.may_be_stuck:
            time.sleep(0.05)
        same(weights + x, [3] * 4)


@on_ranks(2, victims=[1], env=CAN_CANCEL, deadline=120)
def test_a_device_that_can_cancel_is_free_again(rank, world):
    weights, lost = ones(), lose_a_collective(rank)
    fails(lost.cpu, [1], "frozen")
    same(weights + 1, [2] * 4)


@on_ranks(2, victims=[1], deadline=120)
def test_a_long_computation_is_not_taken_for_a_stuck_collective(rank, world):
    dist.all_reduce(x := ones())
    xm.wait_device_ops()
    if rank == 1:
        stop("killed")
    execute = Worker._execute
    Worker._execute = lambda *args: (time.sleep(5), execute(*args))
    x.add_(1)
    torch_xla.sync()
    fails(lambda: dist.all_reduce(ones(device="cpu")), [1], "killed")
    x.add_(1)
    torch_xla.sync()
    same(x, [4] * 4)
