"""How torch comes to create an xlax group. Every `import torch` loads this, so it loads little."""

import datetime
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.device import module, when
from torch_xla_ext.device.index import check_device
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.utils import versions

C10D = "torch.distributed.distributed_c10d"
_plugin: Any = None  # torch's record of how to create an xlax group.
_builders: set[int] = set()  # The threads that are creating one.
_builders_lock = threading.Lock()


def _names_xlax(backend: object) -> bool:
    """Whether it is a string such as "xlax" or "cpu:gloo,xla:xlax"."""
    return any(part.split(":")[-1] == NAME for part in str(backend).lower().split(","))


@patch(
    f"{C10D}:_new_process_group_helper",
    when.IMPORT_TORCH,
    'Shows torch the plugin only for xlax groups, as any plugin breaks a "cpu:gloo" group. '
    "Takes an XLA `device_id`",
    "group_size group_rank global_ranks_in_group backend",
    "_plugins",
)
def _build_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if getattr(kwargs.get("device_id"), "type", None) == "xla":
        check_device(kwargs.pop("device_id"))  # A process has one device, so no group is bound.
    if len(args) < 4 or not _names_xlax(args[3]):
        return original(*args, **kwargs)
    with _builders_lock:
        _builders.add(threading.get_ident())
        c10d.backend_plugins[NAME.upper()] = _plugin
    try:
        return original(*args[:3], dist.Backend(NAME), *args[4:], **kwargs)
    finally:
        with _builders_lock:
            _builders.remove(threading.get_ident())
            if not _builders:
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
    if backend in (None, dist.Backend.UNDEFINED):
        is_named = isinstance(device_id, torch.device)
        device = device_id if is_named else torch.accelerator.current_accelerator()
        backend = NAME if getattr(device, "type", None) == "xla" else backend
    if _names_xlax(backend) and getattr(device_id, "type", None) != "cpu":
        if device_id is not None:
            module.set_device(device_id)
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


@patch(
    f"{C10D}:split_group",
    when.FIRST_GROUP,
    "torch splits only the groups of a CUDA device",
    "parent_pg split_ranks timeout pg_options group_desc",
)
def _split_group(
    original: Callable[..., Any],
    parent_pg: Any = None,
    split_ranks: list[list[int]] | None = None,
    timeout: datetime.timedelta | None = None,
    pg_options: Any = None,
    group_desc: str | None = None,
) -> Any:
    from torch_xla_ext.backend.process_group import ProcessGroupXlax

    if not isinstance(parent := parent_pg or dist.group.WORLD, ProcessGroupXlax):
        return original(parent_pg, split_ranks, timeout, pg_options, group_desc)
    listed = [rank for part in split_ranks or () for rank in part]
    is_partition = len(set(listed) & set(range(parent.size()))) == len(listed)
    if not (split_ranks and all(split_ranks) and is_partition):
        raise ValueError(
            "split_ranks must be lists that are not empty and that name each of the parent's ranks "
            f"0 to {parent.size() - 1} at most once, but is {split_ranks}."
        )
    # Only the parent's members make this call, so torch's count of all groups cannot name it.
    name = f"{parent.group_name}.{next(parent.splits)}"
    if part := next((part for part in split_ranks if parent.rank() in part), None):
        ranks = [dist.get_global_rank(parent, rank) for rank in sorted(part)]
        options = pg_options or parent.engine.options
        timeout = timeout or dist.default_pg_timeout
        return c10d.add_group(
            NAME,
            ranks,
            parent,
            name,
            backend_options=options,
            timeout=timeout,
            group_desc=group_desc,
        )
    return None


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
