"""What else `cuda` becomes when a script renames it: `.xla()` and `torch.backends.xla`."""

import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from torch_xla_ext.device import module, when
from torch_xla_ext.device.index import Device
from torch_xla_ext.patching.installers import run_once, wrap
from torch_xla_ext.patching.registry import patch


def _own(device: Device) -> torch.device:
    module.set_device(device)
    return torch.device("xla")


def _move_tensor(
    tensor: Tensor,
    device: Device = None,
    non_blocking: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> Tensor:
    return tensor.to(_own(device), non_blocking=non_blocking, memory_format=memory_format)


def _move_module(model: Module, device: Device = None) -> Module:
    return model.to(_own(device))


@patch(
    "torch:backends",
    when.IMPORT_TORCH,
    "Adds `Tensor.xla()`, `Module.xla()`, and `torch.backends.xla` with the flags that XLA follows",
    how=run_once,
)
def _add_names(_target: str) -> None:
    Tensor.xla, Module.xla = _move_tensor, _move_module  # type: ignore[attr-defined]
    flags = sys.modules["torch.backends.xla"] = types.ModuleType("torch.backends.xla")
    shared = {name: getattr(torch.backends.cuda, name) for name in torch.backends.cuda.__all__}
    vars(flags).update(shared, is_built=module.is_available)
    torch.backends.xla = flags  # type: ignore[attr-defined]
    for name in ("amp", "memory", "nvtx", "random"):  # For `from torch.xla.amp import autocast`.
        sys.modules[f"torch.xla.{name}"] = getattr(module, name)


@patch(
    "torch:Tensor.record_stream",
    when.IMPORT_TORCH_XLA,
    "Takes the streams of `torch.xla`, whose one queue never frees a tensor too early",
    how=wrap,
)
def _record_stream(original: Callable[..., None], tensor: Tensor, stream: Any) -> None:
    if not isinstance(stream, module.Stream):
        original(tensor, stream)
