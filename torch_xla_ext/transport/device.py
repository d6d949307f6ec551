"""Runs transfers as HLO programs on the XLA device."""

import functools
from collections.abc import Callable, Sequence

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import xla
from torch_xla_ext.schedule import graph, isolated
from torch_xla_ext.transport.routing import Route
from torch_xla_ext.transport.transfer import Transfer, store

_Run = Callable[[hlo.Program, Sequence[torch.Tensor]], list[torch.Tensor]]


@functools.cache
def _type_of(dtype: torch.dtype) -> str:
    return xla.element_type(torch.empty(0, dtype=dtype, device="cpu"))


@functools.lru_cache(1024)
def _root_operand(replica: int, rank: int) -> torch.Tensor:
    return xla.upload(torch.tensor([replica, rank], dtype=torch.int32, device="cpu"))


def _shapes(tensors: Sequence[torch.Tensor]) -> tuple[tuple[int, ...], ...]:
    return tuple([tuple(tensor.shape) for tensor in tensors])


def _is_shape(tensor: torch.Tensor) -> bool:
    """Whether ranks may be gathering it to compare sizes, as torchmetrics does.

    torch_xla's graph hash cannot tell which of two like inputs a graph uses a second time. So
    `sizes[0] == max(sizes)` and `sizes[1] == max(sizes)` share a program, and one gets the other's
    answer. Tagging each rank's size keeps them apart.
    """
    return tensor.dtype == torch.int64 and tensor.dim() <= 1 and tensor.numel() <= 8


class Device:
    """The device route of one group. Only the thread that traces may use it."""

    def __init__(self, route: Route) -> None:
        self._route = route

    def start(self, transfer: Transfer) -> torch.Tensor:
        """Launch as its own program. The sources must have been flushed.

        The targets get values that the device will fill in. Returns a scalar that comes with them.
        """
        return self._run(transfer, isolated.run, chained=False)[-1]

    def trace(self, transfer: Transfer) -> None:
        """Add to the pending graph."""
        self._run(transfer, graph.trace, chained=True)

    def exchange_bytes(
        self, kind: str, data: torch.Tensor, result: tuple[int, ...], root: int | None
    ) -> list[torch.Tensor]:
        """Launch a collective on a uint8 CPU tensor. Returns its result and a scalar."""
        program = hlo.Collective(kind, "u8", (tuple(data.shape),), (result,), self._route.groups)
        return isolated.run(program, [data, *self._root(program, root)])

    def _root(self, program: hlo.Collective, root: int | None) -> list[torch.Tensor]:
        if root is None or not program.rooted:
            return []
        return [_root_operand(self._route.members[root], root)]

    def _run(self, transfer: Transfer, run: _Run, chained: bool) -> list[torch.Tensor]:
        type = _type_of(transfer.sources[0].dtype)
        inputs = [self._as_type(source, type, run) for source in transfer.sources]
        wanted = results = _shapes(transfer.targets)
        # Padding has programs of its own, so an isolated collective's is the same on all ranks.
        sent = (transfer.width,) * len(transfer.send)
        arrived = (transfer.width,) * len(transfer.receive)
        if not transfer.is_even:
            pad = hlo.Regroup(type, _shapes(inputs), ((sum(sent),),), transfer.send, sent)
            inputs, results = run(pad, inputs), ((sum(arrived),),)

        # In a traced graph, the layouts also depend on the work around the collective.
        groups, shaped = self._route.groups, transfer.alike and not chained
        program = hlo.Collective(
            transfer.kind, type, _shapes(inputs), results, groups, transfer.op, chained, shaped
        )
        inputs += self._root(program, transfer.root)
        outputs = graph.trace_collective(program, inputs) if chained else run(program, inputs)

        # The root of a traced broadcast stores its own value again, so that its graph is like the
        # others'. Under torch.compile, which drops the token, only that keeps the root in it.
        if transfer.keep or (chained and transfer.kind == "broadcast"):
            values = outputs[: len(results)]
            if not transfer.is_even:
                values = run(hlo.Regroup(type, results, wanted, arrived, transfer.receive), values)
            if transfer.kind == "all_gather" and _is_shape(transfer.sources[0]) and len(values) > 1:
                values = [graph.tagged(value, type, i) for i, value in enumerate(values)]
            store(transfer.targets, values)
        return outputs

    @staticmethod
    def _as_type(tensor: torch.Tensor, type: str, run: _Run) -> torch.Tensor:
        """Some of torch_xla's operators leave a tensor in another type than its dtype says."""
        held = xla.element_type(tensor)
        if held == type:
            return tensor
        return run(hlo.Convert(hlo.Array(held, tuple(tensor.shape)), type), [tensor])[0]
