"""Decides a call's route, whether it is fused, and what is launched before it.

On a TPU, the members of a collective must run the same program, unless its only collectives are
all-reduces and all members meet their groups in one order. So any other collective joins the graph
only where the user vouches that the ranks trace alike.
"""

from typing import Any, NamedTuple

from torch_xla_ext.guard.agreement import DIFFERENT, ISOLATED, Terms
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.options import Options
from torch_xla_ext.schedule.scheduler import Flush, Tracing
from torch_xla_ext.transport import routing
from torch_xla_ext.transport.device import only_all_reduces
from torch_xla_ext.transport.routing import Route
from torch_xla_ext.transport.transfer import Transfer


class Op(NamedTuple):
    """A call whose arguments are known to be right.

    If `call` has its number already, this is a later step of that call, such as an object's second
    frame. The ranks do not agree again on such a transfer.
    """

    call: Call
    transfer: Transfer | None = None  # Without one the ranks only meet, as in a barrier.
    flush: Flush = Flush.NOTHING  # What it needs launched, unless it joins the graph itself.
    route: Route | None = None  # A host route that it must take. Else the group's route applies.
    result: Any = None
    async_op: bool = False
    functional: bool = False  # Whether it comes from torch's functional collectives.
    timeout: float | None = None
    refusal: str | None = None  # Why this rank wants the meeting to fail on all ranks.
    # The slot size that this rank would like. If any rank's exceeds the transfer's, nothing is
    # sent, and the result is the `Terms`, with the range of the claims.
    claim: int = 0
    on_xla: bool = False  # Whether it has a transfer of XLA tensors.
    is_message: bool = False
    # Shared by all ops of one signature: what the engine made of it, in each state of the rank.
    proposals: dict[Any, Any] | None = None


class State(NamedTuple):
    """What the decision needs to know of the group and of the rank."""

    size: int
    options: Options
    route: Route | None  # The group's. None until all its ranks have started their runtimes.
    tracing: Tracing = Tracing.UNBOUNDED
    recording: bool = False  # Whether `torch.compile` is recording a graph that it will replay.
    eager: bool = False
    functionalizes: bool = True


class Decision(NamedTuple):
    route: Route | None  # None while the group's is unknown.
    on_device: bool  # True also if the route is unknown.
    flush: Flush
    fused: bool
    replayed: bool  # Whether it must be part of the graph that `torch.compile` is recording.


def decide(
    op: Op, state: State, terms: Terms | None = None, found: Route | None = None
) -> Decision:
    """Without `terms`, what this rank offers. With them, what all do, and what is left to flush.

    `found` is the group's route, if the agreement has brought it to light.
    """
    route, transfer = op.route or state.route, op.transfer
    on_device = route is None or route.on_device
    replayed = op.functional and state.recording
    is_copy = op.on_xla and state.size == 1 and not op.is_message

    # Eager mode would launch each output by itself.
    if transfer is None or is_copy or state.eager or not (op.on_xla and on_device):
        fused = False
    elif replayed:
        fused = True
    elif not (state.options.fuse and state.functionalizes):
        fused = False
    elif state.tracing is Tracing.ALIKE:
        fused = transfer.is_symmetric
    else:
        fused = state.tracing is Tracing.BOUNDED and only_all_reduces(transfer)

    if terms is None:
        if is_copy or (fused and replayed):
            flush = Flush.NOTHING
        elif not fused:
            flush = op.flush
        else:  # Where ranks compare nothing, a program with one set of groups has only one order.
            flush = Flush.XM if state.options.checks or not route else Flush.OTHER_GROUPS
        return Decision(route, on_device, flush, fused, replayed)

    route, offered = route or found or routing.NO_RUNTIME, fused
    is_uniform = terms.narrowest == terms.width and terms.form != DIFFERENT
    fused = offered and route.on_device and not terms.flags & ISOLATED and (is_uniform or replayed)
    if offered and not fused:
        flush = Flush.GRAPH
    else:
        flush = Flush.COLLECTIVES if terms.pending == DIFFERENT and not replayed else Flush.NOTHING
    return Decision(route, route.on_device, flush, fused, replayed)
