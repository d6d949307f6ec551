"""`xlax status` shows a job in any state, to its owner only."""

import contextlib
import json
import os
import random
import re
import socket
import stat
import sys
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from torch_xla_ext.backend import reporter
from torch_xla_ext.guard import _native, jobs, stragglers

from fault_helpers import OWN_FILES, hold_the_gil, states, status, status_once, stop
from harness import compiles, on_ranks, own_output, python, run_ranks, shared_dir


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XLAX_RUNTIME_DIR", str(tmp_path))
    return tmp_path / f"xlax-{os.geteuid()}"


def alone(test):
    run_ranks(lambda *_: test(), 1, backend=None, deadline=60)


@on_ranks(5, victims=[1, 2, 3, 4], env=OWN_FILES)
def test_status_of_a_job_that_hangs(rank, world):
    trio = dist.new_group([0, 1, 2])
    dist.all_gather_object(pids := [None] * world, os.getpid())
    dist.barrier()
    if rank == 1:
        dist.isend(torch.ones(7), 0, tag=3)
        hold_the_gil()
    if rank:
        stop({2: "absent", 3: "frozen", 4: "killed"}[rank])
    line = sys._getframe().f_lineno + 1
    dist.all_reduce(torch.ones(3), group=trio, async_op=True)

    status_once(states("waiting", "behind", "behind", "frozen", "gone"))
    rows = status_once(lambda rows: rows[1]["python_silent_seconds"] > 3)
    assert [(row["host"], row["pid"]) for row in rows] == [(socket.gethostname(), p) for p in pids]
    assert [row["behind"] for row in rows] == [0, 1, 1, 0, 0]
    assert all(row["wait_share"] > 0.1 for row in rows[1:4])  # Rank 0 still waits for them.
    assert rows[0]["call"].pop("seconds") > 1
    assert rows[0]["call"] == {
        "text": "all_reduce(cpu float32[3], SUM)",
        "site": f"test_status.py:{line}",
        "group": trio.engine.guard.label,
        "number": 1,
    }
    assert rows[1]["call"]["text"] == "send(cpu float32[7], dst=0, tag=3)"
    text = status("--stack", 1, "--stack", 2)
    for pattern in [
        rf"^0 +\S+ +{pids[0]} +waiting .* s +\w+#1 all_reduce.* at test_status.py:{line}$",
        r"^Gone .*: rank 4\nFrozen .*: rank 3\nBehind .*: ranks 1, 2\n.*the GIL.*: rank 1$",
        r"^Rank 1 gave no stack",
        r"^Rank 2, innermost call last:\n(  .*\n)+  \S+fault_helpers.py:\d+ in stop$",
    ]:
        assert re.search(pattern, text, re.M), text


def test_status_of_one_rank_from_start_to_end(folder):
    def main():
        assert "No xlax job" in status()
        assert json.loads(status("--json")) == {"version": 1, "jobs": []}
        sys.argv = ["train\x1b]0;title\a.py"]
        dist.init_process_group("xlax")
        if not (child := os.fork()):
            dist.group.WORLD.shutdown()
            os._exit(0)
        os.waitpid(child, 0)
        [file] = folder.iterdir()
        assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, file)] == [0o700, 0o600]
        dist.all_reduce((torch.ones(2).to("xla") + 1).cpu())
        count = compiles()
        assert count and status_once(lambda rows: rows[0]["compiles"] == count)

        name = '/a/\x1b[2J\n"\\\x9b\udcff.py'
        source = "dist.barrier(); text = status('--stack', 0) + status('--json', '--stack', 0)"
        exec(compile(source, name, "exec"), found := dict(globals()))
        assert found["text"].replace("\n", "").isprintable()
        assert found["text"].count(r'x1b[2J\n"\\\x9b\udcff.py:1') == 2, found["text"]

        with mock.patch("time.sleep", side_effect=[None, KeyboardInterrupt]):
            assert status("--watch").count("default#2 barrier()") == 2
        dist.destroy_process_group()
        assert list(folder.iterdir()) == [] and "No xlax job" in status()

    alone(main)


def test_several_jobs_are_listed_and_a_killed_one_is_forgotten(folder):
    def main():
        ours, theirs = socket.socketpair()
        if not (other := os.fork()):
            dist.init_process_group("xlax")
            if not os.fork():  # It outlives the rank, as a DataLoader's worker may.
                theirs.send(b"up")
            time.sleep(600)
        ours.recv(2)
        dist.init_process_group("xlax")
        first, second = json.loads(status("--json"))["jobs"]
        assert [job["ranks"][0]["pid"] for job in (first, second)] == [other, os.getpid()]
        assert re.search(f"Several.*\nJob {first['id']}.*\nJob {second['id']}", status())
        assert re.search(f" {other} +running", status(first["id"][:6]))
        for arguments, message in [(["none"], "no running job"), (["--stack", 1], "has rank 1")]:
            with pytest.raises(SystemExit, match=message):
                status(*arguments)
        os.kill(other, 9)
        os.waitpid(other, 0)
        assert status().startswith(f"Job {second['id']}") and len(list(folder.iterdir())) == 1

    alone(main)


def test_the_file_is_removed_at_exit(folder):
    script = "import os, sys, torch.distributed as d; d.init_process_group('xlax')\n"
    done = python("-c", script + "print(os.listdir(sys.argv[1]))", folder)
    assert ".json" in done.stdout and list(folder.iterdir()) == []


@pytest.mark.parametrize("fault", ["a link", "open to others", "another's", "not creatable"])
def test_a_folder_that_cannot_be_used_does_not_stop_the_job(folder, fault):
    def main():
        (elsewhere := shared_dir() / "elsewhere").mkdir(0o700)
        if fault == "a link":
            folder.symlink_to(elsewhere)
        elif fault == "open to others":
            folder.mkdir()
            folder.chmod(0o755)
        elif fault == "another's":
            os.geteuid = lambda: os.getuid() + 1
        else:
            (elsewhere / "file").touch()
            os.environ["XLAX_RUNTIME_DIR"] = str(elsewhere / "file")
        dist.init_process_group("xlax")
        dist.barrier()
        assert "will not find this job" in own_output()
        assert [*folder.parent.glob("*/*"), *elsewhere.glob("*.json")] == []
        with pytest.raises(SystemExit, match="XLAX_RUNTIME_DIR"):
            status()

    alone(main)


@on_ranks(2, env=OWN_FILES)
def test_a_client_without_the_key_learns_nothing_and_delays_nothing(rank, world):
    dist.barrier()
    [job] = jobs.running()
    (host, port, key), (_, _, other_key) = (job["ranks"][r][2] for r in (rank, 1 - rank))

    def reply(request):
        with socket.create_connection((host, port)) as sock:
            sock.sendall(request)
            sock.shutdown(socket.SHUT_WR)
            return sock.recv(1 << 16)

    tail = b'\0["made up", []]\0\0003'
    for request in [b"", key[:31].encode(), other_key[:32].encode() + tail, b"x" * 32 + tail]:
        assert reply(request) == b"unknown group"

    with contextlib.ExitStack() as stack:  # A slow caller, and then a crowd.
        caller, *crowd = (
            stack.enter_context(socket.create_connection((host, port))) for _ in range(301)
        )
        caller.sendall(key[:32].encode())
        for sock in crowd:
            sock.send(b"x")
        status_once(states("running", "running"))
        caller.sendall(b"\0\0\0000")
        caller.shutdown(socket.SHUT_WR)
        assert b"barrier()" in caller.recv(1 << 16)
        dist.barrier()


def test_whoever_takes_over_a_port_cannot_pass_for_its_rank():
    def echo():
        with listener.accept()[0] as sock:
            sock.sendall(b"\0".join([sock.recv(32, socket.MSG_WAITALL), *[b"1"] * 6]))
            sock.recv(100)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        (thread := threading.Thread(target=echo)).start()
        [found] = _native.probe([(*listener.getsockname(), "a" * 32 + "b" * 32)], 60)
        thread.join()
    assert found.gone and not found.verdict


def train(steps, delay, group=None):
    for step in range(steps):
        time.sleep(delay(step))
        dist.all_reduce(torch.ones(1), group=group)


def test_a_straggler_is_named_once():
    def main(rank, world):
        reporter._PERIOD_SECONDS = 0.4
        pair = dist.new_group([1, 2])  # Rank 0, which writes the line, never waits itself.
        while rank == 0 and "keeps making" not in own_output():
            time.sleep(0.1)
        if rank == 0:
            time.sleep(1.5)
            rows = status_once(lambda rows: rows[2]["wait_share"] > 0.75)
            assert sum(row["wait_share"] for row in rows) == pytest.approx(1)
            return re.findall(r"rank (\d) keeps making the others wait", own_output())
        train(10_000, lambda _: 0.1 * (rank == 2), pair)

    assert run_ranks(main, 3, victims=[1, 2], env=OWN_FILES, deadline=90)[0] == ["2"]


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 4])
def test_an_even_job_that_compiles_and_saves_once_stays_silent(size):
    def main(rank, world):
        reporter._PERIOD_SECONDS = 2.0
        draw, start = random.Random(rank), time.monotonic()
        for step in range(300):
            time.sleep(draw.uniform(0, 0.06) + 5 * (rank == 0 and step == 100))
            dist.all_reduce(torch.ones(1 + min(step, 10)).to("xla") * 2)
        assert time.monotonic() - start > 10 and "keeps making" not in own_output()

    run_ranks(main, size)


def steady(seconds, calls=100):
    return lambda period: {0: {1: (seconds, calls)}, 1: {0: (0.1, 10)}}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("added", "named_in"),
    [
        (steady(5), 2),
        (steady(9, calls=1), 8),  # Slow steps.
        (steady(1), None),  # Little is lost.
        (lambda period: {0: {1: (4, 50)}, 1: {0: (3, 50)}}, None),  # Noise.
        (lambda period: {period % 2: {1 - period % 2: (5, 50)}}, None),  # They take turns.
        (lambda period: {1: {0: (9.5 if period in (3, 4) else 0.1, 50)}}, None),  # A checkpoint.
        (lambda period: {}, None),
    ],
)
def test_the_rule_for_stragglers(added, named_in):
    watch, waits, named = stragglers.Watch(0), {}, []
    for period in range(20):
        waits = {rank: dict(row) for rank, row in waits.items()}
        for rank, row in added(period).items():
            for late, (seconds, calls) in row.items():
                before = waits.setdefault(rank, {}).get(late, (0, 0))
                waits[rank][late] = before[0] + seconds, before[1] + calls
        if found := watch.update(waits, 10 * (period + 1)):
            named.append((period, found.rank))
    assert named[:1] == ([] if named_in is None else [(named_in, 1)])


@pytest.mark.slow
@on_ranks(16, victims=range(1, 16), env=OWN_FILES)
def test_the_command_answers_for_sixteen_ranks(rank, world):
    dist.barrier()
    if rank % 4 == 1:
        stop("frozen")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    if rank:
        work.wait()
    status_once(states(*["waiting", "frozen", "waiting", "waiting"] * 4))
    text = python("-m", "torch_xla_ext.cli", "status", "--stack", 2).stdout
    assert "cut off): ranks 1, 5, 9, 13" in text and "Rank 2, innermost" in text
