"""How a Lightning job starts, what it refuses, and which jobs are left alone."""

import json
import os
import sys

import lightning
import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr
from lightning.fabric.utilities.throughput import get_available_flops
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.utils.data import DataLoader
from torch_xla._internal import tpu

from harness import ROOT, on_ranks, python, run, run_ranks
from lightning_helpers import (
    POINTS,
    QUIET,
    Regressor,
    assert_same_weights,
    error,
    loader,
    new_fabric,
    new_net,
    new_trainer,
    patch,
    reference,
    sgd,
)

SCRIPT = """
import json, sys
import torch
{imports}
from torch.utils.data import DataLoader

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, x):
        assert x.device.type == "xla" and torch.distributed.get_backend() == "xlax"
        return (self.weight * x).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)

if __name__ == "__main__":
    trainer = pl.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, {options})
    with trainer.init_module():
        module = Module()
    trainer.fit(module, DataLoader(torch.tensor([1.0, 2.0, 4.0, 8.0])))
    if trainer.is_global_zero:
        print(json.dumps([module.weight.item(), trainer.world_size]))
"""
OURS = "import torch_xla_ext.lightning"


def launched(folder, launcher, imports, options=""):
    (folder / "train.py").write_text(SCRIPT.format(imports=imports, options=options))
    done = run(*launcher, "train.py", cwd=folder)
    assert json.loads(done.stdout.splitlines()[-1]) == [-7.5, 2]


@pytest.mark.slow
def test_python_alone_starts_the_ranks_also_for_the_separate_package(tmp_path):
    launched(tmp_path, [sys.executable], f"{OURS}\nimport pytorch_lightning as pl")


@pytest.mark.slow
def test_ddp_spawn(tmp_path):
    launched(tmp_path, [sys.executable], f"import lightning as pl\n{OURS}", "strategy='ddp_spawn'")


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning", "pytorch_lightning"])
def test_xlax_run_needs_no_import(tmp_path, package):
    xlax = [sys.executable, "-m", "torch_xla_ext.cli", "run", "-n", 2]
    launched(tmp_path, xlax, f"import {package} as pl")


def without_launcher(test):
    """Run it in one process that no launcher has started."""

    def main(rank, world):
        for name in list(os.environ):
            if name.endswith(("RANK", "WORLD_SIZE")) or name.startswith(("MASTER_", "TORCHEL")):
                del os.environ[name]
        test()

    def wrapper():
        run_ranks(main, 1, backend=None)

    wrapper.__name__ = test.__name__
    return wrapper


@without_launcher
def test_in_a_notebook_each_call_forks_ranks_and_brings_their_results_back():
    lightning.fabric.utilities.imports._IS_INTERACTIVE = True
    torch.cuda._is_in_bad_fork = lambda: False  # Unlike a notebook, this process is itself a fork.
    new_trainer().fit(module := Regressor(), loader())
    assert_same_weights(module.net, reference())
    assert lightning.Fabric().launch(lambda f: f.all_gather(f.global_rank).tolist()) == [0, 1]
    assert not torch_xla._XLAC._xla_runtime_is_initialized()


@without_launcher
def test_one_device_needs_no_group_and_then_a_second_cannot_be_added():
    new_trainer(devices=1).fit(module := Regressor(), DataLoader(POINTS, 8))
    assert_same_weights(module.net, reference(POINTS.split(8) * 2))

    fabric, net = lightning.Fabric(devices=1), new_net()
    net, optimizer = fabric.setup(net, sgd(net.parameters()))
    for points in fabric.setup_dataloaders(DataLoader(POINTS, 8)):
        fabric.backward(error(net, points))
        optimizer.step()
        optimizer.zero_grad()
    assert_same_weights(net, reference(POINTS.split(8)))
    assert fabric.device.type == "xla" and not dist.is_initialized()

    draws = [fabric.seed_everything(n) and torch.rand(4, device="xla").tolist() for n in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]

    with pytest.raises(RuntimeError, match="already opened the XLA device as one of 1"):
        new_trainer(devices=2)


@on_ranks(backend=None)
def test_settings_that_cannot_work_are_refused(rank, world):
    scaled = lightning.fabric.plugins.MixedPrecision("16-mixed", "cpu")
    for options, message in [
        ({"devices": [1]}, "must be .auto. or a count"),
        ({"devices": 1}, "the launcher started 2 processes"),
        ({"strategy": "fsdp"}, "another form of DDPStrategy, but it is 'fsdp'"),
        ({"strategy": "xla_fsdp"}, "another form of DDPStrategy"),
        ({"plugins": scaled}, "no gradient scaler"),
    ]:
        with pytest.raises(ValueError, match=message):
            new_fabric(**options)
    with pytest.raises(ValueError, match="process_group_backend must be"):
        new_trainer(strategy=DDPStrategy(process_group_backend="nccl")).fit(Regressor(), loader())
    dist.init_process_group("gloo")
    with pytest.raises(ValueError, match='has made a process group of "gloo"'):
        new_fabric()


@on_ranks(backend=None)
def test_hosts_that_would_train_apart_are_refused(rank, world):
    xr.process_count = lambda: 8  # As on a pod, if Lightning is not told of the other hosts.
    with pytest.raises(RuntimeError, match=r"runtime has 8 processes.*num_nodes"):
        new_fabric()


@on_ranks(1, backend=None)
def test_a_lightning_of_another_form_fails_only_on_xla(rank, world):
    lightning.fabric.connector._Connector._lazy_init_strategy = lambda self: None
    patch()
    assert lightning.Fabric(accelerator="cpu").device.type == "cpu"
    with pytest.raises(ImportError, match=r"supports lightning 2.6.*_lazy_init_strategy"):
        lightning.Fabric()


class OnCpu(Regressor):
    def training_step(self, points):
        assert points.is_cpu
        return error(self.net, points)


@pytest.mark.quick
@on_ranks(backend=None)
def test_a_cpu_job_is_left_alone(rank, world):
    trainer = new_trainer(accelerator="cpu", devices=2)
    trainer.fit(module := OnCpu(), loader())
    assert_same_weights(module.net, reference())
    fabric = new_fabric(accelerator="cpu", devices=2, precision="bf16-mixed")
    assert next(iter(fabric.setup_dataloaders(loader()))).is_cpu
    assert type(trainer.strategy) is DDPStrategy and dist.get_backend() == "gloo"
    assert type(fabric.strategy).__name__ == "DDPStrategy"
    assert fabric.strategy.precision.device == "cpu"
    assert not torch_xla._XLAC._xla_runtime_is_initialized()


@pytest.mark.parametrize("device", ["CPU", "MULTICPU"])
@pytest.mark.parametrize("skips", [True, False], ids=["skip_mds_query", "unset"])
def test_off_a_tpu_nobody_asks_the_metadata_server(device, skips):
    def main(rank, world):
        asked = []
        tpu._get_metadata = lambda key: asked.append(key) or pytest.fail(f"asked for {key}")
        if not skips:
            tpu._using_env_vars = lambda: False  # What torch_xla concludes without the variable.
        patch()
        trainer = lightning.Trainer(devices=1, **QUIET)
        assert (type(trainer.strategy) is SingleDeviceStrategy) == (device == "CPU")
        assert trainer.strategy.root_device.type == ("cpu" if device == "CPU" else "xla")
        assert lightning.Fabric(accelerator="cpu").device.type == "cpu"
        assert get_available_flops(torch.device("xla"), torch.bfloat16) is None
        assert asked == []

    run_ranks(main, 1, backend=None, env={"PJRT_DEVICE": device})


@pytest.mark.slow
def test_the_import_loads_no_lightning_and_starts_nothing():
    program = (
        "import sys, threading, torch_xla, torch_xla_ext.lightning\n"
        "print('lightning' in sys.modules, threading.active_count(),\n"
        "      torch_xla._XLAC._xla_runtime_is_initialized())"
    )
    assert python("-c", program, cwd=ROOT).stdout == "False 1 False\n"
