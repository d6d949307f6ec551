"""A full device refuses a launch. That is an ordinary error, on the rank and on its peers."""

import contextlib
import gc
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.nn.parallel import DistributedDataParallel

from torch_xla_ext import fused

from fault_helpers import LONG, fails, ones, wait_for, works
from harness import on_ranks, python, same, shared_dir

LIMIT = 4 << 20
SMALL = {"MULTICPU_MEMORY_LIMIT": LIMIT}
settings = {"env": SMALL, "timeout": LONG, "deadline": 120}


def full():
    return pytest.raises(torch.OutOfMemoryError, match="free of MULTICPU_MEMORY_LIMIT=4194304")


def too_large(x):
    return x[:1].expand(LIMIT) + 1


def steps():
    for _ in range(3):
        ones().add_(1)
        torch_xla.sync()
        time.sleep(0.1)


NOTICES = {
    "read": lambda lost: lost.cpu(),
    "item": lambda lost: lost.sum().item(),
    "unrelated read": lambda lost: ones().cpu(),
    "steps": lambda lost: steps(),
    "wait_device_ops": lambda lost: xm.wait_device_ops(),
    "synchronize": lambda lost: torch.xla.synchronize(),
    "save": lambda lost: xm.save(lost, shared_dir() / "saved"),
}


@pytest.mark.quick
@pytest.mark.parametrize("notice", NOTICES)
@on_ranks(1, backend=None, **settings)
def test_only_the_results_of_the_refused_launch_are_lost(rank, world, notice):
    weights = ones() * 2
    double = torch.compile(lambda x: x * 2, backend="openxla")
    same(double(weights), [4] * 4)
    lost, sibling = too_large(weights), weights + 1
    torch_xla.sync()
    with full():
        NOTICES[notice](lost)
    for read in [
        *(sibling.cpu, sibling.tolist, sibling.clone().cpu, sibling.unique),
        lambda: (sibling * 2).sum().item(),
        lambda: torch.zeros(4).copy_(sibling),
        lambda: double(sibling).cpu(),
        lambda: xm.save([weights + 1, sibling], shared_dir() / "saved"),
    ]:
        with full():
            read()
    lost = sibling = read = None
    for step in range(3):
        weights.add_(1)
        torch_xla.sync()
        assert (weights.sum().item(), double(weights).tolist()) == (
            4 * (3 + step),
            [6 + 2 * step] * 4,
        )


@on_ranks(1, backend=None, **settings)
def test_temporaries_and_uploads_count(rank, world):
    assert torch.xla.mem_get_info()[1] == LIMIT
    with full():
        torch.ones(LIMIT).to("xla").sum().item()
    with full():
        xm.send_cpu_data_to_device([torch.ones(LIMIT)], torch_xla.device())
    x = ones((2048, 1))
    with full():
        (x @ x.t()).sort().values.sum().item()
    same(ones() + 1, [2] * 4)


@on_ranks(1, backend=None, env=SMALL | {"CPU_NUM_DEVICES": 2})
def test_under_spmd(rank, world):
    xr.use_spmd()
    weights = ones()
    lost = too_large(weights)
    torch_xla.sync()
    for read in (lambda: (lost + 1).cpu(), lost.cpu, lambda: lost.sum().item()):
        with full():
            read()
    same(weights + 1, [2] * 4)


@pytest.mark.parametrize("region", [contextlib.nullcontext, fused])
@on_ranks(2, **settings)
def test_peers_name_the_rank_whose_step_did_not_fit(rank, world, region):
    model = DistributedDataParallel(torch.nn.Linear(4, 4).to("xla"))
    optimizer, kept = torch.optim.SGD(model.parameters(), 0.1), []

    def train():
        for step in range(6):
            with region():
                loss = model(ones((2, 4))).sum()
                if (rank, step) == (1, 2):
                    kept.append(too_large(ones()))
                loss.backward()
                optimizer.step()
            torch_xla.sync()
        loss.item()

    if rank == 1:
        with full():
            train()
    else:
        fails(train, [1], "rank 1 broke off", "OutOfMemoryError", "MULTICPU_MEMORY_LIMIT")
    dist.destroy_process_group()


@on_ranks(2, **settings)
def test_peers_hear_of_it_while_the_rank_does_something_else(rank, world):
    works()
    with fused():
        dist.all_reduce(x := ones())
        kept = too_large(x) if rank == 1 else None
    if rank == 0:
        fails(x.cpu, [1], "OutOfMemoryError")
        (shared_dir() / "told").touch()
    else:
        wait_for("told")
        with full():
            kept.cpu()


@on_ranks(2, **settings)
def test_a_collective_whose_result_does_not_fit(rank, world):
    ballast = ones(LIMIT // 8) if rank == 1 else None
    x = ones(LIMIT // 16 + 1024)

    def reduce():
        dist.all_reduce(x)
        x.cpu()

    if rank == 0:
        fails(reduce, [1], "OutOfMemoryError")
    else:
        with full():
            reduce()
        assert ballast.cpu().all()
    dist.destroy_process_group()


@on_ranks(2, **settings)
def test_the_group_lives_on_if_the_launch_held_no_collective(rank, world):
    works()
    if rank == 1:
        with full():
            too_large(ones()).cpu()
    works()
    if rank == 1:
        lost = too_large(ones())
        torch_xla.sync()
        time.sleep(0.5)
        with full():
            works()
        del lost
    else:
        fails(works, [1], "OutOfMemoryError")
    works()


def test_a_refusal_that_nothing_reads_fails_the_process():
    program = (
        "import torch, torch_xla\n"
        f"x = torch.ones(1).to('xla').expand({LIMIT}) + 1\n"
        "torch_xla.sync()"
    )
    assert "OutOfMemoryError" in python("-c", program, env=SMALL, code=1).stderr


def compiled_sum(x, large):
    def step(x):
        return funcol.all_reduce(x, "sum", dist.group.WORLD), too_large(x) if large else None

    return torch.compile(step, backend="openxla")(x)


UNTRACKED = {
    "compiled": compiled_sum,
    "xm": lambda x, large: (xm.all_reduce("sum", x), too_large(x) if large else None),
}


@pytest.mark.parametrize("name", UNTRACKED)
@on_ranks(2, victims=[0], **settings)
def test_a_later_collective_never_meets_one_that_was_refused(rank, world, name):
    works()

    def step():
        results = UNTRACKED[name](ones(), rank == 1)
        torch_xla.sync()
        time.sleep(600 if rank == 0 else 0)
        results[0].cpu()

    with full():
        step()
    fails(works, [1], "may hold collectives", "OutOfMemoryError")


@on_ranks(2, **settings)
def test_destroying_the_group_swallows_no_error(rank, world):
    with fused():
        dist.all_reduce(x := ones())
        kept = too_large(x)
    dist.destroy_process_group()
    with full():
        ones().cpu()
    assert kept.shape == (LIMIT,)


@on_ranks(1, backend=None, **settings)
def test_a_launch_that_does_not_compile_leaves_nothing_behind(rank, world):
    def step():
        broken = torch.bitwise_not(ones())  # torch_xla traces it, and cannot lower it.
        torch_xla.sync()
        return broken

    gc.disable()
    with contextlib.suppress(RuntimeError):
        step()
        pytest.fail("The step compiled.")
    doubled = ones() * 2
    torch_xla.sync()
    same(doubled, [2] * 4)
