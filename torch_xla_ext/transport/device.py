"""Runs transfers as HLO programs on the XLA device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import autograd, xla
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


def only_all_reduces(transfer: Transfer) -> bool:
    """Whether it is the one kind of collective around which a TPU lets the ranks' graphs differ."""
    assert transfer.lowering is not None
    type = xla.type_of(transfer.sources[0].dtype)
    return hlo.only_all_reduces(transfer.lowering, type, transfer.reduce_op)


def _root_operand(replica: int, rank: int) -> torch.Tensor:
    return xla.upload(torch.tensor([replica, rank], dtype=torch.int32, device="cpu"))


def _as_type(tensor: torch.Tensor, type: str, run: _Run) -> torch.Tensor:
    held = hlo.Array(xla.element_type(tensor), tuple(tensor.shape))
    return run(hlo.Convert(held, type), [tensor])[0]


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
        self._completion.submit(self.read)
        return self.read.wait(seconds)

    def finish(self) -> None:
        if self.read.error:
            raise self.read.error
        self._deliver(self.read.value)

    def abort(self, error: CollectiveError) -> None:
        self.start_reading()
        self._completion.give_up(error)


class _Programs(NamedTuple):
    """Padding and reshaping are apart, so that an isolated collective is alike on all ranks."""

    pad: hlo.Regroup | None
    collective: hlo.Collective
    unpad: hlo.Regroup | None


class Device:
    """The device route of one group. Only the thread that traces may use it."""

    def __init__(self, rank: Rank, route: Route) -> None:
        self._rank, self._route = rank, route
        # Not for a traced graph, which would be another program whenever two roots are equal.
        self._shared_root_operand = functools.lru_cache(1024)(_root_operand)

    def _write(self, transfer: Transfer, plan: Plan) -> _Programs:
        type = xla.type_of(transfer.sources[0].dtype)
        inputs, results, pad, unpad = shapes(transfer.sources), shapes(transfer.targets), None, None
        if not plan.even or plan.alike is False:
            sent, arrived = ((plan.width,) * len(s) for s in (transfer.send, transfer.receive))
            pad = hlo.Regroup(type, inputs, ((sum(sent),),), transfer.send, sent)
            unpad = hlo.Regroup(type, ((sum(arrived),),), results, arrived, transfer.receive)
            inputs, results = ((sum(sent),),), ((sum(arrived),),)
        assert transfer.lowering is not None
        collective = hlo.Collective(
            *(transfer.lowering, type, inputs, results, self._route.groups, transfer.reduce_op),
            chained=plan.fused,
            # In a traced graph, the layouts also depend on the work around the collective.
            shaped=bool(plan.alike) and not plan.fused,
            # A compiled graph may also hold `xm` collectives, and cannot be cut between the two.
            pinned=self._rank.scheduler.recording,
        )
        return _Programs(pad, collective, unpad)

    def start(self, transfer: Transfer, plan: Plan) -> Flight:
        """Trace the transfer, or launch it as its own program once its sources are flushed.

        XLA targets at once get values that the device will fill in. An object's frame comes in a
        CPU tensor, and its target gets the result when the flight finishes.
        """
        plan.programs = pad, collective, unpad = plan.programs or self._write(transfer, plan)
        scheduler, completion = self._rank.scheduler, self._rank.completion
        run: _Run = programs.trace if plan.fused else scheduler.run
        inputs, root = list(transfer.sources), transfer.root
        if on_xla := xla.holds(inputs[0]):
            if not (plan.fused or xla.functionalizes()):
                # Nothing was flushed. Launch copies, so that each view stays tied to its base.
                inputs = [source.detach().clone() for source in inputs]
                xla.sync_tensors(inputs, [], False)
            for i, source in enumerate(inputs):
                # Some of torch_xla's operators leave a tensor in another type than its dtype says.
                if xla.held_as(source, "")["type"] != collective.type:
                    inputs[i] = _as_type(source, collective.type, run)
        if pad:
            inputs = run(pad, inputs)
        if collective.lowering.rooted and root is not None:
            operand = _root_operand if plan.fused else self._shared_root_operand
            inputs.append(operand(self._route.members[root], root))
        outputs = scheduler.trace(collective, inputs) if plan.fused else run(collective, inputs)

        if transfer.keep and not on_xla:
            return DeviceFlight(completion, outputs[0], transfer.targets[0].set_)
        # The root of a traced broadcast stores its own value again, so that its graph is like the
        # others'. Under torch.compile, which drops the token, only that keeps the root in it.
        if transfer.keep or (plan.fused and collective.lowering is BROADCAST):
            values = outputs[: 1 if unpad else len(transfer.targets)]
            values = run(unpad, values) if unpad else values
            for target, value in zip(transfer.targets, values, strict=True):
                # In a graph, only `copy_` lets the result reuse the target's buffer.
                if plan.fused or not (target.numel() and autograd.give_value(target, value)):
                    store([target], [value])
        return OVER if plan.fused else DeviceFlight(completion, outputs[-1])
