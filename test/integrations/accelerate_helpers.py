"""What the tests of accelerate share. Only ranks may import `torch_xla_ext.accelerate`."""

import copy
import dataclasses
import importlib
import os
from pathlib import Path

import accelerate
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

# test_accelerate_launch.py runs these tests again with an earlier release first on the path.
assert accelerate.__version__ == os.environ.get("EXPECTED_ACCELERATE", "1.16.0")


def patch():
    importlib.import_module("torch_xla_ext.accelerate")


def start(**options):
    patch()
    return Accelerator(**options)


def configured(**options):
    return start(dataloader_config=DataLoaderConfiguration(**options))


def gathered(accelerator, loader):
    return [x for batch in loader for x in accelerator.gather_for_metrics(batch).tolist()]


@dataclasses.dataclass
class Config:
    path: Path


INPUTS = torch.linspace(-2, 3, 40).reshape(20, 2)


def new_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 1)


def reference(window, clip=None):
    """Two epochs in one CPU process, in batches of 4."""
    model = new_model(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for rows in INPUTS.split(4 * window) * 2:
        for batch in rows.split(4):
            (model(batch).square().mean() / window).backward()
        if clip:
            getattr(torch.nn.utils, clip)(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(accelerator, window, clip=None, clipper=None, backward=None):
    """`clipper` has the function named `clip`."""
    accelerator.gradient_accumulation_steps = window
    model = new_model(accelerator.process_index)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, fused=True)
    loader = DataLoader(INPUTS, 4 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                (backward or accelerator.backward)(model(batch).square().mean())
                if clip and accelerator.sync_gradients:
                    norm = getattr(clipper or accelerator, clip)(model.parameters(), 0.5)
                    if norm is not None and accelerator.is_main_process:
                        assert norm.item() > 0  # A read on one rank must not hang.
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 0:  # As from a checkpoint that another device wrote.
            saved = copy.deepcopy(optimizer.state_dict())
            saved["param_groups"][0]["fused"] = True
            optimizer.load_state_dict(saved)
    return {name: value.cpu() for name, value in model.state_dict().items()}
