"""The targets for large models: FSDP2's memory and speed, and activation checkpointing."""

import contextlib
import functools
import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from torch_xla_ext import fused
from torch_xla_ext.cli.bench import workloads
from torch_xla_ext.cli.bench.report import CHECKPOINTING, FSDP_MEMORY, FSDP_STEP, Row, target
from torch_xla_ext.cli.bench.timing import Clock, resident_when_idle

_Run = Callable[[], None]
_LAYERS, _ROUNDS = 8, 7
XLA_FSDP = "XlaFullyShardedDataParallel"


class _Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        linear = functools.partial(nn.Linear, bias=False)
        self.norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.qkv, self.out = linear(width, 3 * width), linear(width, width)
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (24, -1)).transpose(1, 2).chunk(3, 1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(self.up(self.mlp_norm(x)).relu())


def _transformer(width: int) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(_Block(width) for _ in range(_LAYERS)))


def _fsdp2(model: nn.Sequential) -> Any:
    from torch.distributed.fsdp import fully_shard

    for layer in model:
        fully_shard(layer)
    return fully_shard(model)


def _xla_fsdp(model: nn.Sequential) -> Any:
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    layers = [XlaFullyShardedDataParallel(layer.to("xla")) for layer in model]
    return XlaFullyShardedDataParallel(nn.Sequential(*layers))


def _ddp(model: nn.Sequential) -> Any:
    return DistributedDataParallel(model.to("xla"), gradient_as_bucket_view=True)


def _training(
    parallelize: Callable[[nn.Sequential], Any], width: int = 512, length: int = 32
) -> Callable[..., None]:
    """By default 25 million parameters, and 64 tokens for each rank."""
    model = parallelize(_transformer(width))
    optimizer, batch = torch.optim.AdamW(model.parameters(), 1e-4), torch.randn(2, length, width)

    def step(region: Callable[[], Any] = contextlib.nullcontext) -> None:
        x = batch.to("xla")
        with region():
            model(x).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        workloads.settle()

    return step


def small_step(side: str) -> _Run:
    """25,000 parameters and 8 tokens, so that the arithmetic takes next to no time."""
    return _training(_xla_fsdp if side == XLA_FSDP else _fsdp2, 16, 4)


def _backward(recompute: bool) -> _Run:
    """0.4 million parameters, and 4,096 tokens."""
    model, batch = _transformer(64).to("xla"), torch.randn(32, 128, 64)

    def step() -> None:
        model.zero_grad()
        x = batch.to("xla")
        for layer in model:
            x = checkpoint(layer, x, use_reentrant=False) if recompute else layer(x)
        x.square().mean().backward()
        del x
        workloads.settle()

    return step


def _peak(clock: Clock, make: Callable[[], _Run]) -> float:
    """The most that a steady step takes, with its model, above the process before that existed."""
    gc.collect()
    idle, step = resident_when_idle(), make()
    clock.time(step, 3)
    held = resident_when_idle() - idle
    return clock.worst(held) + clock.one_call(step)["peak_bytes"]


def measure(clock: Clock, name: str) -> Iterator[Row]:
    if name == CHECKPOINTING:
        ours, theirs = (_peak(clock, functools.partial(_backward, on)) for on in (True, False))
        yield target(CHECKPOINTING, "without it", ours, theirs, 0.6, "B")
    elif name == FSDP_MEMORY:
        small_step("xlax")()  # Or only the first side would pay for starting the compiler.
        ours, theirs = (_peak(clock, functools.partial(_training, way)) for way in (_fsdp2, _ddp))
        yield target(FSDP_MEMORY, "DDP", ours, theirs, 0.45, "B")
    elif name == FSDP_STEP:
        step = _training(_fsdp2)
        runs: list[_Run] = [step, lambda: step(fused), _training(_xla_fsdp)]
        clock.race(runs, [2] * 3, 1)
        default, in_one_graph, theirs = clock.race(runs, [1] * 3, _ROUNDS)
        yield target(FSDP_STEP, XLA_FSDP, default, theirs, 1.4)
        yield target(f"{FSDP_STEP}, in fused()", XLA_FSDP, in_one_graph, theirs, 1.1)
