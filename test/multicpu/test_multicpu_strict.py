"""MULTICPU_STRICT=1 holds plain `xm` code to the rules of a TPU. The default device does not."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from harness import on_ranks, run_ranks, same, shared_dir

pytestmark = pytest.mark.quick


def launch(program, world, strict, **settings):
    def main(rank, world):
        pjrt.initialize_multiprocess(rank, world)
        try:
            return program(xr.global_ordinal(), torch.full((2,), 2.0).to("xla"))
        except RuntimeError as error:
            return str(error)

    return run_ranks(main, world, backend=None, env={"MULTICPU_STRICT": strict}, **settings)


def test_devices_come_in_another_order_than_ranks():
    assert launch(lambda ordinal, x: ordinal, 3, strict=0) == [0, 1, 2]
    assert launch(lambda ordinal, x: ordinal, 3, strict=1) == [1, 2, 0]


@on_ranks(2, backend=None)
def test_a_process_with_no_chip_assigned_is_refused(rank, world):
    with pytest.raises(RuntimeError, match=f"rank {rank} used the device before it was assigned"):
        torch_xla.manual_seed(0)


@on_ranks(1, backend=None, env={"MULTICPU_STRICT": "yes"})
def test_a_bad_setting_is_explained(rank, world):
    with pytest.raises(RuntimeError, match="MULTICPU_STRICT must be 0 or 1, but is 'yes'"):
        torch_xla.device()


def metric_beside_a_gather(ordinal, x):
    whole = xm.all_gather(x, pin_layout=False)
    metric = whole.std() if ordinal == 0 else whole
    torch_xla.sync()
    return whole.cpu().sum().item() + 0 * metric.cpu().sum().item()


def groups_in_another_order(ordinal, x):
    if ordinal < 2:
        x = xm.all_reduce("sum", x, groups=[[0, 1], [2, 3]], scale=0.5)
    return xm.all_reduce("sum", x).cpu().sum().item()


def pinned_and_unpinned(ordinal, x):
    return xm.all_reduce("sum", xm.all_reduce("sum", x, pin_layout=False)).cpu().sum().item()


@pytest.mark.parametrize(
    ("program", "world", "value", "complaint"),
    [
        (metric_beside_a_gather, 2, 8, "ranks 0, 1 differ: rank 0 runs all-gather in program"),
        (groups_in_another_order, 4, 16, "in group number 2 of a program of all-reduces"),
        (pinned_and_unpinned, 2, 16, "traced both pinned and unpinned all-reduces"),
    ],
)
def test_a_broken_rule_is_an_error_on_every_rank(program, world, value, complaint):
    assert launch(program, world, strict=0) == [value] * world
    for message in launch(program, world, strict=1):
        assert "MULTICPU_STRICT: rank" in message and complaint in message, message


def test_graphs_may_differ_around_all_reduces():
    def program(ordinal, x):
        first = xm.all_reduce("sum", x.sin() * 0 + 2 if ordinal else x)
        if ordinal:
            torch_xla.sync()
        return xm.all_reduce("sum", first).tolist()

    assert launch(program, 2, strict=1) == [[8, 8]] * 2


@pytest.mark.parametrize("strict", [0, 1])
def test_an_all_to_all_in_a_pair_meets_all_processes(strict):
    def program(ordinal, x):
        done = shared_dir() / "done"
        end = time.monotonic() + (3 if strict else 60)
        while ordinal >= 2 and not done.exists() and time.monotonic() < end:
            time.sleep(0.01)
        early = done.exists()
        same(xm.all_to_all(x, 0, 0, 2, [[0, 1], [2, 3]], pin_layout=False), [2, 2])
        done.touch()
        return early if ordinal >= 2 else None

    assert set(launch(program, 4, strict)) == {None, not strict}


@pytest.mark.parametrize("strict", [0, 1])
def test_compile_options_for_a_tpu_are_ignored(strict):
    def program(ordinal, x):
        os.environ["ENABLE_COLLECTIVE_MATMUL_IN_MP"] = "1"  # Adds two `xla_tpu_*` options.
        return (x * 3).tolist()

    assert launch(program, 1, strict) == [[6, 6]]


@on_ranks(2)
def test_steps_that_differ_only_in_name_are_one_program(rank, world):
    x, out = torch.ones(1).to("xla"), torch.zeros(2).to("xla")
    torch_xla.compile(lambda: dist.all_gather_into_tensor(out, x), name=f"step{rank}")()
    same(out, [1, 1])
