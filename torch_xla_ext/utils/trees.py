"""Walks nested batches and results, and keeps their types.

torch's pytree does not fit: it takes a dataclass, a tokenizer's output or a user's own batch class
for a leaf, unless that class is registered for the whole process.
"""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

Path = tuple[Any, ...]  # The keys that lead to a part.


def children(node: Any) -> dict[Any, Any] | None:
    """The parts of a container by key, or None if this is no container."""
    if isinstance(node, Mapping):
        return dict(node)
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def attributes(value: Any) -> dict[str, Any]:
    """What a plain object holds."""
    if isinstance(value, type) or not (hasattr(value, "__dict__") or hasattr(value, "__slots__")):
        return {}
    found = dict(getattr(value, "__dict__", {}))
    for base in type(value).__mro__:
        slots = vars(base).get("__slots__", ())
        for name in {slots} if isinstance(slots, str) else slots:
            if not name.startswith("__"):
                with contextlib.suppress(AttributeError):
                    found[name] = getattr(value, name)
    return found


def contents(node: Any) -> dict[Any, Any] | None:
    """Like `children`, but it also looks into a user's own classes."""
    if isinstance(node, torch.Tensor | PackedSequence) or callable(node):
        return None
    if isinstance(node, Mapping | list | tuple):
        return children(node)
    return attributes(node) or None


def _rebuild(node: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(node, tuple | set):
        return getattr(node, "_make", type(node))(list(parts.values()))
    if isinstance(node, Mapping) and not isinstance(node, MutableMapping):
        return parts
    twin = copy.copy(node)
    for key, part in parts.items():
        if isinstance(twin, MutableMapping | list):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)
    return twin


def rewrite(
    tree: Any,
    change: Callable[[Any, Path], Any],
    is_leaf: Callable[[Any], bool] = lambda _: False,
    children: Callable[[Any], dict[Any, Any] | None] = children,
) -> Any:
    """Put `change(leaf, path)` in each leaf's place. Only what holds a changed leaf is copied."""

    def visit(node: Any, path: Path, within: tuple[int, ...]) -> Any:
        if id(node) in within:
            return node
        if is_leaf(node) or (old := children(node)) is None:
            return change(node, path)
        new = {key: visit(part, (*path, key), (*within, id(node))) for key, part in old.items()}
        return node if all(new[key] is old[key] for key in old) else _rebuild(node, new)

    return visit(tree, (), ())


def leaves(
    tree: Any,
    is_leaf: Callable[[Any], bool] = lambda _: False,
    children: Callable[[Any], dict[Any, Any] | None] = children,
) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    rewrite(tree, lambda leaf, path: found.setdefault(path, leaf), is_leaf, children)
    return found


def _parts_of_batch(node: Any) -> dict[Any, Any] | None:
    # A tuple that moves itself, like PackedSequence, may have parts that must stay on the host.
    moves_itself = isinstance(node, tuple) and hasattr(node, "to")
    if moves_itself or isinstance(node, torch.Tensor) or callable(node):
        return None
    if isinstance(node, set):
        return dict(enumerate(node))
    if hasattr(node, "to") and not hasattr(node, "__dict__"):
        return children(node)
    return contents(node)


def map_movable(batch: Any, change: Callable[[Any, Path], Any]) -> Any:
    """Rewrite the tensors, also inside a user's own classes, and the leaves that have `to`."""

    def visit(leaf: Any, path: Path) -> Any:
        return change(leaf, path) if hasattr(leaf, "to") and not callable(leaf) else leaf

    return rewrite(batch, visit, children=_parts_of_batch)


def upload(batch: Any, send: Callable[[list[torch.Tensor]], Any]) -> Any:
    """Move a batch's plain CPU tensors with one call of `send`. Any thread may do this."""
    found = leaves(batch, children=_parts_of_batch).values()
    plain = {id(leaf): leaf for leaf in found if type(leaf) is torch.Tensor and leaf.is_cpu}
    moved = dict(zip(plain, send(list(plain.values())), strict=True))
    return map_movable(batch, lambda leaf, _: moved.get(id(leaf), leaf))


def move_rest(batch: Any, device: torch.device) -> Any:
    """Move what `upload` left, on the thread that traces: a `to` beside a sync can give zeros."""
    return map_movable(batch, lambda x, _: x if type(x) is torch.Tensor else x.to(device))
