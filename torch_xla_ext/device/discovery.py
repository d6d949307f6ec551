"""The places where torch looks for a device type: meshes, and the choice of an accelerator."""

import os
from typing import Any

import torch.distributed as dist

from torch_xla_ext._compat import torch_2_8
from torch_xla_ext.device import startup, when
from torch_xla_ext.device.random import follower
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import Original, patch


def is_xlax_job() -> bool:
    """Whether the default group is an xlax group whose ranks have one XLA device each."""
    if not (dist.is_initialized() and dist.get_backend() == NAME):
        return False
    import torch_xla.runtime as xr

    return not xr.is_spmd()


def _is_one_of_several_ranks() -> bool:
    """A process that no launcher started may want its mesh for SPMD, which it starts later."""
    import torch_xla.runtime as xr

    from torch_xla_ext._compat import xla

    return not xr.is_spmd() and ("RANK" in os.environ or xla.is_replica())


@patch(
    "torch.distributed.device_mesh:DeviceMesh.__init__",
    when.IMPORT_TORCH,
    'Gives an "xla" mesh its groups. torch takes it for an SPMD mesh, which needs none',
    "self device_type mesh",
    "_init_process_groups _coordinate_on_dim",
)
def _init_mesh(original: Original, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
    original(mesh, *args, **kwargs)
    if mesh.device_type != "xla":
        return
    needs_groups = kwargs.get("_init_backend", True)
    if needs_groups and not dist.is_initialized() and _is_one_of_several_ranks():
        dist.init_process_group(NAME)
    if not is_xlax_job():
        return
    if needs_groups:
        if (size := mesh.mesh.numel()) > dist.get_world_size():
            raise RuntimeError(
                f"Expected a mesh of at most the job's {dist.get_world_size()} ranks, got one of "
                f"{size}. Start more ranks, or make the mesh smaller."
            )
        startup.init()
        follower().catch_up()
        torch_2_8.make_mesh_groups(mesh, kwargs.get("backend_override"))
    found = (mesh.mesh == dist.get_rank()).nonzero()
    mesh._coordinate_on_dim = found[0].tolist() if len(found) else None


@patch(
    "torch:_utils._get_available_device_type",
    when.IMPORT_TORCH,
    'Under `xlax run`, tells a library that asks for the accelerator, as torchtitan does, "xla"',
    how=rebind,
)
def _available_device_type(original: Original) -> str | None:
    if startup.is_under_xlax_run():
        return "xla"
    found: str | None = original()
    return found
