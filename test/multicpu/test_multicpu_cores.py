"""Two devices in each process, as on a TPU v2 or v3."""

import os
import signal

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal import pjrt
from torch_xla.experimental import plugins

from harness import hear, on_ranks, python, run_ranks, same, tell

pytestmark = pytest.mark.quick

TWO_CORES = {"MULTICPU_DEVICES_PER_PROCESS": 2}
LENIENT = {"MULTICPU_STRICT": 0}


def on_cores(function, processes=2, env=(), **settings):
    """Call `function(ordinal)` on a thread for each device."""

    def process(index, count):
        def thread():
            return function(xr.global_ordinal())

        pjrt._run_thread_per_device(index, count, thread, pjrt.initialize_multiprocess)

    run_ranks(process, processes, backend=None, env=TWO_CORES | dict(env), **settings)


def summed(value, **arguments):
    return xm.all_reduce("sum", torch.full((2,), value + 2.0).to("xla"), **arguments)


def test_launch_starts_a_process_for_every_two_devices(tmp_path):
    script = tmp_path / "script.py"
    script.write_text("""
import os, torch, torch_xla, torch_xla.core.xla_model as xm

def main(index):
    total = xm.all_reduce("sum", torch.tensor([index + 2]).to("xla"))
    os.write(1, f"{index} {total.item()} {os.getpid()}\\n".encode())

if __name__ == "__main__":
    torch_xla.launch(main, start_method="fork")
""")
    out = python(script, env=TWO_CORES | {"CPU_NUM_DEVICES": 4}).stdout
    indices, totals, pids = zip(*sorted(map(str.split, out.splitlines())), strict=True)
    assert (indices, totals) == (tuple("0123"), ("14",) * 4)
    assert pids[0] == pids[1] != pids[2] == pids[3]


@pytest.mark.parametrize("processes", [1, 2])
def test_xm_collectives_span_all_cores(processes):
    def core(rank):
        world = 2 * processes
        assert (xr.world_size(), xr.process_count()) == (world, processes)
        assert (xr.process_index(), xr.local_ordinal() % 2) == divmod(rank, 2)
        rows = torch.arange(float(world**2)).view(world, world)
        x, alike = rows[rank].to("xla"), [list(range(first, world, 2)) for first in (0, 1)]
        ring = [[r, (r + 1) % world] for r in range(world)]
        results = [
            (xm.all_reduce("sum", x), rows.sum(0)),
            (xm.all_reduce("sum", x, groups=alike), rows[rank % 2 :: 2].sum(0)),
            (xm.all_gather(x, pin_layout=False), rows.flatten()),
            (xm.reduce_scatter("sum", x, 1.0, 0, world), rows.sum(0)[rank : rank + 1]),
            (xm.all_to_all(x, 0, 0, world), rows[:, rank]),
            (xm.collective_permute(x, ring), rows[rank - 1]),
        ]
        torch_xla.sync()
        for actual, expected in results:
            same(actual, expected)

    on_cores(core, processes)


@on_ranks(1, backend=None, env=TWO_CORES | {"MULTICPU_MEMORY_LIMIT": 6 << 20})
def test_one_compiled_program_runs_on_either_core_in_its_own_memory(rank, world):
    kept = []
    for index in (1, 0):
        device = torch.device("xla", index)
        assert xm.get_memory_info(device)["bytes_used"] < 1024
        kept.append(torch.full((1 << 20,), index + 2.0).to(device))
        same(kept[-1][:2] * kept[-1][:2], [(index + 2) ** 2] * 2)
        assert xm.get_memory_info(device)["bytes_used"] >= 4 << 20


def test_a_stuck_core_does_not_block_its_sibling():
    def core(rank):
        if rank == 1:
            hear("launched")
            for value in range(40):  # More than a queue holds.
                same(torch.full((2,), value + 2.0).to("xla") * 2, [2 * value + 4] * 2)
        total = summed(rank)
        torch_xla.sync()
        tell("launched")
        same(total, [5, 5])

    on_cores(core, 1)


def test_abort_frees_the_cores_of_a_process():
    def core(rank):
        same(summed(rank), [14, 14])
        torch_xla.sync(wait=True)
        tell(f"ready{rank}")
        if rank >= 2:
            return hear("freed0"), hear("freed1")
        for other in range(4):
            hear(f"ready{other}")
        total = summed(rank)
        torch_xla.sync()
        tell(f"launched{rank}")
        if rank == 0:
            hear("launched1")
            assert plugins.default().abort_collectives("given up")
        with pytest.raises(RuntimeError, match="given up"):
            total.cpu()
        tell(f"freed{rank}")

    on_cores(core, env=LENIENT)


@pytest.mark.parametrize(
    ("groups", "message"),
    [(None, "MULTICPU execution failed"), ([[0, 2], [1, 3]], "process 1 left before it joined")],
)
def test_both_cores_hear_of_a_lost_process(groups, message):
    def core(rank):
        same(summed(rank), [14, 14])
        torch_xla.sync(wait=True)
        tell(f"ready{rank}")
        for other in range(4):
            hear(f"ready{other}")
        if rank >= 2:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match=message):
            summed(rank, groups=groups).cpu()

    on_cores(core, env=LENIENT, victims=[1])


def test_a_process_with_a_stuck_core_exits_on_an_exception():
    program = """
import torch, torch_xla, torch_xla.core.xla_model as xm
from torch_xla._internal import pjrt

pjrt.initialize_multiprocess(0, 1)
total = xm.all_reduce("sum", torch.arange(2.0).to("xla:0"))
torch_xla.sync()
raise KeyError("the other core never joins")
"""
    assert "never joins" in python("-c", program, env=TWO_CORES, code=1, deadline=100).stderr


def test_the_strict_device_compares_siblings():
    def core(rank):
        x = torch.full((2,), 2.0).to("xla")
        with pytest.raises(RuntimeError, match="MULTICPU_STRICT: ranks 0, 1 differ"):
            xm.all_gather(x.sin() if rank else x, pin_layout=False).cpu()

    on_cores(core, 1)


@on_ranks(2, backend=None, env=TWO_CORES)
def test_spmd_drives_both_cores_at_once(rank, world):
    xr.use_spmd()
    x = torch.arange(8.0).to("xla")
    xs.mark_sharding(x, xs.Mesh(list(range(4)), (4,), ("x",)), ("x",))
    same(x.sum(), 28)


@pytest.mark.parametrize(
    ("cores", "devices", "message"),
    [
        ("4", 4, "MULTICPU_DEVICES_PER_PROCESS must be 1, or 2 .* but is '4'"),
        ("two", 4, "MULTICPU_DEVICES_PER_PROCESS must be 1, or 2 .* but is 'two'"),
        ("2", 3, "CPU_NUM_DEVICES must be even .* but is 3"),
    ],
)
def test_bad_values_are_refused(cores, devices, message):
    def start(rank, world):
        with pytest.raises(ValueError, match=message):
            xmp.spawn(print)
        with pytest.raises(RuntimeError, match=message):
            torch.ones(1, device="xla")

    env = {"MULTICPU_DEVICES_PER_PROCESS": cores, "CPU_NUM_DEVICES": devices}
    run_ranks(start, 1, backend=None, env=env)
