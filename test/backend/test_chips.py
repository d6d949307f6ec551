"""Start-up as on a TPU VM: finding the chips, assigning them, and devices in any order."""

import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from harness import on_ranks, python, same, shared_dir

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


def test_on_kaggle_only_a_single_process_keeps_the_local_address(tpu_vm):
    """Every launcher, `torch_xla.launch` too, configures a process through the TPU's plugin."""
    program = (
        "import os, torch_xla\n"
        "plugin = torch_xla.experimental.plugins.default()\n"
        "for size in (1, 4):\n"
        "    plugin.configure_multiprocess(0, size)\n"
        "    print(os.environ['TPU_PROCESS_ADDRESSES'])"
    )
    done = python("-c", program, env=tpu_vm | ONE_HOST | {"TPU_PROCESS_ADDRESSES": "local"})
    assert done.stdout.split() == ["local", ",".join(f"localhost:{8476 + n}" for n in range(4))]


@on_ranks(2, backend=None, env={"PJRT_DEVICE": "TPU"})
def test_init_refuses_a_count_that_does_not_fit_the_chips(rank, world):
    with (
        mock.patch.object(torch_xla._internal.tpu, "num_available_chips", return_value=4),
        pytest.raises(ValueError, match="has 4 TPU chips, but the job starts 2 processes"),
    ):
        dist.init_process_group("xlax")
    assert not torch_xla._XLAC._xla_runtime_is_initialized()


@pytest.mark.parametrize("fixed", [True, False])
@on_ranks(2, backend=None)
def test_seeding_may_come_before_the_accelerator(rank, world, fixed):
    from accelerate import Accelerator
    from accelerate.utils import set_seed

    from torch_xla_ext.bootstrap import chips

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
