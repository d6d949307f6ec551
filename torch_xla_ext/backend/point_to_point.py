"""send and recv. They take the host route, and no agreement: only two ranks take part."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext._errors import CollectiveArgumentError, CollectiveMismatchError
from torch_xla_ext._futures import arrives
from torch_xla_ext.backend.arguments import ArgumentError, describe, real, refuse_sharded
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.work import Work
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.schedule import graph
from torch_xla_ext.transport import host
from torch_xla_ext.transport.messages import TAG_LIMIT
from torch_xla_ext.transport.routing import Route

_ROUTE = Route("a message involves only two ranks")


def _begin(
    engine: Engine, name: str, tensors: Sequence[torch.Tensor], peer: int | None, tag: int
) -> tuple[Call, torch.Tensor]:
    try:
        if len(tensors) != 1:
            raise ArgumentError(f"expected one tensor, got {len(tensors)}")
        if not 0 <= tag < TAG_LIMIT:
            raise ArgumentError(f"expected a tag from 0 to 2**30 - 1, got {tag}")
        role = "dst" if name == "send" else "src"
        other = "any source" if peer is None else engine.arguments.member(role, peer)
        [[tensor]] = real(tensors)
        if xla.holds(tensor):
            refuse_sharded([tensor])
    except ArgumentError as error:
        me = engine.ranks[engine.rank]
        raise CollectiveArgumentError(f"{name} failed on rank {me}: {error}", [me]) from None
    call = Call(name, f"{describe(tensors)}, {other}, tag={tag}")
    engine.guard.begin(call, collective=False)
    engine.trace_route(call, _ROUTE)
    if xla.holds(tensor):
        graph.flush([tensor])
    return call, tensor


def _work(
    engine: Engine,
    call: Call,
    tensors: Sequence[torch.Tensor],
    peer: int | None,
    start: Callable[[], "Future[Any]"],
    deliver: Callable[[Any], int | None],
) -> Work:
    guard = engine.guard
    suspects = None if peer is None else [peer]
    with guard.watching(call, suspects, local=True):
        future = start()
    ready = functools.partial(arrives, future)

    def complete(timeout: float | None) -> int | None:
        with guard.watching(call, suspects):
            # Gloo itself reports the loss of a named peer.
            guard.wait(
                call, ready, suspects=suspects, notice_departures=peer is None, timeout=timeout
            )
            outcome = future.result()
        return deliver(outcome)

    return Work(tensors, ready, complete, future)


def send(engine: Engine, tensors: Sequence[torch.Tensor], peer: int, tag: int) -> Work:
    call, tensor = _begin(engine, "send", tensors, peer, tag)
    start = functools.partial(engine.messages.send, tensor, peer, tag)
    return _work(engine, call, tensors, peer, start, lambda _: None)


def receive(engine: Engine, tensors: Sequence[torch.Tensor], peer: int | None, tag: int) -> Work:
    call, tensor = _begin(engine, "recv", tensors, peer, tag)

    def deliver(message: tuple[int, torch.Tensor]) -> int:
        source, data = message
        if (data.dtype, data.numel()) != (tensor.dtype, tensor.numel()):
            sender, me = engine.ranks[source], engine.ranks[engine.rank]
            raise CollectiveMismatchError(
                f"{call} on rank {me} expected {tensor.numel()} elements of {tensor.dtype}, but "
                f"rank {sender} sent {data.numel()} of {data.dtype}; receive into a tensor like "
                "the one that is sent.",
                [sender, me],
            )
        host.fill([tensor], data)
        return source

    start = functools.partial(engine.messages.receive, tensor, peer, tag)
    return _work(engine, call, tensors, peer, start, deliver)
