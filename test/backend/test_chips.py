"""Start-up as on a TPU VM: finding the chips, assigning them, and devices in any order."""

import os
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt, tpu

from torch_xla_ext._compat import xla
from torch_xla_ext.backend import rendezvous
from torch_xla_ext.bootstrap import chips
from torch_xla_ext.multicpu import layout

from harness import free_port, on_ranks, python, same, shared_dir

# Shows torch_xla a bus with four chips, and takes away its means to reach a metadata server.
FOUR_CHIPS = """
import glob, os, requests
requests.get, real = None, glob.glob
bus = os.path.join(os.path.dirname(__file__), "bus")
glob.glob = lambda pattern, **options: real(pattern.replace("/sys/bus/pci/devices", bus), **options)
"""
ONE_HOST = {
    "PJRT_DEVICE": "TPU",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_HOST_BOUNDS": "1,1,1",
    "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1",
    "TPU_WORKER_ID": 0,
}
XLAX = ("-m", "torch_xla_ext.cli")


@pytest.fixture
def tpu_vm(tmp_path):
    for chip in range(4):
        (folder := tmp_path / "bus" / str(chip)).mkdir(parents=True)
        (folder / "vendor").write_text("0x1ae0")
        (folder / "device").write_text("0x005e")
    (tmp_path / "sitecustomize.py").write_text(FOUR_CHIPS)
    paths = filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")])
    library = tmp_path / "libtpu.so"  # No test here gets as far as loading it.
    return {"PYTHONPATH": os.pathsep.join(paths), "PJRT_DEVICE": None, "TPU_LIBRARY_PATH": library}


def test_the_commands_find_the_chips_and_refuse_another_count(tpu_vm):
    done = python(*XLAX, "run", "-n", 3, "-m", "this", env=tpu_vm, code=2)
    assert "has 4 TPU chips, but the job starts 3 processes" in done.stderr


@pytest.mark.slow
def test_xlax_run_assigns_each_rank_its_chip_when_torch_xla_is_imported(tpu_vm, tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, torch_xla\n"
        "assert not torch_xla._XLAC._xla_runtime_is_initialized()\n"
        "os.write(1, '{LOCAL_RANK}:{TPU_VISIBLE_CHIPS} '.format(**os.environ).encode())"
    )
    done = python(*XLAX, "run", "-n", 4, script, env=tpu_vm | ONE_HOST)
    assert sorted(done.stdout.split()) == ["0:0", "1:1", "2:2", "3:3"]


def host(count, **variables):
    """This process is the third of a host with mocked chips. No runtime starts."""
    tpu._get_metadata = None
    mock.patch.object(tpu, "num_available_chips", return_value=count).start()
    mock.patch.object(xla, "found_libtpu", True).start()
    os.environ.update({name: str(value) for name, value in ONE_HOST.items()})
    os.environ.update(LOCAL_RANK="2", LOCAL_WORLD_SIZE=str(count), WORLD_SIZE=str(count))
    os.environ.update(variables)


POD = {"TPU_HOST_BOUNDS": "1,2,1", "TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1"}
# What the host presets, and this process's bounds, task, and number of addresses.
HOSTS = {
    "a VM": ({}, "2,2,1", 2, 4),
    "TPU7x": ({"TPU_ACCELERATOR_TYPE": "tpu7x-8"}, "2,2,1,2", 2, 4),
    "Kaggle": ({"TPU_PROCESS_ADDRESSES": "local", "CLOUD_TPU_TASK_ID": "0"}, "2,2,1", 2, 4),
    "Kaggle without its address": ({"CLOUD_TPU_TASK_ID": "0"}, "2,2,1", 2, 4),
    "a pod of GKE": (
        POD
        | {"TPU_PROCESS_ADDRESSES": "a:8471,b:8471", "TPU_PROCESS_PORT": "8471", "WORLD_SIZE": "8"},
        *("2,4,1", 6, 8),
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("name", HOSTS)
@on_ranks(1, backend=None)
def test_each_process_gets_its_own_place(rank, world, name):
    presets, bounds, task, processes = HOSTS[name]
    host(4, **presets)
    chips.assign()
    assigned = dict(os.environ)
    with (
        mock.patch.object(xm, "get_xla_supported_devices", side_effect=StopIteration),
        pytest.raises(StopIteration),  # It has come as far as opening the chip.
    ):
        rendezvous.start_runtime()
    assert dict(os.environ) == assigned
    listed = assigned["TPU_PROCESS_ADDRESSES"].split(",")
    assert (assigned["TPU_PROCESS_BOUNDS"], assigned["CLOUD_TPU_TASK_ID"]) == (bounds, str(task))
    assert len(set(listed)) == processes
    assert listed[task].endswith(":" + assigned["TPU_PROCESS_PORT"])
    assert assigned["TPU_CHIPS_PER_PROCESS_BOUNDS"] == "1,1,1"


@on_ranks(1, backend=None)
def test_a_single_process_and_a_users_own_places_keep_their_variables(rank, world):
    host(4, TPU_PROCESS_ADDRESSES="local")
    tpu.configure_topology(0, 1)
    assert os.environ["TPU_PROCESS_ADDRESSES"] == "local"
    own = {"TPU_PROCESS_ADDRESSES": "h:1,h:2", "TPU_PROCESS_PORT": "2", "CLOUD_TPU_TASK_ID": "1"}
    os.environ.update(own)
    tpu.configure_topology(1, 2)
    assert own.items() <= os.environ.items()


@on_ranks(1, backend=None)
def test_one_host_of_a_pod_is_refused_before_its_runtime_waits_for_the_others(rank, world):
    host(4, **POD)
    with pytest.raises(ValueError, match=r"needs 8 processes, but the job has 4 .*--nnodes 2"):
        rendezvous.start_runtime()
    assert not xla.runtime_started()


@pytest.mark.parametrize("init_method", [None, "xla://"])
@on_ranks(4, backend=None)
def test_hosts_that_share_a_runtime_do_not_train_as_separate_jobs(rank, world, init_method):
    mock.patch.object(layout, "from_environment", return_value=layout.from_environment()).start()
    port = shared_dir() / f"port{rank // 2}"
    if rank % 2 == 0:
        port.with_suffix(".new").write_text(str(free_port()))
        port.with_suffix(".new").rename(port)
    while not port.exists():
        time.sleep(0.05)
    local = str(rank % 2)
    os.environ.update(RANK=local, LOCAL_RANK=local, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ["MASTER_PORT"] = port.read_text()
    with pytest.raises(ValueError, match=r"needs 4 processes, but the job has 2 .*--nnodes 2"):
        dist.init_process_group("xlax", init_method)


@pytest.mark.parametrize(
    "command",
    [
        (*XLAX, "run", "-n", 4, "-m", "this"),
        (*XLAX, "check"),
        ("-c", "import torch; torch.distributed.init_process_group('xlax')"),
        ("-c", "import torch_xla; torch_xla.launch(print)"),
    ],
    ids=["run", "check", "script", "launch"],
)
def test_chips_without_libtpu_are_not_taken_for_a_cpu_host(tpu_vm, tmp_path, command):
    with (tmp_path / "sitecustomize.py").open("a") as file:
        file.write("import sys; sys.modules['libtpu'] = None")
    env = tpu_vm | {"TPU_LIBRARY_PATH": None, "TPU_ACCELERATOR_TYPE": "v5litepod-4"}
    done = python(*command, env=env, code=None)
    assert done.returncode and 'Run `pip install "torch_xla[tpu]==' in done.stdout + done.stderr


@on_ranks(2, backend=None, env={"PJRT_DEVICE": "TPU"})
def test_init_refuses_a_count_that_does_not_fit_the_chips(rank, world):
    with (
        mock.patch.object(tpu, "num_available_chips", return_value=4),
        mock.patch.object(xla, "found_libtpu", True),
        pytest.raises(ValueError, match="has 4 TPU chips, but the job starts 2 processes"),
    ):
        dist.init_process_group("xlax")
    assert not torch_xla._XLAC._xla_runtime_is_initialized()


@pytest.mark.parametrize("fixed", [True, False])
@on_ranks(2, backend=None)
def test_seeding_may_come_before_the_accelerator(rank, world, fixed):
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    with mock.patch.object(chips, "assign", chips.assign if fixed else lambda: None):
        import torch_xla_ext.accelerate  # noqa: F401
    if fixed:
        set_seed(0)
        same(Accelerator().reduce(torch.ones(1).to("xla"), "sum"), [2])
    else:
        with pytest.raises(RuntimeError, match="before it was assigned a chip"):
            set_seed(0)


@pytest.mark.parametrize("everyone", [False, True])
@on_ranks(2, backend=None)
def test_rank_0_saves_although_it_is_not_first_on_its_host(rank, world, everyone):
    path = shared_dir() / "saved" / "x.pt"
    path.parent.mkdir(exist_ok=True)
    dist.init_process_group("xlax", init_method="xla://")
    assert xm.is_master_ordinal() == (dist.get_rank() == 1)
    if everyone or dist.get_rank() == 0:
        xm.save(torch.arange(3.0).to("xla"), path)
    dist.barrier()
    same(torch.load(path), [0, 1, 2])
    assert list(path.parent.iterdir()) == [path]


@on_ranks(4, backend=None)
def test_the_compilation_cache_may_follow_init_under_launch(rank, world):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    pjrt.initialize_multiprocess(rank, world)
    dist.init_process_group("xlax")
    xr.initialize_cache(str(cache := shared_dir() / f"cache{rank}"))
    dist.all_reduce(x := torch.ones(1).to("xla"))
    same(x, [4])
    assert any(cache.iterdir())
