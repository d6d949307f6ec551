"""torch.distributed's object collectives for xlax groups, with the same arguments as torch's."""

from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat import c10d
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend.arguments import ArgumentError
from torch_xla_ext.backend.object_transport import Move, ObjectTransport
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.transport.routing import Route

_OTHER_THREAD = Route("the call comes from a background thread")


def _run(group: ProcessGroupXlax, name: str, check: Callable[[], tuple[str, Move]]) -> list[Any]:
    """`check` gives what must be equal on all ranks, and how to move the objects."""
    with group.engine.calling(name):
        engine = group.engine_for_thread()
        try:
            detail, move = check()
        except Exception as error:
            engine.refuse(name, error)
        route = None if engine is group.engine else _OTHER_THREAD
        transport = ObjectTransport(engine, name, detail, route)
        return transport.run(move, engine.options.max_object_bytes)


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
    return root, group.engine.members.member(role, root)


def _require_room(what: str, items: Any, count: int) -> None:
    if not hasattr(items, "__setitem__") or len(items) < count:
        got = f"{len(items)}" if isinstance(items, list) else repr(type(items).__name__)
        raise ArgumentError(
            f"Expected argument {what} to be a list of size at least {count}. Got {got}."
        )


def _fill(slots: Any, items: list[Any]) -> None:
    for i, item in enumerate(items):
        slots[i] = item


@opaque
def all_gather_object(object_list: list[Any], obj: Any, group: ProcessGroupXlax) -> None:
    def check() -> tuple[str, Move]:
        _require_room("object_list", object_list, group.size())
        return "", lambda exchange: exchange.gather_object(obj, None)

    _fill(object_list, _run(group, "all_gather_object", check))


@opaque
def gather_object(
    obj: Any,
    object_gather_list: list[Any] | None,
    dst: int | None,
    group: ProcessGroupXlax,
    group_dst: int | None,
) -> None:
    def check() -> tuple[str, Move]:
        root, detail = _root(group, "dst", dst, group_dst)
        if group.rank() == root:
            _require_room("object_gather_list", object_gather_list, group.size())
        elif object_gather_list:
            raise ArgumentError("expected object_gather_list only on the dst rank; pass None here")
        return detail, lambda exchange: exchange.gather_object(obj, root)

    _fill(object_gather_list, _run(group, "gather_object", check))


@opaque
def broadcast_object_list(
    object_list: list[Any],
    src: int | None,
    group: ProcessGroupXlax,
    device: Any,  # The group picks the route.
    group_src: int | None,
) -> None:
    def check() -> tuple[str, Move]:
        root, detail = _root(group, "src", src, group_src)
        if group.rank() != root:
            _require_room("object_list", object_list, 0)
        items = list(object_list)
        return f"{len(items)} objects, {detail}", lambda exchange: exchange.broadcast_object(
            items, root
        )

    for received in _run(group, "broadcast_object_list", check):
        _fill(object_list, received)


@opaque
def scatter_object_list(
    scatter_object_output_list: list[Any],
    scatter_object_input_list: list[Any] | None,
    src: int | None,
    group: ProcessGroupXlax,
    group_src: int | None,
) -> None:
    def check() -> tuple[str, Move]:
        root, detail = _root(group, "src", src, group_src)
        _require_room("scatter_object_output_list", scatter_object_output_list, 1)
        items = list(scatter_object_input_list or ()) if group.rank() == root else []
        if group.rank() == root:
            group.engine.members.one_each("scatter_object_input_list", items)
        return detail, lambda exchange: exchange.scatter_object(items, root)

    _fill(scatter_object_output_list, _run(group, "scatter_object_list", check))


CALLS = all_gather_object, gather_object, broadcast_object_list, scatter_object_list
