"""The table of what is fused, what is flushed, and which route a call takes."""

import pytest
import torch

from torch_xla_ext import Options
from torch_xla_ext.backend.decision import Op, State, decide
from torch_xla_ext.guard.agreement import DIFFERENT, ISOLATED, Terms
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.hlo.lowering import ALL_GATHER, ALL_REDUCE, BROADCAST
from torch_xla_ext.schedule.scheduler import Flush, Tracing
from torch_xla_ext.transport.routing import CPU, MESSAGE, NO_RUNTIME, Route
from torch_xla_ext.transport.transfer import Transfer

from harness import on_shared_ranks

pytestmark = pytest.mark.quick

DEVICE, HOST = Route("device", (0, 1), ((0, 1),)), Route("host")
NOTHING, XM, OTHER_GROUPS, COLLECTIVES, GRAPH, GRAPH_AND_WAIT = Flush


def op(lowering, reduce_op=None, root=None, dtype=torch.float32, **changes):
    x = [torch.ones(2, dtype=dtype)]
    transfer = Transfer(x, x, (2,), (2,), reduce_op, root, lowering=lowering)
    return Op(Call("call", "here"), transfer, GRAPH, on_xla=True)._replace(**changes)


SUM, GATHER_ALL = op(ALL_REDUCE, "sum"), op(ALL_GATHER)
OPS = {
    "all_reduce": SUM,
    "int64 max": op(ALL_REDUCE, "max", dtype=torch.int64),
    "reduce": op(ALL_REDUCE, "sum", root=0),
    "broadcast": op(BROADCAST, root=0),
    "all_gather": GATHER_ALL,
    "gather": op(ALL_GATHER, root=0),
    "functional": GATHER_ALL._replace(functional=True),
    "send": op(None, root=1, route=MESSAGE, is_message=True),
    "cpu": SUM._replace(on_xla=False, route=CPU, flush=NOTHING),
    "object": GATHER_ALL._replace(on_xla=False, flush=COLLECTIVES),
    "barrier": Op(Call("barrier", "here"), flush=GRAPH_AND_WAIT),
}
PLAIN = State(2, Options(), DEVICE)
BOUNDED, ALIKE = (PLAIN._replace(tracing=each) for each in (Tracing.BOUNDED, Tracing.ALIKE))
STATES = {
    "plain": PLAIN,
    "backward": BOUNDED,
    "fused()": ALIKE,
    "fuse off": ALIKE._replace(options=Options(fuse=False)),
    "checks off": ALIKE._replace(options=Options(checks=False)),
    "eager": ALIKE._replace(eager=True),
    "no views": ALIKE._replace(functionalizes=False),
    "compile": PLAIN._replace(recording=True),
    "compile, fuse off": PLAIN._replace(recording=True, options=Options(fuse=False)),
    "host group": ALIKE._replace(route=HOST),
    "no route yet": ALIKE._replace(route=None),
    "one rank": ALIKE._replace(size=1, route=HOST),
}
SAME = Terms(2, 2, 0, form=7)
TERMS = {
    "same": SAME,
    "a peer launches": SAME._replace(flags=ISOLATED),
    "uneven": SAME._replace(width=3),
    "other shapes": SAME._replace(form=DIFFERENT),
    "other collectives pending": SAME._replace(pending=DIFFERENT),
}

# The flush before the agreement, and after it: the flush, whether it is fused, and the route.
TABLE = [
    ("all_reduce", "plain", "same", GRAPH, NOTHING, False, DEVICE),
    ("all_reduce", "backward", "same", XM, NOTHING, True, DEVICE),
    ("reduce", "backward", "same", XM, NOTHING, True, DEVICE),
    ("broadcast", "backward", "same", XM, NOTHING, True, DEVICE),
    ("int64 max", "backward", "same", GRAPH, NOTHING, False, DEVICE),
    ("all_gather", "backward", "same", GRAPH, NOTHING, False, DEVICE),
    ("all_gather", "fused()", "same", XM, NOTHING, True, DEVICE),
    ("broadcast", "fused()", "same", XM, NOTHING, True, DEVICE),
    ("reduce", "fused()", "same", GRAPH, NOTHING, False, DEVICE),
    ("gather", "fused()", "same", GRAPH, NOTHING, False, DEVICE),
    ("all_reduce", "fuse off", "same", GRAPH, NOTHING, False, DEVICE),
    ("all_reduce", "checks off", "same", OTHER_GROUPS, NOTHING, True, DEVICE),
    ("all_reduce", "eager", "same", GRAPH, NOTHING, False, DEVICE),
    ("all_reduce", "no views", "same", GRAPH, NOTHING, False, DEVICE),
    ("all_reduce", "host group", "same", GRAPH, NOTHING, False, HOST),
    ("all_reduce", "no route yet", "same", XM, GRAPH, False, NO_RUNTIME),
    ("all_reduce", "one rank", "same", NOTHING, NOTHING, False, HOST),
    ("all_reduce", "backward", "a peer launches", XM, GRAPH, False, DEVICE),
    ("all_gather", "fused()", "uneven", XM, GRAPH, False, DEVICE),
    ("all_gather", "fused()", "other shapes", XM, GRAPH, False, DEVICE),
    ("all_reduce", "backward", "other collectives pending", XM, COLLECTIVES, True, DEVICE),
    ("functional", "plain", "same", GRAPH, NOTHING, False, DEVICE),
    ("functional", "compile", "same", NOTHING, NOTHING, True, DEVICE),
    ("functional", "compile", "uneven", NOTHING, NOTHING, True, DEVICE),
    ("functional", "compile", "other collectives pending", NOTHING, NOTHING, True, DEVICE),
    ("functional", "compile, fuse off", "same", NOTHING, NOTHING, True, DEVICE),
    ("all_gather", "compile", "same", GRAPH, NOTHING, False, DEVICE),
    ("send", "fused()", "same", GRAPH, NOTHING, False, MESSAGE),
    ("send", "one rank", "same", GRAPH, NOTHING, False, MESSAGE),
    ("cpu", "fused()", "same", NOTHING, NOTHING, False, CPU),
    ("object", "fused()", "same", COLLECTIVES, NOTHING, False, DEVICE),
    ("object", "host group", "same", COLLECTIVES, NOTHING, False, HOST),
    ("barrier", "fused()", "same", GRAPH_AND_WAIT, NOTHING, False, DEVICE),
]


@pytest.mark.parametrize("row", TABLE, ids=lambda row: ", ".join(row[:3]))
@on_shared_ranks(1)  # Only the runtime knows which XLA type holds a dtype.
def test_the_decision(rank, world, row):
    call, state, terms, *expected = row
    offer = decide(OPS[call], STATES[state])
    final = decide(OPS[call], STATES[state], TERMS[terms])
    assert [offer.flush, final.flush, final.fused, final.route] == expected


@pytest.mark.parametrize(
    ("found", "fused", "flush"), [(DEVICE, True, NOTHING), (HOST, False, GRAPH)]
)
def test_the_agreement_may_bring_the_route_to_light(found, fused, flush):
    final = decide(GATHER_ALL, STATES["no route yet"], SAME, found)
    assert (final.route, final.fused, final.flush) == (found, fused, flush)
