"""The user's pending graph, and the collectives that have joined it.

A traced collective must execute exactly once. If a read launched only the part of the graph that
it needs, the next step would run that part again. So a read that depends on a pending collective
first launches the whole graph. So does a `torch.compile` graph, which would otherwise overtake it.

The thread that traces owns this state. The autograd engine's threads take turns with it. Other
threads may read tensors that depend on no pending collective.
"""

import functools
import threading
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import c10d, xla
from torch_xla_ext.schedule import isolated

# The token that the last traced collective gave out.
_token: torch.Tensor | None = None
_tracer = threading.main_thread()


def has_collectives() -> bool:
    """Whether collectives are traced but not launched."""
    return _token is not None and xla.is_pending(_token)


def forget_collectives() -> None:
    global _token
    _token = None


def flush(operands: Iterable[torch.Tensor] = ()) -> None:
    """Launch all pending work. Launching only the operands could run an `xm` collective twice."""
    for operand in operands:
        c10d.sync_view(operand)
    try:
        xla.launch_live_tensors()
    finally:  # Only now: the live token keeps a collective whose result this rank drops.
        forget_collectives()


def flush_collectives() -> None:
    if has_collectives():
        flush()


def flush_for_peer() -> None:
    """Launch the collectives that a peer may be waiting for, if this thread may launch them now."""
    traces = threading.current_thread() is _tracer or c10d.backward_pass() is not None
    if traces and xla.may_execute():
        flush_collectives()


def _before_read(tensors: Sequence[torch.Tensor]) -> None:
    if _token is not None:
        pending = [tensor for tensor in tensors if xla.is_pending(tensor)]
        if pending and has_collectives() and xla.depends_on_call(pending, "xlax_"):
            flush()


@functools.cache
def _first_token() -> torch.Tensor:
    # Only a process that has traced a collective pays for these hooks.
    xla.before_reads(_before_read)
    xla.before_partial_launches(flush_collectives)
    return xla.upload(torch.tensor(False, device="cpu"))


def trace(program: hlo.Program, inputs: Sequence[Any]) -> list[torch.Tensor]:
    for tensor in inputs:
        c10d.sync_view(tensor)
    return xla.call(program.name, isolated.computation(program), inputs)


def tagged(tensor: torch.Tensor, type: str, tag: int) -> torch.Tensor:
    """The same value, through a node whose hash differs for each tag."""
    identity = hlo.Convert(hlo.Array(type, tuple(tensor.shape)), type)
    return xla.call(f"xlax_tag_{tag}", isolated.computation(identity), [tensor])[0]


def trace_collective(program: hlo.Collective, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Add a chained collective to the graph, after those that are already in it."""
    global _token, _tracer
    if c10d.backward_pass() is None:
        _tracer = threading.current_thread()
    *outputs, _token = trace(program, [*inputs, _token if has_collectives() else _first_token()])
    return outputs
