"""`xlax check` as a user runs it: on working ranks, on frozen and killed ones, and when broken."""

import json
import os
import signal
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from torch_xla_ext import cli
from torch_xla_ext.cli import catalog
from torch_xla_ext.cli.check.journal import Name
from torch_xla_ext.cli.check.report import Report
from torch_xla_ext.cli.check.supervisor import Result

from harness import ROOT, on_ranks, python, started

CHECK = ("-m", "torch_xla_ext.cli", "check")


def children(pid):
    listings = Path(f"/proc/{pid}/task").glob("*/children")
    return [int(child) for listing in listings for child in listing.read_text().split()]


def ranks_once_running(check):
    """Wait for the next line of progress. The ranks are the children of the one worker."""
    line = check.stderr.readline()
    assert line.startswith("["), line + check.stdout.read()
    [worker] = children(check.pid)
    return children(worker)


def assert_all_end(pids):
    def alive(pid):
        try:
            return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
        except OSError:
            return False

    end = time.monotonic() + 30
    while any(map(alive, pids)):
        assert time.monotonic() < end, "ranks outlived the check"
        time.sleep(0.05)


@pytest.fixture(autouse=True)
def deadline():
    """Reading a line of progress has none of its own."""
    previous = signal.signal(signal.SIGALRM, lambda *_: pytest.fail("past the deadline"))
    signal.alarm(400)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, previous)


def test_every_kind_of_case_passes_on_the_default_device():
    done = python(*CHECK, "--only", "ALL_GATHER_OBJECT", env={"PJRT_DEVICE": None})
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert {"device MULTICPU", "ranks 4", "objects all_gather_object 3/3 ok"} <= set(lines)
    for kind in ("halves", "strided", "lone subgroup", "untiled"):
        assert f"{kind} each lowering 1/1 ok" in lines
    assert any(line.startswith("torch_xla 2.9.") for line in lines)
    assert lines[-1] == "7 ok"


@pytest.mark.slow
def test_torchrun_starts_the_ranks_of_the_last_cases():
    report = json.loads(python(*CHECK, "-n", 2, "--only", "torchrun", "--json").stdout)
    assert [case["status"] for case in report["cases"]] == ["ok", "ok"]


@pytest.mark.slow
def test_a_lone_subgroup_makes_every_call():
    report = json.loads(python(*CHECK, "--only", "lone subgroup", "--json").stdout)
    assert {case["status"] for case in report["cases"]} == {"ok"}
    assert all(any(call in case["name"] for case in report["cases"]) for call in catalog.CALLS)


@pytest.mark.slow
def test_a_hang_and_a_crash_are_reported_and_the_rest_go_on():
    command = sys.executable, *CHECK, "-n", 2, "--only", "bfloat16", "--timeout", 10, "--json"
    with started(*command) as check:
        first = ranks_once_running(check)
        os.kill(first[1], signal.SIGSTOP)
        while set(second := ranks_once_running(check)) == set(first):
            pass
        assert_all_end(first)
        os.kill(second[0], signal.SIGKILL)
        report = json.loads(check.stdout.read())
        assert check.wait() == 1
    assert (report["version"], report["ok"], report["ranks"]) == (1, False, 2)
    hung, crashed = [case for case in report["cases"] if case["status"] != "ok"]
    assert (hung["status"], crashed["status"]) == ("hung", "crashed")
    assert "more than 10 s" in hung["detail"]
    assert len(report["cases"]) == 18
    assert report["cases"][-1]["status"] == "ok"


@pytest.fixture(scope="module")
def with_a_wrong_broadcast(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text(  # The device's broadcast now adds all ranks' data.
        "from torch_xla_ext.hlo.lowering import Collectives\n"
        "Collectives._only_on = lambda self, replica, x, elsewhere=None: elsewhere or x"
    )
    env = {"PYTHONPATH": f"{folder}:{ROOT}"}  # It must patch the copy that is under test.
    return python(*CHECK, "--only", "lowering broadcast", env=env, code=1).stdout


@pytest.mark.slow
@pytest.mark.ci
def test_wrong_values_fail(with_a_wrong_broadcast):
    out = with_a_wrong_broadcast
    assert "lone subgroup: each lowering broadcast failed on rank 2\n" in out
    assert "AssertionError: rank 2 expected [" in out
    assert out.splitlines()[-1] == "3 failed, 1 ok"  # The untiled group goes over the host.


@pytest.mark.slow
def test_a_lone_subgroup_that_goes_wrong_points_to_the_option(with_a_wrong_broadcast):
    assert "Options(subgroups_on_device=False)" in with_a_wrong_broadcast


@pytest.mark.quick
def test_a_fused_case_that_goes_wrong_points_to_the_option():
    report = Report({}, None)
    report.results = [Result(Name("fused", "graphs that differ"), "hung")]
    [advice] = json.loads(report.as_json())["advice"]
    assert "Options(fuse=False)" in advice


@pytest.mark.slow
def test_ranks_end_when_the_check_is_killed(tmp_path):
    with started(sys.executable, *CHECK, "-n", 2, env={"TMPDIR": tmp_path}) as check:
        ranks = ranks_once_running(check)
        os.kill(ranks[0], signal.SIGSTOP)
        check.kill()
        assert_all_end(ranks)


def test_mismatched_versions_are_explained(tmp_path):
    (tmp_path / "torch_xla-2.8.0.dist-info").mkdir()
    (tmp_path / "torch_xla-2.8.0.dist-info/METADATA").write_text("Name: torch_xla\nVersion: 2.8.0")
    report = json.loads(python(*CHECK, "--json", env={"PYTHONPATH": tmp_path}, code=2).stdout)
    assert report["versions"]["torch_xla"] == "2.8.0"
    assert "torch_xla 2.8.0, so run `pip install" in report["problem"]


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        ("libpython3.1.so.1.0: cannot open shared object file", "apt install libpython3."),
        ("_XLAC.so: undefined symbol: _ZN3c105Error", "built for another torch"),
    ],
)
def test_a_failed_import_is_explained(tmp_path, error, advice):
    (tmp_path / "torch_xla.py").write_text(f"raise ImportError({error!r})")
    out = python(*CHECK, env={"PYTHONPATH": tmp_path}, code=2).stdout
    assert advice in out
    assert error in out


@pytest.mark.quick
@pytest.mark.parametrize(
    "flags", ["-n 0", "--timeout nan", "--timeout 0", "--topology v5e", "-n 2 --topology v5e:2x2"]
)
def test_bad_flags_are_refused(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(["check", *flags.split()])
    assert f"argument {flags.split()[-2]}: " in capsys.readouterr().err


@on_ranks(2)
def test_a_tpu_is_spared_only_the_dtype_that_it_lacks(rank, world):
    from torch_xla_ext.cli.check import cases

    def skipped():
        return {case.name for case in cases.cases(world, None) if case.skip}

    anywhere = skipped()
    with mock.patch.object(cases.xr, "device_type", return_value="TPU"):
        assert [name.dtype for name in skipped() - anywhere] == ["complex128"] * 18
