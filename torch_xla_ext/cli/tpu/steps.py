"""Whole training steps, traced by torch_xla with our collectives in them and never launched."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from torch_xla_ext._compat import xla
from torch_xla_ext.hlo.lowering import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    Lowering,
)
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.transport import routing
from torch_xla_ext.transport.device import Device
from torch_xla_ext.transport.transfer import Plan, Transfer

_ROWS, _WIDTH, _LAYERS = 64, 256, 2
_DTYPES = {"f32": torch.float32, "bf16": torch.bfloat16}


class _Group:
    """The device route of a group that exists only in the graph."""

    def __init__(self, members: range, replicas: int) -> None:
        self.size = len(members)
        groups = routing.tile(members, range(replicas))
        self._device = Device(current_rank(), routing.Route("traced only", tuple(members), groups))

    def trace(self, lowering: Lowering, x: torch.Tensor, op: str = "sum") -> torch.Tensor:
        sent, arrived = (self.size if many else 1 for many in (lowering.scatters, lowering.gathers))
        output, width = x.new_empty((len(x) * arrived // sent, *x.shape[1:])), x.numel() // sent
        slots = (width,) * sent, (width,) * arrived
        transfer = Transfer([x], [output], *slots, op if lowering.reduces else None)
        self._device.start(transfer._replace(lowering=lowering), Plan(width, True, True, True))
        return output


class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: _Group, there: Lowering, back: Lowering) -> Any:
        ctx.back = functools.partial(group.trace, back)
        return group.trace(there, x)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return ctx.back(gradient), None, None, None


_Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _step(dtype: torch.dtype, layer: _Layer, shard_rows: int, replicated: _Group | None) -> bytes:
    """Forward, backward, the average over `replicated`, and an update with momentum."""

    def data(rows: int) -> torch.Tensor:
        return xla.upload(torch.zeros(rows, _WIDTH, dtype=dtype, device="cpu"))

    weights, x = [data(shard_rows).requires_grad_() for _ in range(_LAYERS)], data(_ROWS)
    for weight in weights:
        x = F.gelu(layer(F.layer_norm(x, [_WIDTH]), weight))
    loss = x.float().square().mean()
    gradients = torch.autograd.grad(loss, weights)
    if replicated:
        gradients = tuple(replicated.trace(ALL_REDUCE, each, "avg") for each in gradients)
    momenta = [0.9 * data(shard_rows) + gradient for gradient in gradients]
    updated = [w.detach() - 0.1 * momentum for w, momentum in zip(weights, momenta, strict=True)]
    current_rank().scheduler.forget_collectives()
    return xla.graph_module([loss, *momenta, *updated])


def training_steps(replicas: int) -> Iterator[tuple[str, str, Callable[[], bytes]]]:
    """Each step's name, its element type, and a function that traces its module."""
    pair = 2 if replicas % 2 == 0 else 1
    world = _Group(range(replicas), replicas)
    neighbours, strided = _Group(range(pair), replicas), _Group(range(0, replicas, pair), replicas)

    def sharded(x: torch.Tensor, shard: torch.Tensor) -> torch.Tensor:
        whole = _Collective.apply(shard, strided, ALL_GATHER, REDUCE_SCATTER)[:_WIDTH]
        return _Collective.apply(F.linear(x, whole), neighbours, ALL_REDUCE, ALL_REDUCE)

    def expert(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        tokens = _Collective.apply(x, neighbours, ALL_TO_ALL, ALL_TO_ALL)
        return _Collective.apply(F.linear(tokens, weight), neighbours, ALL_TO_ALL, ALL_TO_ALL)

    steps: list[tuple[str, _Layer, int, _Group | None]] = [
        ("data parallel", F.linear, _WIDTH, world),
        ("sharded and tensor parallel", sharded, -(-_WIDTH // strided.size), None),
        ("experts", expert, _WIDTH, strided),
    ]
    for step in steps:
        for type, dtype in _DTYPES.items():
            yield f"training step, {step[0]}", type, functools.partial(_step, dtype, *step[1:])
