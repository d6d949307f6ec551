"""How MULTICPU runs programs: the queue, memory, failures and exits."""

import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
import time
from pathlib import Path

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm

from torch_xla_ext.multicpu.cluster import _tcp_sockets
from torch_xla_ext.multicpu.runtime import abort_collectives

from harness import (
    free_port,
    hear,
    on_ranks,
    python,
    same,
    shared_dir,
    tell,
)
from multicpu_helpers import alone, replicas


@replicas()
def test_a_launch_returns_at_once_and_a_wait_really_waits(rank, world):
    if rank == 1:
        hear("launched")
        time.sleep(0.5)  # A wait that does not wait returns during this pause.
        tell("joining")
    total = xm.all_reduce("sum", torch.tensor([rank + 1.0], device="xla"))
    torch_xla.sync()
    total = total * 2
    torch_xla.sync()
    tell("launched")
    # On any device `sync(wait=True)` waits only for the launch; this waits for the results.
    xm.wait_device_ops()
    assert (shared_dir() / "joining").exists()
    same(total, [6.0])


@on_ranks(1, backend=None)
def test_torch_compile_does_not_deadlock(rank, world):
    step = torch.compile(lambda x, w: (x @ w).tanh(), backend="openxla")
    torch.manual_seed(0)
    expected, w = torch.randn(64, 64), torch.eye(64) * 1.5
    x, device_w = expected.to("xla"), w.to("xla")
    for _ in range(200):  # More than the queue holds, with no read in between.
        x, expected = step(x, device_w), (expected @ w).tanh()
    torch.testing.assert_close(x.cpu(), expected)


def resident_bytes():
    xm.wait_device_ops()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@pytest.mark.slow
@replicas()
def test_memory_is_flat_over_2000_steps(rank, world):
    total, ones = torch.zeros(1 << 14, device="xla"), torch.ones(1 << 14)
    marks = []
    for steps in (200, 2000):
        for _ in range(steps):
            total += xm.all_reduce("sum", ones.to("xla"))
            torch_xla.sync()
        marks.append((resident_bytes(), xm.get_memory_info()["bytes_used"]))
    same(total, ones * 2200 * world)
    assert marks[1][1] == marks[0][1]
    assert marks[1][0] - marks[0][0] < 8 << 20  # One leaked buffer a step would be 125 MiB.


@pytest.mark.parametrize("threshold", [3200, 1], ids=["flat", "tupled"])
def test_an_update_in_place_donates_its_buffer(threshold):
    """The device has room for two such buffers, and not for a third."""

    def update():
        x, y = torch.ones(1024).to("xla"), torch.full([1024], 2.0).to("xla")
        for _ in range(2):
            x += y
            torch_xla.sync()
        same(x, torch.full([1024], 5))
        with pytest.raises(torch.OutOfMemoryError):
            (x + y).cpu()

    alone(update, XLA_PARAMETER_WRAPPING_THREADSHOLD=threshold, MULTICPU_MEMORY_LIMIT=12_000)


@on_ranks(1, backend=None)
def test_a_failed_execution_raises_on_read_and_in_its_dependents(rank, world):
    x = torch.ones(1).to("xla")
    beyond_the_address_space = x.expand(1 << 24, 1 << 24) + 1
    sibling = x + 1
    torch_xla.sync()
    del beyond_the_address_space
    dependent, independent = sibling * 2, x * 3
    for failed in (sibling, dependent):
        with pytest.raises(RuntimeError, match=r"MULTICPU execution failed.*Out of memory"):
            failed.cpu()
    same(independent, [3.0])


@replicas(4, victims=[2])
def test_a_dead_peer_raises_on_every_survivor(rank, world):
    x = torch.ones(4, device="xla")
    same(xm.all_reduce("sum", x), [4.0] * 4)
    tell(f"done{rank}")
    if rank == 2:
        for peer in range(world):
            hear(f"done{peer}")
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="MULTICPU execution failed"):
        xm.all_reduce("sum", x).cpu()
    same(x + 1, [2.0] * 4)


def await_a_transfer():
    """Return while a large message is on its way to this process."""
    while True:
        for sock in _tcp_sockets():
            with contextlib.suppress(OSError):
                if len(sock.recv(1 << 14, socket.MSG_PEEK | socket.MSG_DONTWAIT)) == 1 << 14:
                    return


@pytest.mark.parametrize("fate", ["killed", "gives up"])
@replicas(2, victims=[1])
def test_a_peer_lost_in_mid_transfer_raises_and_leaves_the_device_usable(rank, world, fate):
    x = torch.ones(1 << 25, device="xla")
    xm.collective_permute(x, [[0, 1], [1, 0]]).cpu()
    swapped = xm.collective_permute(x, [[0, 1], [1, 0]])
    torch_xla.sync()
    if rank == 1:
        await_a_transfer()
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        return abort_collectives("the test gives up")
    with pytest.raises(RuntimeError, match="MULTICPU execution failed"):
        swapped.cpu()
    same(torch.ones(2, device="xla") + 1, [2.0] * 2)


@replicas(2, victims=[1])
def test_a_peer_may_leave_after_its_part_of_a_long_program(rank, world):
    x = xm.all_reduce("sum", torch.eye(1024, device="xla")) / 2
    for _ in range(200 if rank == 0 else 0):
        x = x @ x
    same(x, torch.eye(1024))
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)


# The ranks fork after the imports, and leave through the interpreter's ordinary exit.
EXITS = """
import json, os, sys, time
from pathlib import Path
import jax, torch, torch_xla, torch_xla.core.xla_model as xm
from torch_xla._internal import pjrt

def main(case, rank, port):
    log = os.open(f"{case}{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    pjrt.initialize_multiprocess(rank, 2)
    if rank == 1:
        while not Path(f"{case}-{'ended' if case == 'raises' else 'launched'}").exists():
            time.sleep(0.01)
        time.sleep(0.5)
        if case != "pending":
            return
    total = xm.all_reduce("sum", torch.ones(1, device="xla"))
    torch_xla.sync()
    Path(f"{case}-launched").touch()
    if case == "raises":
        raise KeyError("the user's own")
    if rank == 1:
        print(total.item())

ranks = {}
for case, port in zip(["pending", "abandoned", "raises"], sys.argv[1:]):
    for rank in range(2):
        if not (pid := os.fork()):
            sys.exit(main(case, rank, port))
        ranks[case, rank] = pid
report = {}
for (case, rank), pid in ranks.items():
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    Path(f"{case}-ended").touch()
    report.setdefault(case, []).append([code, Path(f"{case}{rank}").read_text()])
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def exits(tmp_path_factory):
    """For each case, the exit code and the output of each rank."""
    folder = tmp_path_factory.mktemp("exits")
    done = python("-c", EXITS, *(free_port() for _ in range(3)), cwd=folder)
    assert done.stderr == ""
    return json.loads(done.stdout)


@pytest.mark.slow
def test_an_exit_finishes_a_pending_collective(exits):
    assert exits["pending"] == [[0, ""], [0, "2.0\n"]]


@pytest.mark.slow
def test_an_exit_is_quiet_if_the_peer_never_joins(exits):
    assert exits["abandoned"] == [[0, ""], [0, ""]]


@pytest.mark.slow
def test_an_exception_ends_a_rank_with_a_collective_pending(exits):
    (code, output), peer = exits["raises"]
    assert (code, output.splitlines()[-1], peer) == (1, 'KeyError: "the user\'s own"', [0, ""])
