"""How torch comes to create an xlax group. Every `import torch` loads this, so it loads little."""

import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.device import when
from torch_xla_ext.device.index import check_device
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.utils import versions

C10D = "torch.distributed.distributed_c10d"
_plugin: Any = None  # torch's record of how to create an xlax group.


def _names_xlax(backend: object) -> bool:
    """Whether it is a string such as "xlax" or "cpu:gloo,xla:xlax"."""
    return any(part.split(":")[-1] == NAME for part in str(backend).lower().split(","))


@patch(
    f"{C10D}:_new_process_group_helper",
    when.IMPORT_TORCH,
    'Shows torch the plugin only for xlax groups, as any plugin breaks a "cpu:gloo" group',
    "group_size group_rank global_ranks_in_group backend",
    "_plugins",
)
def _build_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if len(args) < 4 or not _names_xlax(args[3]):
        return original(*args, **kwargs)
    c10d.backend_plugins[NAME.upper()] = _plugin
    try:
        return original(*args[:3], dist.Backend(NAME), *args[4:], **kwargs)
    finally:
        del c10d.backend_plugins[NAME.upper()]


@patch(
    f"{C10D}:init_process_group",
    when.IMPORT_TORCH,
    "Takes an xlax group's ranks from the XLA runtime if need be, and keeps its store on loopback",
    "backend init_method timeout world_size rank store group_name pg_options device_id",
    "rendezvous PrefixStore",
)
def _init_process_group(
    original: Callable[..., None],
    backend: str | None = None,
    init_method: str | None = None,
    timeout: datetime.timedelta | None = None,
    world_size: int = -1,
    rank: int = -1,
    store: dist.Store | None = None,
    group_name: str = "",
    pg_options: Any = None,
    device_id: torch.device | int | None = None,
) -> None:
    if backend is None and getattr(device_id, "type", None) == "xla":
        backend = NAME
    if _names_xlax(backend) and getattr(device_id, "type", None) != "cpu":
        check_device(device_id)
        device_id = None  # torch would look for it among the accelerators that it was built for.
    if _names_xlax(backend) and store is None and not dist.is_initialized():
        versions.require_supported_torch()
        from torch_xla_ext.backend.rendezvous import rendezvous

        c10d.check_timeout(timeout := dist.default_pg_timeout if timeout is None else timeout)
        store, rank, world_size = rendezvous(init_method or "env://", rank, world_size, timeout)
        store.set_timeout(timeout)
        init_method, store = None, dist.PrefixStore("default_pg", store)
    original(
        backend, init_method, timeout, world_size, rank, store, group_name, pg_options, device_id
    )


def register_backend(create: Callable[..., dist.ProcessGroup]) -> None:
    global _plugin
    dist.Backend.register_backend(NAME, create, extended_api=True, devices=["cpu", "xla"])
    _plugin = c10d.backend_plugins.pop(NAME.upper())


# These two changes are made where they are needed, and are declared here for the list.
patch(
    "torch_xla.runtime:_init_world_size_ordinal",
    when.FIRST_GROUP,
    "When a process becomes a replica, forgets a world size of 1 that an earlier question cached",
    names="_WORLD_SIZE",
)
patch(
    "torch.distributed:ProcessGroupGloo",
    when.FIRST_GROUP,
    "While xlax connects its own Gloo, sets `GLOO_ENABLE_RANK_AS_SEQUENCE_NUMBER=1`, and keeps "
    "Gloo's greeting off stdout",
)
