"""`xlax run`. Most scripts here import nothing heavy, so a launch costs one import of torch."""

import json
import os
import signal
import socket
import sys
import textwrap
from pathlib import Path

import pytest

from torch_xla_ext import cli

from harness import free_port, run, run_ranks, shared_dir, started

XLAX = Path(sys.executable).with_name("xlax")
LAUNCHER_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT")


def script(folder, text, name="script.py"):
    (folder / name).write_text(textwrap.dedent(text))
    return folder / name


def forked(*arguments, unset=(), **env):
    """The exit code and the output of `xlax run`, started from the warm parent."""

    def main(rank, world):
        for name in (*LAUNCHER_VARIABLES, *unset):
            del os.environ[name]
        try:
            code = cli.main(["run", *map(str, arguments)])
        except SystemExit as exit:
            code = exit.code
        return code, (shared_dir() / "log0").read_text()

    return run_ranks(main, 1, backend=None, env=env)[0]


@pytest.mark.quick
def test_the_script_starts_as_under_plain_python(tmp_path):
    (tmp_path / "site").mkdir()
    script(tmp_path / "site", "MARK = 'theirs'", "sitecustomize.py")
    path = script(
        tmp_path,
        """
        import json, os, pathlib, sitecustomize, sys
        port = f":{int(os.environ['MASTER_PORT']):04X}"
        rows = [line.split() for name in ("tcp", "tcp6") for line in open(f"/proc/net/{name}")]
        facts = {
            "argv": sys.argv[1:],
            "name": __name__,
            "path": sys.path[:2],
            "loaded": sorted({"torch", "accelerate"} & set(sys.modules)),
            "site": sitecustomize.MARK,
            "device": os.environ["PJRT_DEVICE"],
            "world": os.environ["WORLD_SIZE"],
            "listens": [row[1][:-5] for row in rows if row[1].endswith(port) and row[3] == "0A"],
        }
        pathlib.Path(sys.path[0], os.environ["RANK"]).write_text(json.dumps(facts))
        """,
    )
    arguments = ["-n", "7", "--help", "--r", "--", "a b", "--nnodes=3"]
    code, output = forked(
        "-n", 3, path, *arguments, unset=["PJRT_DEVICE"], PYTHONPATH=tmp_path / "site"
    )
    assert code == 0, output
    for rank in range(3):
        assert json.loads((tmp_path / str(rank)).read_text()) == {
            "argv": arguments,
            "name": "__main__",
            "path": [str(tmp_path), str(tmp_path / "site")],
            "loaded": [],
            "site": "theirs",
            "device": "MULTICPU",
            "world": "3",
            "listens": ["0100007F"],
        }


@pytest.mark.quick
def test_a_device_that_is_set_stays(tmp_path):
    path = script(tmp_path, "import os; print('device', os.environ['PJRT_DEVICE'])")
    code, output = forked("-n", 1, path, PJRT_DEVICE="CPU")
    assert code == 0 and "device CPU\n" in output


@pytest.mark.quick
def test_a_module_runs(tmp_path):
    script(tmp_path, "print('running', __name__)", "module.py")
    code, output = forked("-n", 1, "--standalone", "-m", "module", PYTHONPATH=tmp_path)
    assert code == 0 and "running __main__\n" in output


@pytest.mark.parametrize("name", ["lightning", "lightning_fabric", "pytorch_lightning"])
def test_importing_lightning_imports_its_patches(tmp_path, name):
    # Stand-ins for both, since the real ones take long to import.
    script(tmp_path, "", f"{name}.py")
    (tmp_path / "torch_xla_ext").mkdir()
    script(tmp_path / "torch_xla_ext", "", "__init__.py")
    script(tmp_path / "torch_xla_ext", "print('patched')", "lightning.py")
    code, output = forked("-n", 1, script(tmp_path, f"print('before'); import {name}"))
    assert code == 0 and "before\npatched\n" in output


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning", "lightning_fabric"])
def test_an_unmodified_fabric_script(tmp_path, name):
    path = script(
        tmp_path,
        f"""
        import torch
        from {name} import Fabric
        fabric = Fabric(devices=2)
        fabric.launch()
        total = fabric.all_reduce(torch.ones(1, device=fabric.device), reduce_op="sum")
        fabric.print(torch.distributed.get_backend(), total.device.type, total.item())
        """,
    )
    assert "xlax xla 2.0\n" in run(XLAX, "run", "-n", 2, path).stdout


def test_a_tpu_that_is_present_is_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr("torch_xla_ext._compat.xla.found_libtpu", True)
    monkeypatch.setattr("torch_xla._internal.tpu.num_available_chips", lambda: 4)
    path = script(tmp_path, "import os; print('device', os.environ['PJRT_DEVICE'])")
    code, output = forked("-n", 1, path, unset=["PJRT_DEVICE"])
    assert code == 0 and "device TPU\n" in output


@pytest.mark.parametrize(
    "ending, code, words",
    [
        ("sys.exit(7)", 7, "code 7"),
        ("raise ValueError", 1, "code 1"),
        ("os.kill(os.getpid(), 9)", 137, "SIGKILL"),
    ],
)
def test_the_exit_code_is_the_failed_ranks(tmp_path, ending, code, words):
    text = f"import os, sys, time\nif os.environ['RANK'] == '0': time.sleep(600)\n{ending}"
    result, output = forked("-n", 2, script(tmp_path, text))
    assert result == code and f"xlax run: rank 1 ended with {words}" in output


@pytest.mark.quick
@pytest.mark.parametrize(
    "arguments, words",
    [
        ([__file__], "-n/--nproc-per-node/--nproc_per_node is required"),
        (["--spawn", "--nnodes", 2, __file__], "leave out --nnodes"),
        (["-n", 0, __file__], "at least 1, got '0'"),
        (["-n", 2, "absent.py"], "there is no script 'absent.py'"),
        (["-n", 2, "--run-path", __file__], "--run-path is not supported"),
        (["-n", 2, "--nnodes", "two", __file__], "'two'"),
    ],
)
def test_bad_arguments(arguments, words):
    code, output = forked(*arguments)
    assert code == 2 and words in output


def test_a_port_that_is_taken():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        code, output = forked("-n", 1, "--master-port", taken.getsockname()[1], __file__)
    assert code == 2 and "cannot use --master-port" in output


def test_a_signal_ends_the_ranks(tmp_path):
    path = script(tmp_path, "import os, time; print(os.getpid()); time.sleep(120)")
    with started(XLAX, "run", "-n", 1, path) as launcher:
        pid = int(launcher.stdout.readline())
        launcher.send_signal(signal.SIGTERM)
        assert launcher.wait(60) == 128 + signal.SIGTERM
    assert not Path(f"/proc/{pid}").exists()


@pytest.mark.slow
def test_two_launchers_form_one_job_of_an_unmodified_script(tmp_path):
    path = script(
        tmp_path,
        """
        from accelerate.utils import gather_object
        from accelerate import Accelerator
        accelerator = Accelerator()
        print(gather_object([(accelerator.process_index, accelerator.local_process_index)]))
        """,
    )
    command = [XLAX, "run", "-n", 1, "--nnodes=2", "--master-addr=127.0.0.1"]
    command += [f"--master-port={free_port()}"]
    env = {"PJRT_DEVICE": None, "GLOO_SOCKET_IFNAME": "lo"}
    with started(*command, "--node-rank=1", path, env=env) as other:
        assert run(*command, "--node-rank=0", path, env=env).stdout == "[(0, 0), (1, 0)]\n"
        assert other.communicate(timeout=60)[0] == "[(0, 0), (1, 0)]\n" and other.returncode == 0
