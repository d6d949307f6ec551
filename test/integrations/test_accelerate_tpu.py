"""The branches that accelerate and transformers take on a TPU, with MULTICPU under that name."""

import os

import pytest
import torch
import torch_xla
import torch_xla.runtime as xr
from accelerate.utils import is_torch_xla_available
from torch_xla._internal import tpu
from torch_xla.experimental import plugins
from transformers import Trainer, TrainingArguments

from torch_xla_ext.multicpu.plugin import MultiCpuPlugin

from accelerate_helpers import patch, reference, start, train
from harness import on_ranks, shared_dir


def name_the_device(name):
    def refuse(*args):
        raise AssertionError("asked torch_xla about a real TPU")

    if name == "TPU":
        tpu._get_metadata = tpu.get_tpu_env = refuse
        plugins.register_plugin("TPU", MultiCpuPlugin())
        xr.set_device_type("TPU")
        is_torch_xla_available.cache_clear()
    assert is_torch_xla_available(check_is_tpu=True) == (name == "TPU")


class Scale(torch.nn.Module):
    """Its gradient is 1, and bfloat16 can hold neither its label nor its weight after a step."""

    def __init__(self):
        super().__init__()
        self.linear, self.seen = torch.nn.Linear(1, 1, bias=False), []
        torch.nn.init.ones_(self.linear.weight)

    def forward(self, x, labels):
        y = self.linear(x)
        self.seen.append((y.dtype, labels.cpu().tolist()))
        return {"loss": y.mean()}


def check(model, steps):
    assert model.seen == [(torch.bfloat16, [1001.5])] * steps
    assert model.linear.weight.item() == pytest.approx(1 - steps * 1e-3, abs=1e-6)
    assert torch_xla._XLAC._xla_op_tensor_shape(model.linear.weight, "")["type"] == "f32"
    assert not {"XLA_USE_BF16", "XLA_DOWNCAST_BF16"} & os.environ.keys()


ROWS = [{"x": torch.ones(1), "labels": torch.tensor(1001.5)}] * 8


@pytest.mark.parametrize("device", ["TPU", "MULTICPU"])
@on_ranks(backend=None, by_ordinal=True, env={"ACCELERATE_DOWNCAST_BF16": "true"})
def test_bf16_is_autocast_over_float32_weights(rank, world, device):
    name_the_device(device)
    accelerator, model = start(mixed_precision="bf16"), Scale()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    model, optimizer, loader = accelerator.prepare(
        model, optimizer, torch.utils.data.DataLoader(ROWS)
    )
    for batch in loader:
        loss = model(**batch)["loss"]
        assert loss.dtype == torch.float32
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    check(model, 4)


@on_ranks(backend=None, by_ordinal=True)
def test_trainer_with_bf16_saves_and_resumes_on_a_tpu(rank, world):
    name_the_device("TPU")
    patch()
    torch.testing.assert_close(
        train(start(), 2, "clip_grad_norm_"), reference(2, "clip_grad_norm_")
    )
    arguments = TrainingArguments(
        shared_dir() / "out", bf16=True, per_device_train_batch_size=1, max_steps=4, save_steps=2,
        optim="sgd", learning_rate=1e-3, lr_scheduler_type="constant", report_to=[],
    )  # fmt: skip
    for resume in (None, str(shared_dir() / "out/checkpoint-2")):
        model = Scale()
        model.seen = [(torch.bfloat16, [1001.5])] * (2 if resume else 0)
        trainer = Trainer(model, arguments, train_dataset=ROWS)
        trainer.train(resume)
        trainer.accelerator.wait_for_everyone()
        check(model, 4)


@on_ranks(1, backend=None)
def test_accelerate_launch_tpu_asks_its_ranks_for_autocast(rank, world):
    from accelerate.commands import launch

    name_the_device("TPU")
    patch()
    (shared_dir() / "job.py").write_text("def main(): pass")
    seen = {}
    torch_xla.distributed.xla_multiprocessing.spawn = lambda *a, **k: seen.update(os.environ)
    flags = ["--tpu", "--mixed_precision=bf16", "--main_training_function=main"]
    launch.tpu_launcher(
        launch.launch_command_parser().parse_args([*flags, str(shared_dir() / "job.py")])
    )
    assert seen["ACCELERATE_MIXED_PRECISION"] == "bf16" and "XLA_USE_BF16" not in seen
