"""Puts a batch on the device and keeps its types, where torch_xla makes plain lists and dicts."""

import collections
import copy
from collections.abc import Callable
from typing import Any

import torch
import torch_xla.core.xla_model as xm


def _rewrite(value: Any, change: Callable[[Any], Any], within: tuple[int, ...] = ()) -> Any:
    """Apply `change` to each part that can move. Only what holds a changed part is copied."""

    def changed(parts: Any) -> dict[Any, Any]:
        results = ((key, old, _rewrite(old, change, (*within, id(value)))) for key, old in parts)
        return {key: new for key, old, new in results if new is not old}

    if id(value) in within or callable(value):
        return value
    # A tuple that moves itself, like PackedSequence, may have parts that must stay on the host.
    if isinstance(value, torch.Tensor) or (isinstance(value, tuple) and hasattr(value, "to")):
        return change(value)
    if isinstance(value, tuple):
        if not (parts := changed(enumerate(value))):
            return value
        return getattr(value, "_make", type(value))([parts.get(*item) for item in enumerate(value)])
    if isinstance(value, list | dict | collections.UserDict):
        if parts := changed(enumerate(value) if isinstance(value, list) else value.items()):
            value = copy.copy(value)
            for key, part in parts.items():
                value[key] = part
        return value
    if hasattr(value, "__dict__"):
        if parts := changed(vars(value).items()):
            value = copy.copy(value)
            vars(value).update(parts)
        return value
    return change(value) if hasattr(value, "to") else value


def upload(batch: Any, device: torch.device, sharding: Any) -> Any:
    plain: dict[int, torch.Tensor] = {}

    def collect(part: Any) -> Any:
        if type(part) is torch.Tensor and part.is_cpu:
            plain[id(part)] = part
        return part

    _rewrite(batch, collect)
    sent = xm.send_cpu_data_to_device(list(plain.values()), device, sharding)
    moved = dict(zip(plain, sent, strict=True))
    return _rewrite(batch, lambda part: moved[id(part)] if id(part) in moved else part.to(device))
