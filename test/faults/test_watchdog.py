"""No rank outlives a failed job: it exits by itself, or the native watchdog ends it."""

import atexit
import datetime
import os
import pickle
import re
import runpy
import signal
import sys
import time
import traceback
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_ext import CollectiveError, fused
from torch_xla_ext.backend import stall_monitor
from torch_xla_ext.guard import _native
from torch_xla_ext.transport.device import Device

from fault_helpers import CAN_CANCEL
from harness import on_ranks, own_output, run_ranks, same

SURVIVOR = Path(__file__).parent / "scripts" / "survivor.py"
STALLED = 70
ENDING = "xlax: the XLA device of rank 0 has stalled past the group's timeout"


def to_the_end(program):
    """Run it in a child that ends as an interpreter does. Returns the exit code and the output."""
    if pid := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), own_output()
    atexit._clear()  # The others are pytest's.
    atexit.register(torch_xla._prepare_to_exit)
    code = 0
    try:
        program()
    except BaseException as error:
        code, sys.last_value = 1, error
        traceback.print_exc()
    atexit._run_exitfuncs()
    os._exit(code)


def ones(size=4):
    return torch.ones(size).to("xla")


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def start():
    stall_monitor._HEAD_START_SECONDS = stall_monitor._GRACE_SECONDS = 2.0
    dist.init_process_group("xlax")
    x = ones()
    dist.all_reduce(x)
    same(x, [dist.get_world_size()] * 4)
    dist.barrier()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=1))
    time.sleep(1.5)  # The watchdog learns of it when it is next fed.


@pytest.mark.parametrize("gil", ["free", "held"])
def test_a_read_that_cannot_raise_ends_the_process(gil, tmp_path):
    def program(rank):
        start()
        if rank == 1:
            freeze()
        if rank == 2:
            dist.irecv(torch.ones(7), 0)
            time.sleep(600)
        result = xm.all_reduce("sum", ones())
        if gil == "free":
            result.cpu()
        torch_xla.sync()
        torch_xla._XLAC._prepare_to_exit()  # Waits for the device, and keeps the GIL.

    def main(rank, world):
        return to_the_end(lambda: program(rank))

    env = {"TORCH_FR_DUMP_TEMP_FILE": tmp_path / "rank_"}
    code, output = run_ranks(main, 3, backend=None, victims=[1, 2], env=env)[0]
    assert code == STALLED
    from_python, _, report = output.partition(ENDING)
    assert ("rank 1 stopped answering" in from_python) == (gil == "free")
    site = r" at test_watchdog.py:\d+\n"
    common = rf"    default#1 all_reduce\(float32\[4\], SUM\){site}    default#2 barrier\(\){site}"
    assert re.search(
        rf"code 70.*\n  rank 0:\n{common}(    .*\n)?  rank 1: does not answer\n"
        rf"  rank 2:\n{common}    recv\(cpu float32\[7\], src=0, tag=0\){site}",
        report,
    )
    assert f"flight record is {tmp_path}/rank_0\n" in report
    for rank, last in [(0, []), (2, ["nccl:recv 1<-0"])]:
        entries = pickle.loads((tmp_path / f"rank_{rank}").read_bytes())["entries"]
        names = [entry["profiling_name"] for entry in entries]
        assert names[: 2 + len(last)] == ["nccl:all_reduce", "nccl:all_reduce_barrier", *last]


def test_an_exit_on_a_mismatch_leaves_a_record(tmp_path):
    def program(rank):
        dist.init_process_group("xlax")
        dist.all_reduce(torch.ones(1 + rank))

    env = {"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": tmp_path / "new" / "rank_"}
    ends = run_ranks(lambda rank, _: to_the_end(lambda: program(rank)), backend=None, env=env)
    for rank, (code, output) in enumerate(ends):
        file = tmp_path / "new" / f"rank_{rank}"
        assert code == 1 and f"flight record is {file}" in output
        assert pickle.loads(file.read_bytes())["entries"][-1]["input_sizes"] == [[1 + rank]]


def test_an_exit_that_waits_for_a_stalled_device_is_cut_short():
    def program(rank):
        start()
        if rank == 1:
            Device.start = freeze
        try:
            dist.all_reduce(x := ones())
            x.cpu()
        except CollectiveError as error:
            print(f"caught, blaming {error.culprits}")
        dist.destroy_process_group()

    def main(rank, world):
        return to_the_end(lambda: program(rank))

    code, output = run_ranks(main, backend=None, victims=[1], deadline=60)[0]
    assert code == STALLED
    assert re.search(rf"(?s)caught, blaming \[1\].*{ENDING}.*default#3 all_reduce", output)


def test_an_exit_with_a_collective_that_no_peer_joins_does_not_hang():
    """Nothing has failed when the script destroys the group, and nothing reads the result."""

    def program(rank):
        start()
        if rank == 1:
            freeze()
        result = xm.all_reduce("sum", ones())
        torch_xla.sync()
        del result
        dist.destroy_process_group()

    def main(rank, world):
        return to_the_end(lambda: program(rank))

    _, output = run_ranks(main, backend=None, victims=[1], deadline=60)[0]
    assert re.search(r"rank 0 has stalled.*rank 1 stopped answering", output)


@pytest.mark.parametrize(
    ("how", "real"), [("SIGKILL", 2), pytest.param("SIGSTOP", 0, marks=pytest.mark.slow)]
)
def test_survivors_exit_by_themselves(how, real):
    def main(rank, world):
        if rank == real:
            return to_the_end(lambda: os.execv(sys.executable, [sys.executable, SURVIVOR]))
        return to_the_end(lambda: runpy.run_path(SURVIVOR))

    ends = run_ranks(
        main, 3, backend=None, env={"LOST_BY": how} | CAN_CANCEL, victims=[1], deadline=180
    )
    for rank, expected in [(0, 0), (2, 1)]:
        code, output = ends[rank]
        assert code == expected
        assert f"rank {rank} blames [1] and holds [3.0, 3.0]" in output
        assert "atexit" not in output and "Ending the process" not in output


@on_ranks(4, victims=[1, 2])
def test_a_rank_that_waits_for_its_device_is_not_blamed(rank, world):
    pair = dist.new_group([1, 2])
    dist.barrier()
    if rank in (0, 3):
        with pytest.raises(CollectiveError) as caught:
            dist.monitored_barrier(timeout=datetime.timedelta(seconds=5))
        assert caught.value.culprits == [2], str(caught.value)
        return
    if rank == 2:
        Device.start = freeze
    x = ones()
    with fused():
        dist.all_reduce(x, group=pair)
    x.cpu()


def test_a_computation_that_keeps_the_gil_is_not_a_stall():
    def program():
        watchdog = _native.Watchdog([], [], 0, _native.Activity())
        watchdog.feed(1.0, False)
        end = time.monotonic() + 2
        while time.monotonic() < end:
            pass
        print("computed")
        time.sleep(30)

    [(code, output)] = run_ranks(lambda *_: to_the_end(program), 1, backend=None)
    assert code == STALLED and output.startswith(f"computed\n{ENDING}")


@on_ranks(3, victims=[0], deadline=60)
def test_a_survivor_that_leaves_passes_the_blame_on(rank, world):
    """Rank 2 shares no group with the killed rank in this call, and sees only rank 1 go."""
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    dist.barrier()
    if rank == 0:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(CollectiveError, match="rank 0 exited, was killed") as caught:
        dist.barrier(first if rank == 1 else second)
    assert caught.value.culprits == [0], str(caught.value)
    dist.destroy_process_group()


@on_ranks(2, victims=[1], deadline=60)
def test_reading_a_failed_fused_result_raises(rank, world):
    dist.all_reduce(ones(), async_op=True).wait()
    if rank == 1:
        Device.start = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    x = ones()
    with fused():
        dist.all_reduce(x)
    for read in (x.cpu, lambda: torch.empty(4).copy_(x), x.tolist, lambda: x[0].item()):
        with pytest.raises(CollectiveError, match="rank 1 exited, was killed"):
            read()
