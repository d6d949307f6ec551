"""A save that fails because a rank was lost leaves the last checkpoint as it was."""

import importlib
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.core.xla_model as xm
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from transformers import PretrainedConfig, PreTrainedModel

from torch_xla_ext import CollectiveError, fused

from fault_helpers import fails, hold_launch, ones, stop
from harness import on_ranks, same, shared_dir

# The saves that every rank must call.
TOGETHER = {"dcp.save", "dcp.async_save", "save_state", "total_limit", "save"}


class Model(PreTrainedModel):
    config_class = PretrainedConfig

    def __init__(self):
        super().__init__(PretrainedConfig())
        self.kept, self.lost = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.post_init()


def torch_savers(model):
    """Each takes a folder, and whether it is the save that will fail."""
    state = model.state_dict
    return {
        "torch.save": lambda to, _: torch.save(state(), to / "a"),
        "old format": lambda to, _: torch.save(
            state(), str(to / "a"), _use_new_zipfile_serialization=False
        ),
        "new file": lambda to, last: torch.save(state(), to / str(last)),
        "xm.save": lambda to, _: xm.save(state(), to / "a", master_only=False),
        "save_file": lambda to, _: safetensors.torch.save_file(state(), to / "a"),
        "save_model": lambda to, _: safetensors.torch.save_model(model, to / "a"),
        "dcp.save": lambda to, _: dcp.save(state(), checkpoint_id=to),
        "dcp.save alone": lambda to, _: dcp.save(state(), checkpoint_id=to, no_dist=True),
        "dcp.async_save": lambda to, _: dcp.async_save(state(), checkpoint_id=to).result(),
        "save_pretrained": lambda to, last: model.save_pretrained(
            to, max_shard_size=90 if last else 70
        ),
    }


def accelerate_savers(model):
    importlib.import_module("torch_xla_ext.accelerate")
    rotation = ProjectConfiguration(automatic_checkpoint_naming=True, total_limit=1)
    plain, rotating = Accelerator(), Accelerator(project_config=rotation)
    for accelerator in (plain, rotating):
        accelerator.prepare(model, torch.optim.SGD(model.parameters()))

    def rotate(to, _):
        rotation.set_directories(str(to))
        rotating.save_state()

    return {
        "save_state": lambda to, _: plain.save_state(to),
        "total_limit": rotate,
        "save_model": lambda to, last: plain.save_model(model, to, 90 if last else 70),
    }


def trainer_savers(model):
    importlib.import_module("torch_xla_ext.accelerate")
    from transformers import Trainer, TrainingArguments

    trainer = Trainer(model, TrainingArguments(shared_dir() / "trainer", report_to=[]))
    return {"save_model": lambda to, _: trainer.save_model(str(to))}


def fabric_savers(model):
    importlib.import_module("torch_xla_ext.lightning")
    from lightning import Fabric

    (fabric := Fabric()).launch()
    return {"save": lambda to, _: fabric.save(to / "a", {"model": model})}


def files():
    found = (shared_dir() / "saved").rglob("*")
    return {path: path.read_bytes() for path in found if path.is_file()}


def lose_a_rank_and_save(rank, savers, first=None):
    """The first save that fails is the one that learns of the loss."""
    model = Model().to("xla")
    savers = savers(model)
    for name, save in savers.items():
        (folder := shared_dir() / "saved" / name).mkdir(parents=True, exist_ok=True)
        if rank == 0 or name in TOGETHER:
            save(folder, False)
    dist.barrier()
    before = files()
    assert {path.relative_to(shared_dir() / "saved").parts[0] for path in before} == set(savers)

    model.kept.weight.data.add_(1)
    if rank == 1:
        hold_launch(lambda: stop("killed"))
    dist.all_reduce(model.lost.weight.data)
    for name in [first or next(iter(savers)), *savers]:
        with pytest.raises(CollectiveError) as caught:
            savers[name](shared_dir() / "saved" / name, True)
        assert caught.value.culprits == [1], name
        assert files() == before, name
    torch.save(model.kept.state_dict(), shared_dir() / "rescued")
    same(torch.load(shared_dir() / "rescued")["weight"], model.kept.weight.cpu())


@pytest.mark.parametrize(
    "first",
    [
        pytest.param(name, marks=pytest.mark.quick if name == "torch.save" else pytest.mark.slow)
        for name in torch_savers(torch.nn.Module())
    ],
)
@on_ranks(2, victims=[1])
def test_torch_and_safetensors(rank, world, first):
    lose_a_rank_and_save(rank, torch_savers, first)


@pytest.mark.parametrize(
    ("savers", "first"),
    [
        (accelerate_savers, "total_limit"),
        pytest.param(accelerate_savers, "save_model", marks=pytest.mark.slow),
        pytest.param(accelerate_savers, "save_state", marks=pytest.mark.slow),
        pytest.param(trainer_savers, None, marks=pytest.mark.slow),
        pytest.param(fabric_savers, None, marks=pytest.mark.slow),
    ],
)
@on_ranks(2, victims=[1])
def test_training_libraries(rank, world, savers, first):
    lose_a_rank_and_save(rank, savers, first)


@on_ranks(2, victims=[1])
def test_a_fused_collective_that_never_launched_costs_only_its_results(rank, world):
    path, kept, lost = shared_dir() / f"last{rank}", ones(), ones()
    torch.save(kept, path)
    torch_xla.sync()
    with fused():
        dist.all_reduce(lost)
        if rank == 1:
            time.sleep(0.5)
            stop("killed")
        fails(lambda: dist.all_reduce(ones()), [1])
    for read in (lost.cpu, lost.sum().item, lambda: torch.save([kept, lost], path)):
        fails(read, [1])
    same(torch.load(path) + kept, [2] * 4)
