"""Runs transfers as HLO programs on the XLA device."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import xla
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.hlo.lowering import BROADCAST
from torch_xla_ext.schedule import programs
from torch_xla_ext.schedule.completion import Completion, Read
from torch_xla_ext.schedule.rank import Rank
from torch_xla_ext.transport.routing import Route
from torch_xla_ext.transport.transfer import (
    OVER,
    Flight,
    Plan,
    Tensors,
    Transfer,
    shapes,
    store,
)

_Run = Callable[[hlo.Program, Tensors], list[torch.Tensor]]


@functools.cache
def _type_of(dtype: torch.dtype) -> str:
    return xla.element_type(torch.empty(0, dtype=dtype, device="cpu"))


def only_all_reduces(transfer: Transfer) -> bool:
    """Whether it is the one kind of collective around which a TPU lets the ranks' graphs differ."""
    assert transfer.lowering is not None
    type = _type_of(transfer.sources[0].dtype)
    return hlo.only_all_reduces(transfer.lowering, type, transfer.reduce_op)


def _root_operand(replica: int, rank: int) -> torch.Tensor:
    return xla.upload(torch.tensor([replica, rank], dtype=torch.int32, device="cpu"))


def _as_type(tensor: torch.Tensor, type: str, run: _Run) -> torch.Tensor:
    """Some of torch_xla's operators leave a tensor in another type than its dtype says."""
    if tensor.is_cpu or (held := xla.element_type(tensor)) == type:
        return tensor
    return run(hlo.Convert(hlo.Array(held, tuple(tensor.shape)), type), [tensor])[0]


class DeviceFlight(Flight):
    """A launched program. Its output is read only once somebody waits, and goes to `deliver`."""

    def __init__(
        self,
        completion: Completion,
        output: torch.Tensor,
        deliver: Callable[[Any], object] = lambda _: None,
    ) -> None:
        self.read, self._completion, self._deliver = Read(output), completion, deliver

    def start_reading(self) -> None:
        self._completion.submit(self.read)

    def wait(self, seconds: float) -> bool:
        self.start_reading()
        return self.read.wait(seconds)

    def finish(self) -> None:
        if self.read.error:
            raise self.read.error
        self._deliver(self.read.value)

    def abort(self, error: CollectiveError) -> None:
        self.start_reading()
        self._completion.give_up(error)


class Device:
    """The device route of one group. Only the thread that traces may use it."""

    def __init__(self, rank: Rank, route: Route) -> None:
        self._rank, self._route = rank, route
        # Not for a traced graph, which would be another program whenever two roots are equal.
        self._shared_root_operand = functools.lru_cache(1024)(_root_operand)

    def start(self, transfer: Transfer, plan: Plan) -> Flight:
        """Trace the transfer, or launch it as its own program once its sources are flushed.

        XLA targets at once get values that the device will fill in. An object's frame comes in a
        CPU tensor, and its target gets the result when the flight finishes.
        """
        lowering, groups, root = transfer.lowering, self._route.groups, transfer.root
        assert lowering is not None
        scheduler, completion = self._rank.scheduler, self._rank.completion
        run: _Run = programs.trace if plan.fused else scheduler.run
        type = _type_of(transfer.sources[0].dtype)
        sources, on_xla = transfer.sources, transfer.on_xla
        if on_xla and not (plan.fused or xla.functionalizes()):
            # Nothing was flushed. Launch copies, so that each view stays tied to its base.
            sources = [source.detach().clone() for source in sources]
            xla.sync_tensors(sources, [], False)
        inputs = [_as_type(source, type, run) for source in sources]
        wanted = results = shapes(transfer.targets)
        # Padding and reshaping have programs of their own, so that an isolated collective's program
        # is the same on all ranks.
        sent, arrived = (plan.width,) * len(transfer.send), (plan.width,) * len(transfer.receive)
        if regroup := not plan.even or plan.alike is False:
            pad = hlo.Regroup(type, shapes(inputs), ((sum(sent),),), transfer.send, sent)
            inputs, results = run(pad, inputs), ((sum(arrived),),)

        program = hlo.Collective(
            *(lowering, type, shapes(inputs), results, groups, transfer.reduce_op),
            chained=plan.fused,
            # In a traced graph, the layouts also depend on the work around the collective.
            shaped=bool(plan.alike) and not plan.fused,
            # A compiled graph may also hold `xm` collectives, and cannot be cut between the two.
            pinned=scheduler.recording,
        )
        if lowering.rooted and root is not None:
            operand = _root_operand if plan.fused else self._shared_root_operand
            inputs.append(operand(self._route.members[root], root))
        outputs = scheduler.trace(program, inputs) if plan.fused else run(program, inputs)

        if transfer.keep and not on_xla:
            return DeviceFlight(completion, outputs[0], transfer.targets[0].set_)
        # The root of a traced broadcast stores its own value again, so that its graph is like the
        # others'. Under torch.compile, which drops the token, only that keeps the root in it.
        if transfer.keep or (plan.fused and lowering is BROADCAST):
            values = outputs[: len(results)]
            if regroup:
                values = run(hlo.Regroup(type, results, wanted, arrived, transfer.receive), values)
            store(transfer.targets, values)
        return OVER if plan.fused else DeviceFlight(completion, outputs[-1])
