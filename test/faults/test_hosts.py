"""Jobs that span hosts. A host is a network namespace, whose one link leads to the other host."""

import contextlib
import ctypes
import datetime
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla

from torch_xla_ext import CollectiveError
from torch_xla_ext.transport.device import Device

from fault_helpers import states, status_once, stop
from harness import run_ranks, same, shared_dir, started

SCRIPT = Path(__file__).parent / "scripts" / "two_hosts.py"
ADDRESSES = ["192.0.2.1", "192.0.2.2"]  # Reserved for examples.
LINK = "wire"
CLONE_NEWUTS = 0x04000000


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True, text=True, timeout=60)


def set_link(host, state):
    ip("-n", host, "link", "set", LINK, state)


def unavailable(reason):
    if os.environ.get("CI") == "true":
        pytest.fail(f"CI must run the tests of several hosts, but {reason}", pytrace=False)
    pytest.skip(reason)


@contextlib.contextmanager
def two_hosts():
    if not shutil.which("ip"):
        unavailable("the `ip` command of iproute2 is not installed")
    names = [f"xlax-{secrets.token_hex(4)}" for _ in ADDRESSES]
    with contextlib.ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)
            peer = ["peer", "name", LINK, "netns", names[1]]
            ip("-n", names[0], "link", "add", "name", LINK, "type", "veth", *peer)
        except subprocess.CalledProcessError as error:
            unavailable(f"network namespaces are not allowed here: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/24", "dev", LINK)
            ip("-n", name, "link", "set", "lo", "up")
            set_link(name, "up")
        yield names


@pytest.fixture
def hosts():
    with two_hosts() as names:
        yield names


def move_to(host, hostname):
    """Put this forked rank on a host."""
    libc = ctypes.CDLL(None, use_errno=True)
    with open(f"/run/netns/{host}") as namespace:
        assert libc.setns(namespace.fileno(), 0) == 0, os.strerror(ctypes.get_errno())
    assert libc.unshare(CLONE_NEWUTS) == 0, os.strerror(ctypes.get_errno())
    socket.sethostname(hostname)


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Runs the script once, under a torchrun on each host. Returns a reader of the ranks' notes."""
    folder = tmp_path_factory.mktemp("job")
    deadline = time.monotonic() + 600
    agents = []

    def output():
        return "\n".join(log.read_text() for log in sorted(folder.glob("*.log")))

    def wait_for(name):
        while len(list(folder.glob(f"{name}?.json"))) < 4:
            running = all(agent.poll() is None for agent in agents)
            assert running and time.monotonic() < deadline, f"no {name!r} notes:\n{output()}"
            time.sleep(0.1)

    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        for node, host in enumerate(hosts):
            log = stack.enter_context(open(folder / f"host{node}.log", "w"))
            command = [
                *("ip", "netns", "exec", host, sys.executable, "-m", "torch.distributed.run"),
                *("--nnodes=2", "--nproc-per-node=2", f"--node-rank={node}", "--max-restarts=1"),
                *(f"--master-addr={ADDRESSES[0]}", "--master-port=29500", SCRIPT, folder),
            ]
            agent = started(*command, env={"GLOO_SOCKET_IFNAME": None}, stdout=log, stderr=log)
            agents.append(stack.enter_context(agent))
        wait_for("trained")
        set_link(hosts[1], "down")
        (folder / "cut").touch()
        wait_for("cut")
        set_link(hosts[1], "up")  # The two torchruns meet once more before they exit.
        assert [agent.wait(120) for agent in agents] == [0, 0], output()
    return lambda name, rank: json.loads((folder / f"{name}{rank}.json").read_text())


@pytest.mark.slow
@pytest.mark.ci
def test_values_cross_hosts(job):
    inputs = torch.arange(4) + 10 * torch.arange(4)[:, None]
    for rank in range(4):
        assert job("values", rank) == {
            **dict.fromkeys(["all_reduce", "cpu", "xm"], inputs.sum(0).tolist()),
            "broadcast": inputs[3].tolist(),
            "all_to_all": inputs[:, rank].tolist(),
            "across": (inputs[rank] + inputs[rank ^ 2]).tolist(),
            "recv": inputs[rank ^ 2].tolist(),
            "objects": [str(peer) * 10**5 for peer in range(4)],
        }


@pytest.mark.slow
def test_torchrun_restarts_after_a_killed_rank_and_the_job_resumes(job):
    # The first rank to fail on a host makes torchrun end the other, maybe before it takes a note.
    noted = []
    for rank in (0, 1):
        with contextlib.suppress(FileNotFoundError):
            noted.append(job("killed", rank))
    assert noted
    for culprits, message in noted:
        assert culprits in ([3], [2, 3]) and "killed" in message, message
    weights = torch.zeros(2)
    for step in range(6):
        weights = 2 * weights + torch.tensor([0 + 1 + 2 + 3, 4 * step])
    for rank in range(4):
        assert job("trained", rank) == {"attempt": 1, "first": 3, "weights": weights.tolist()}


@pytest.mark.slow
def test_each_side_of_a_cut_link_names_the_other(job):
    for rank in range(4):
        culprits, message = job("cut", rank)
        assert culprits == ([2, 3] if rank < 2 else [0, 1]), message
        assert "all_reduce(float32[2], SUM) at two_hosts.py" in message and "cut off" in message


def ones():
    return torch.ones(4).to("xla")


@pytest.mark.parametrize("interface", ["", LINK])
def test_a_link_that_is_cut_after_the_agreement(hosts, interface):
    """Rank 0 hosts the store here, and knows itself only by a name for loopback."""

    def main(rank, world):
        move_to(hosts[rank // 2], "localhost")
        os.environ["LOCAL_RANK"] = str(rank % 2)
        os.environ["MASTER_ADDR"] = "localhost" if rank < 2 else ADDRESSES[0]
        dist.init_process_group("xlax")
        x = ones()
        dist.all_reduce(x)
        same(x, [4] * 4)
        dist.barrier()
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=4))
        if rank == 3:
            start = Device.start

            def cut_and_start(*arguments):
                time.sleep(1)  # Lets the agreement reach the others.
                set_link(hosts[1], "down")
                return start(*arguments)

            Device.start = cut_and_start
        with pytest.raises(CollectiveError, match="cut off") as caught:
            dist.all_reduce(total := ones())
            total.cpu()
        assert caught.value.culprits == ([2, 3] if rank < 2 else [0, 1]), str(caught.value)
        same(x.half(), [4] * 4)  # The device may be stuck, but what it has computed can be saved.

    env = {"LOCAL_WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": interface}
    run_ranks(main, 4, backend=None, env=env)


def listening_addresses():
    """Those of every TCP listener and every UDP socket on this host."""
    found = []
    for table in ("tcp", "tcp6", "udp", "udp6"):
        path = Path("/proc/self/net", table)
        for line in path.read_text().splitlines()[1:] if path.exists() else []:
            _, local, _, state, *_ = line.split()
            if state == "0A" or table.startswith("udp"):
                digits = local.partition(":")[0]
                words = [int(digits[i : i + 8], 16) for i in range(0, len(digits), 8)]
                packed = b"".join(word.to_bytes(4, sys.byteorder) for word in words)
                family = socket.AF_INET6 if table.endswith("6") else socket.AF_INET
                found.append(socket.inet_ntop(family, packed))
    return found


def use_everything_and_check_listeners(_=None):
    dist.init_process_group("xlax")
    for group in (None, dist.new_group([0, 1])):
        x = ones()
        dist.all_reduce(x, group=group)
        same(x, [2] * 4)
        dist.all_reduce(torch.ones(1), group=group)
        dist.all_gather_object([None] * 2, 0, group=group)
    assert set(listening_addresses()) == {"127.0.0.1"}
    dist.barrier()


@pytest.mark.parametrize("launcher", ["variables", "torch_xla.launch"])
def test_on_one_host_nothing_listens_beyond_loopback(hosts, launcher):
    def main(rank, world):
        move_to(hosts[0], ADDRESSES[0])  # Gloo's default is the address of the host's name.
        del os.environ["GLOO_SOCKET_IFNAME"]
        if launcher == "variables":
            os.environ["MASTER_ADDR"] = ADDRESSES[0]
            return use_everything_and_check_listeners()
        for name in list(os.environ):
            if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(
                ("MASTER_", "TORCHELASTIC")
            ):
                del os.environ[name]
        torch_xla.launch(use_everything_and_check_listeners, start_method="fork")

    run_ranks(main, 2 if launcher == "variables" else 1, backend=None)


def test_spawned_workers_on_two_hosts(hosts):
    def work(rank, world):
        move_to(hosts[rank // 2], f"host{rank // 2}")
        for name in [name for name in os.environ if name.endswith(("RANK", "WORLD_SIZE"))]:
            del os.environ[name]
        del os.environ["GLOO_SOCKET_IFNAME"]
        dist.init_process_group("xlax", f"tcp://{ADDRESSES[0]}:29500", rank=rank, world_size=world)
        assert (torch.xla.device_count(), torch_xla.runtime.world_size()) == (2, 4)
        dist.all_reduce(x := torch.tensor([10.0**rank]).to(rank % 2))
        same(x, [1111])

    run_ranks(work, 4, backend=None)


def test_status_reaches_the_other_host_from_either(hosts):
    def work(rank, world):
        move_to(hosts[rank // 2], f"host{rank // 2}")
        os.environ["LOCAL_RANK"] = str(rank % 2)
        os.environ["XLAX_RUNTIME_DIR"] = str(shared_dir() / f"host{rank // 2}")
        dist.init_process_group("xlax")
        dist.barrier()
        if rank % 2:
            stop("absent" if rank == 1 else "frozen")
        dist.all_reduce(torch.ones(1), async_op=True)
        rows = status_once(states("waiting", "behind", "waiting", "frozen"), "--stack", 1)
        assert [row["host"] for row in rows] == ["host0", "host0", "host1", "host1"]
        assert rows[1]["stack"][-1].endswith(" in stop")

    env = {"LOCAL_WORLD_SIZE": 2, "GLOO_SOCKET_IFNAME": LINK, "MASTER_ADDR": ADDRESSES[0]}
    run_ranks(work, 4, backend=None, victims=[1, 3], env=env)
