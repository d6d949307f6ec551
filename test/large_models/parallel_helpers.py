"""Small models, each with its twin on the CPU, and a loop that trains both."""

import contextlib
import copy
import functools

import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
import torch_xla.debug.metrics as met
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor import parallel as tp

from harness import compiles


@functools.cache
def mesh_of(**sizes):
    """Tests on shared ranks share their meshes, since each new group costs a start-up."""
    sizes = sizes or {"all": dist.get_world_size()}
    return init_device_mesh("xla", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu()


def close(actual, expected, tolerance=2e-5):
    torch.testing.assert_close(whole(actual), expected.detach(), rtol=tolerance, atol=tolerance)


def same_weights(model, twin, tolerance=2e-5):
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        close(ours, theirs, tolerance)


def mlps(hidden=8):
    """Both are on the CPU."""
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 4), nn.LayerNorm(4))
    return copy.deepcopy(twin), twin


def shard(model, mesh, **options):
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh, **options)
    return model


def batch(step):
    return torch.randn(8, 4, generator=torch.Generator().manual_seed(step))


def regression(model, x):
    return (model(x).float() - x.flip(-1)).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3)


def train(
    model,
    optimizer,
    steps=range(3),
    *,
    part=(0, 1),
    device="xla",
    data=batch,
    loss=regression,
    clip=None,
    region=contextlib.nullcontext,
):
    """On part `part[0]` of `part[1]` of each batch. Gives each step's compiles and fallbacks."""
    costs = []
    for step in steps:
        met.clear_all()
        x = data(step).chunk(part[1])[part[0]].to(device)
        with region():
            loss(model, x).backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            optimizer.zero_grad()
        torch_xla.sync()
        costs.append((compiles(), [name for name in met.counter_names() if "aten::" in name]))
    return costs


def train_both(model, twin, optimizer=sgd, tolerance=2e-5, **options):
    """The last step must compile nothing, and keep all its work on the device."""
    assert train(model, optimizer(model), **options)[-1] == (0, [])
    on_cpu = {"part": (0, 1), "device": "cpu", "region": contextlib.nullcontext}
    train(twin, optimizer(twin), **options | on_cpu)
    same_weights(model, twin, tolerance)


class Block(nn.Module):
    """Four heads of queries, and two of keys and values."""

    def __init__(self):
        super().__init__()
        self.norm, self.mlp_norm = nn.LayerNorm(8), nn.RMSNorm(8)
        self.q, self.k, self.v = nn.Linear(8, 8), nn.Linear(8, 4, False), nn.Linear(8, 4)
        self.out, self.up, self.down = nn.Linear(8, 8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        y = self.norm(x)
        heads = [f(y).unflatten(-1, (-1, 2)).transpose(1, 2) for f in (self.q, self.k, self.v)]
        y = F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
        x = x + self.out(y.transpose(1, 2).flatten(2))
        return x + self.down(F.silu(self.up(self.mlp_norm(x))))


def language_models(vocabulary=12):
    torch.manual_seed(0)
    twin = nn.Sequential(nn.Embedding(vocabulary, 8), Block(), nn.Linear(8, vocabulary))
    return copy.deepcopy(twin), twin


def tokens(step):
    return torch.randint(11, (4, 5), generator=torch.Generator().manual_seed(step))


def next_token(model, x):
    return F.cross_entropy(model(x[:, :-1]).flatten(0, 1), x[:, 1:].flatten())


def split(model, mesh):
    """Column, row, sequence and loss parallel, with attention on DTensors."""
    by_sequence = {"input_layouts": Shard(1), "use_local_output": False}
    plan = {
        "0": tp.RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        **{f"1.{name}": tp.SequenceParallel() for name in ("norm", "mlp_norm")},
        **{f"1.{name}": tp.ColwiseParallel(**by_sequence) for name in ("q", "k", "v", "up")},
        **{f"1.{name}": tp.RowwiseParallel(output_layouts=Shard(1)) for name in ("out", "down")},
        "2": tp.ColwiseParallel(**by_sequence),
    }
    return tp.parallelize_module(model, mesh, plan)
