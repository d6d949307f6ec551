"""`torch.load` onto the device.

torch moves each storage and then makes tensors of it, but XLA has no storages. So a storage stays
on the host with a note of its device, and each tensor is uploaded once it has been made.
"""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_xla_ext._compat import tensors
from torch_xla_ext.device import when
from torch_xla_ext.device.startup import prepare
from torch_xla_ext.patching.registry import Original, patch

_WHY = "Lets `map_location` name the XLA device"
# While a file of the old format is read: its `map_location`, and the uploads with their sources.
_old_file: contextvars.ContextVar[tuple[Any, list[tuple[Tensor, Tensor]]] | None]
_old_file = contextvars.ContextVar("old_file", default=None)


def _add_location(_target: str, restore: Callable[..., Any]) -> None:
    torch.serialization.register_package(29, lambda _storage: None, restore)


@patch(
    "torch.serialization:register_package",
    when.IMPORT_TORCH,
    _WHY,
    "priority tagger deserializer",
    how=_add_location,
)
def _note_device(storage: Any, location: str) -> Any:
    if location.partition(":")[0] != "xla":
        return None
    prepare()
    storage.xla_device, storage.xla_tensors = location, {}
    return storage


def _upload(host: Tensor, device: Any) -> Tensor:
    tensor = host.to(device)
    if tensor is not host and (old_file := _old_file.get()):
        old_file[1].append((tensor, host))
    return tensor


@patch("torch._utils:_rebuild_tensor_v2", when.IMPORT_TORCH_XLA, _WHY, "storage")
@patch("torch._utils:_rebuild_tensor_v3", when.IMPORT_TORCH_XLA, _WHY, "storage")
def _rebuild(original: Original, *args: Any, **kwargs: Any) -> Tensor:
    host = original(*args, **kwargs)
    if not (device := getattr(storage := host.untyped_storage(), "xla_device", None)):
        return host
    # Tied weights still share their memory.
    place = host.storage_offset(), host.shape, host.stride()
    view = place, host.dtype, host.is_conj(), host.is_neg()
    if view not in storage.xla_tensors:
        storage.xla_tensors[view] = _upload(host.detach(), device)
    return storage.xla_tensors[view].detach().requires_grad_(host.requires_grad)


@patch(
    "torch._utils:_rebuild_device_tensor_from_cpu_tensor",
    when.IMPORT_TORCH_XLA,
    "Takes a function as the `map_location` of a file with XLA tensors",
    "data dtype device requires_grad",
)
def _rebuild_saved(
    original: Original, data: Tensor, dtype: torch.dtype, device: str, requires_grad: bool
) -> Tensor:
    """An XLA tensor is saved as a CPU tensor, whose storage `map_location` has already placed."""
    if torch.device(device).type != "xla":
        return original(data, dtype, device, requires_grad)
    location = old_file[0] if (old_file := _old_file.get()) else tensors.map_location()
    if location is None or isinstance(location, dict):
        data = _upload(data, (location or {}).get(device, device))
    return data.requires_grad_(requires_grad)


@patch(
    "torch.serialization:_legacy_load",
    when.IMPORT_TORCH,
    "Gives XLA tensors their values, which the old format holds only after all the tensors",
    "f map_location",
)
def _load_old_format(original: Original, f: Any, location: Any, *args: Any, **kwargs: Any) -> Any:
    uploads: list[tuple[Tensor, Tensor]] = []
    outer = _old_file.set((location, uploads))
    try:
        loaded = original(f, location, *args, **kwargs)
    finally:
        _old_file.reset(outer)
    for tensor, host in uploads:
        tensor.detach().copy_(host)
    return loaded
