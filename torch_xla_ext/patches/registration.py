"""The `torch.backends` entry point. It runs in every `import torch`, so it loads nothing more."""

import datetime
import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from torch_xla_ext.backend import NAME
from torch_xla_ext.device import discovery, module, startup  # noqa: F401
from torch_xla_ext.device.index import check_device
from torch_xla_ext.device.random import follower
from torch_xla_ext.patching.registry import DECLARED_IN, When, declare, install, patch
from torch_xla_ext.utils import versions

C10D = "torch.distributed.distributed_c10d"
_plugin: Any = None  # torch's record of how to create an xlax group.
# torch_xla imports this last. The package itself may be half loaded, as it imports torch and so us.
_LAST_OF_TORCH_XLA = "torch_xla._internal.c10d_registration"

DECLARED_IN[When.IMPORT_TORCH_XLA] = ["torch_xla_ext.device.corrections"]
DECLARED_IN[When.FIRST_USE] = [
    f"torch_xla_ext.patches.{name}"
    for name in (
        "autocast",
        "distributed",
        "functional",
        "hub_kernels",
        "local_rank",
        "parallel",
        "reads",
        "safetensors",
        "saving",
        "spmd",
        "steps",
    )
]


def create_group(settings: Any, options: Any) -> dist.ProcessGroup:
    versions.require_supported_torch()
    from torch_xla_ext.backend import lifecycle
    from torch_xla_ext.device.precision import precision
    from torch_xla_ext.device.topology import require_libtpu

    install(When.IMPORT_TORCH_XLA)  # In case torch's autoload is switched off.
    require_libtpu()
    declare(When.FIRST_USE)
    group = lifecycle.create_group(settings, options)
    install(When.FIRST_USE)
    install(When.FIRST_GROUP)
    if startup.is_initialized():
        startup.init()
    follower.catch_up()
    precision.follow_torch()
    return group


def _add_device_module(_target: str, device_module: Any) -> None:
    if not hasattr(torch, "xla"):
        torch._register_device_module("xla", device_module)


patch(
    "torch:_register_device_module",
    When.IMPORT_TORCH,
    "Registers `torch.xla`, where torch looks for a device's streams, memory and random state",
    "device_type module",
    how=_add_device_module,
)(module)  # type: ignore[type-var]


def _names_xlax(backend: object) -> bool:
    """Whether it is a string such as "xlax" or "cpu:gloo,xla:xlax"."""
    return any(part.split(":")[-1] == NAME for part in str(backend).lower().split(","))


@patch(
    f"{C10D}:_new_process_group_helper",
    When.IMPORT_TORCH,
    'Shows torch the plugin only for xlax groups, as any plugin breaks a "cpu:gloo" group',
    "group_size group_rank global_ranks_in_group backend",
    "_plugins",
)
def _build_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    from torch_xla_ext._compat.c10d import backend_plugins

    if len(args) < 4 or not _names_xlax(args[3]):
        return original(*args, **kwargs)
    backend_plugins[NAME.upper()] = _plugin
    try:
        return original(*args[:3], dist.Backend(NAME), *args[4:], **kwargs)
    finally:
        del backend_plugins[NAME.upper()]


@patch(
    f"{C10D}:init_process_group",
    When.IMPORT_TORCH,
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
        from torch_xla_ext._compat.c10d import check_timeout
        from torch_xla_ext.backend.rendezvous import rendezvous

        check_timeout(timeout := dist.default_pg_timeout if timeout is None else timeout)
        store, rank, world_size = rendezvous(init_method or "env://", rank, world_size, timeout)
        store.set_timeout(timeout)
        init_method, store = None, dist.PrefixStore("default_pg", store)
    original(
        backend, init_method, timeout, world_size, rank, store, group_name, pg_options, device_id
    )


@functools.cache
def register() -> None:
    global _plugin
    if not dist.is_available():
        return
    # Under another torch the patches may not fit. `import torch` must work all the same.
    try:
        if not versions.supports_torch(torch.__version__):
            versions.require_supported_torch()
        install(When.IMPORT_TORCH)
    except ImportError as error:
        dist.Backend.register_backend(NAME, functools.partial(_raise, str(error)), devices=["cpu"])
        return
    from torch_xla_ext._compat.c10d import backend_plugins

    dist.Backend.register_backend(NAME, create_group, extended_api=True, devices=["cpu", "xla"])
    _plugin = backend_plugins.pop(NAME.upper())
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":  # As torch reads it.
        wrapt.register_post_import_hook(_correct_torch_xla, _LAST_OF_TORCH_XLA)


def _correct_torch_xla(_module: object) -> None:
    # With another torch_xla, the first group or use of MULTICPU says what to install.
    if versions.has_supported_torch():
        install(When.IMPORT_TORCH_XLA)


def _raise(message: str, *_: Any) -> None:
    raise ImportError(message)
