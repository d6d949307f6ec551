"""On torch 2.8, refuses DTensor and FSDP2 on XLA devices. Without their patches they go wrong."""

from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat import xla
from torch_xla_ext.device.discovery import is_xlax_job
from torch_xla_ext.patching.registry import When, patch, redirect_on_torch_2_8
from torch_xla_ext.utils import versions

_Original = Callable[..., Any]
_API = "torch.distributed.tensor._api"


def _patch(target: str, parameters: str) -> Any:
    why = "Only on torch 2.8: says that DTensor and FSDP2 on XLA devices need 2.9"
    how = redirect_on_torch_2_8
    return patch(target, When.FIRST_GROUP, why, parameters, how=how, on_import=True)


def _refuse(feature: str, mesh: Any) -> None:
    if is_xlax_job() and (mesh is None or mesh.device_type == "xla"):
        versions.require_torch_2_9(f"{feature} on XLA devices")


@_patch(f"{_API}:DTensor.__new__", "cls local_tensor")
def _new(original: _Original, cls: type, local_tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if xla.holds(local_tensor):
        _refuse("DTensor", None)
    return original(cls, local_tensor, *args, **kwargs)


@_patch(f"{_API}:distribute_tensor", "tensor device_mesh")
def _distribute_tensor(
    original: _Original, tensor: Any, device_mesh: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if device_mesh is not None or xla.holds(tensor):
        _refuse("DTensor", device_mesh)
    return original(tensor, device_mesh, *args, **kwargs)


@_patch(f"{_API}:distribute_module", "module device_mesh")
def _distribute_module(
    original: _Original, module: Any, device_mesh: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if device_mesh is not None:
        _refuse("DTensor", device_mesh)
    return original(module, device_mesh, *args, **kwargs)


@_patch("torch.distributed.fsdp._fully_shard._fully_shard:fully_shard", "module mesh")
def _fully_shard(original: _Original, module: Any, **options: Any) -> Any:
    _refuse("FSDP2", options.get("mesh"))
    return original(module, **options)
