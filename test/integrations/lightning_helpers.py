"""What the tests of Lightning share. Only ranks may import `torch_xla_ext.lightning`."""

import importlib

import lightning
import torch
from torch.utils.data import DataLoader

from harness import compiles, executions, shared_dir

POINTS = 3 * torch.randn(32, 4, generator=torch.Generator().manual_seed(1))
QUIET = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}


def patch():
    importlib.import_module("torch_xla_ext.lightning")


def new_trainer(**options):
    patch()
    lightning.seed_everything(0, verbose=False)
    usual = {"max_epochs": 2, "num_sanity_val_steps": 0, "enable_checkpointing": False, **QUIET}
    return lightning.Trainer(default_root_dir=shared_dir(), **usual | options)


def new_fabric(**options):
    patch()
    fabric = lightning.Fabric(**options)
    fabric.launch()
    fabric.seed_everything(0, verbose=False)
    return fabric


def new_net(seed=0):
    """Its first two layers share a weight."""
    torch.manual_seed(seed)
    nn = torch.nn
    net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1))
    net[2].weight = net[0].weight
    return net


def error(net, points):
    return (net(points).squeeze(1) - points.sum(1)).square().mean()


def sgd(parameters, **options):
    return torch.optim.SGD(parameters, 0.01, momentum=0.5, **options)


def loader(world=2, **options):
    """The ranks together take 8 points a step."""
    return DataLoader(POINTS, 8 // world, shuffle=True, **options)


def shuffled(epoch):
    """The order of the DistributedSampler that Lightning adds, under the seed 0."""
    return POINTS[torch.randperm(32, generator=torch.Generator().manual_seed(epoch))]


def reference(batches=None, *, window=1, clip=None, optimizer=sgd):
    """The net after a plain loop on the CPU. By default that is two shuffled epochs."""
    net = new_net()
    optimizer = optimizer(net.parameters())
    for points in batches or torch.cat([shuffled(0), shuffled(1)]).split(8 * window):
        error(net, points).backward()
        if clip:
            getattr(torch.nn.utils, f"clip_grad_{clip}_")(net.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return net


def assert_same_weights(actual, expected, tolerance=1e-5):
    weights = {name: value.cpu() for name, value in actual.state_dict().items()}
    torch.testing.assert_close(weights, dict(expected.state_dict()), rtol=tolerance, atol=tolerance)


class Regressor(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = new_net(seed)

    def forward(self, points):
        return self.net(points)

    def training_step(self, points):
        assert points.device == self.device == torch.device("xla:0")
        return error(self.net, points)

    def configure_optimizers(self):
        return sgd(self.parameters())


class Counts(lightning.Callback):
    """What each training step compiled and executed, from its start to the next one's."""

    def __init__(self):
        self.marks = []

    def on_train_batch_start(self, *_):
        self.marks.append((compiles(), executions()))

    def per_step(self):
        return torch.tensor(self.marks).diff(dim=0).T.tolist()
