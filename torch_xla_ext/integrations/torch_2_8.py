"""The patches that only torch 2.8 needs. Most refuse DTensor and FSDP2, which would go wrong."""

from typing import Any

from torch_xla_ext._compat import c10d, torch_2_8, xla
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.device import when
from torch_xla_ext.device.discovery import is_xlax_job
from torch_xla_ext.integrations.c10d.functions import for_xlax_groups
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.utils import versions

_API = "torch.distributed.tensor._api"


def _patch(target: str, parameters: str) -> Any:
    why = "Only on torch 2.8: says that DTensor and FSDP2 on XLA devices need 2.9"
    return patch(
        target, when.FIRST_GROUP, why, parameters, on_import=True, needed=torch_2_8.INSTALLED
    )


def _refuse(feature: str, mesh: Any) -> None:
    if is_xlax_job() and (mesh is None or mesh.device_type == "xla"):
        raise NotImplementedError(
            f"{feature} on XLA devices needs torch and torch_xla 2.9 but found torch "
            f"{versions.installed('torch')}, so run "
            "`pip install 'torch==2.9.*' 'torch_xla==2.9.*'`."
        )


@_patch(f"{_API}:DTensor.__new__", "cls local_tensor")
def _new(original: Original, cls: type, local_tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if xla.holds(local_tensor):
        _refuse("DTensor", None)
    return original(cls, local_tensor, *args, **kwargs)


@_patch(f"{_API}:distribute_tensor", "tensor device_mesh")
def _distribute_tensor(
    original: Original, tensor: Any, device_mesh: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if device_mesh is not None or xla.holds(tensor):
        _refuse("DTensor", device_mesh)
    return original(tensor, device_mesh, *args, **kwargs)


@_patch(f"{_API}:distribute_module", "module device_mesh")
def _distribute_module(
    original: Original, module: Any, device_mesh: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if device_mesh is not None:
        _refuse("DTensor", device_mesh)
    return original(module, device_mesh, *args, **kwargs)


@_patch("torch.distributed.fsdp._fully_shard._fully_shard:fully_shard", "module mesh")
def _fully_shard(original: Original, module: Any, **options: Any) -> Any:
    _refuse("FSDP2", options.get("mesh"))
    return original(module, **options)


def _barrier(group: ProcessGroupXlax, async_op: bool, device_ids: Any) -> Any:
    work = group.barrier(c10d.options(c10d.bindings.BarrierOptions, asyncOp=async_op))
    if async_op:
        return work
    work.wait()


for_xlax_groups(
    "barrier",
    "Only on torch 2.8, where it raises once `mark_sharding` has loaded torchax",
    _barrier,
    needed=torch_2_8.INSTALLED,
)
