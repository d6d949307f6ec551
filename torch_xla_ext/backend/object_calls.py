"""torch.distributed's object collectives for xlax groups, with the same arguments as torch's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from torch_xla_ext._compat import c10d, xla
from torch_xla_ext._errors import CollectiveError, also_like, name_ranks, ranks_by_text
from torch_xla_ext.backend.arguments import ArgumentError
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.group import ProcessGroupXlax
from torch_xla_ext.backend.wires import DeviceWire, HostWire
from torch_xla_ext.guard import agreement
from torch_xla_ext.guard.agreement import Terms
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.objects import payload
from torch_xla_ext.objects.exchange import Exchange, SendError
from torch_xla_ext.schedule import graph
from torch_xla_ext.transport.routing import Route

_OTHER_THREAD = Route("the call comes from a background thread")
_NO_RUNTIME = Route("some rank has not started its XLA runtime")

_Move = Callable[[Exchange], list[np.ndarray]]


def _agree_on_route(engine: Engine, call: Call, may_use_device: bool) -> Route:
    flags = 0 if xla.runtime_started() else agreement.NO_RUNTIME
    if engine.options.checks or (may_use_device and not engine.knows_route):
        flags = engine.guard.agree(call, Terms(flags=flags)).flags
    if not may_use_device:
        return _OTHER_THREAD
    return _NO_RUNTIME if flags else engine.device_route(call)


def _load(engine: Engine, call: Call, payloads: list[np.ndarray]) -> list[Any]:
    """Unpickle. If a rank cannot, say because it lacks a class, the call fails on all ranks."""
    try:
        items = [payload.load(data.data) for data in payloads]
    except Exception as error:
        reason = f"could not unpickle an object: {type(error).__name__}: {error}"
        try:
            if engine.options.checks:
                engine.guard.agree(call, refusal=reason)
            me = engine.ranks[engine.rank]
            raise CollectiveError(f"{call} failed: rank {me} {reason}", [me])
        except CollectiveError as failure:
            raise also_like(error, str(failure), failure.culprits) from error
    if engine.options.checks:
        engine.guard.agree(call)
    return items


def _collect(
    group: ProcessGroupXlax, name: str, plan: Callable[[Engine], tuple[str, _Move]]
) -> list[Any]:
    engine = group.engine_for_thread()
    may_use_device = engine is group.engine
    try:
        detail, move = plan(engine)
        if may_use_device:
            # The pending graph is left alone, unless a peer may be waiting for a collective in it.
            graph.flush_collectives()
    except Exception as error:
        engine.refuse(name, error)
    call = Call(name, detail)
    with engine.turn(call):
        route = _agree_on_route(engine, call, may_use_device)
        engine.trace_route(call, route)
        wire = DeviceWire(engine, call, route) if route.on_device else HostWire(engine, call)
        with engine.guard.watching(call, local=True):
            try:
                payloads = move(Exchange(wire, engine.options.max_object_bytes))
            except SendError as error:
                reasons = {engine.ranks[rank]: why for rank, why in error.reasons.items()}
                sides = ranks_by_text(reasons.items())
                causes = [f"{name_ranks(ranks)} {why}" for why, ranks in sides.items()]
                message = f"{call} failed: {'; '.join(causes)}"
                raise also_like(error.__cause__, message, reasons) from error.__cause__
        return _load(engine, call, payloads)


def _root(
    group: ProcessGroupXlax, role: str, rank: int | None, group_rank: int | None
) -> tuple[int, str]:
    """The root's rank in the group, and its description."""
    try:
        root = c10d.group_rank(
            group, 0 if rank is None and group_rank is None else rank, group_rank
        )
    except ValueError as error:
        raise ArgumentError(f"expected {role} to name one member of the group: {error}") from None
    return root, group.engine.arguments.member(role, root)


def _require_room(what: str, items: Any, count: int) -> None:
    if not hasattr(items, "__setitem__") or len(items) < count:
        got = f"{len(items)}" if isinstance(items, list) else repr(type(items).__name__)
        raise ArgumentError(
            f"Expected argument {what} to be a list of size at least {count}. Got {got}."
        )


def _fill(slots: Any, items: list[Any]) -> None:
    for i, item in enumerate(items):
        slots[i] = item


def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroupXlax) -> None:
    def plan(engine: Engine) -> tuple[str, _Move]:
        _require_room("object_list", object_list, group.size())
        return "", lambda exchange: exchange.gather(obj, None)

    _fill(object_list, _collect(group, "all_gather_object", plan))


def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None,
    dst: int | None,
    group: ProcessGroupXlax,
    group_dst: int | None,
) -> None:
    def plan(engine: Engine) -> tuple[str, _Move]:
        root, detail = _root(group, "dst", dst, group_dst)
        if engine.rank == root:
            _require_room("object_gather_list", object_gather_list, group.size())
        elif object_gather_list:
            raise ArgumentError("expected object_gather_list only on the dst rank; pass None here")
        return detail, lambda exchange: exchange.gather(obj, root)

    _fill(object_gather_list, _collect(group, "gather_object", plan))


def broadcast_object_list(
    object_list: list[Any],
    src: int | None,
    group: ProcessGroupXlax,
    device: Any,  # The group picks the route.
    group_src: int | None,
) -> None:
    def plan(engine: Engine) -> tuple[str, _Move]:
        root, detail = _root(group, "src", src, group_src)
        if engine.rank != root:
            _require_room("object_list", object_list, 0)
        items = list(object_list)
        return f"{len(items)} objects, {detail}", lambda exchange: exchange.broadcast(items, root)

    for received in _collect(group, "broadcast_object_list", plan):
        _fill(object_list, received)


def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None,
    src: int | None,
    group: ProcessGroupXlax,
    group_src: int | None,
) -> None:
    def plan(engine: Engine) -> tuple[str, _Move]:
        root, detail = _root(group, "src", src, group_src)
        _require_room("scatter_object_output_list", scatter_object_output_list, 1)
        items = list(scatter_object_input_list or ()) if engine.rank == root else []
        if engine.rank == root:
            engine.arguments.one_each("scatter_object_input_list", items)
        return detail, lambda exchange: exchange.scatter(items, root)

    _fill(scatter_object_output_list, _collect(group, "scatter_object_list", plan))
