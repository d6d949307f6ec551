"""The `torch.backends` entry point: which patches load at which moment.

It runs in every `import torch`, so each later moment imports its own modules.
"""

import functools
import os
import threading
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from torch_xla_ext.device import (  # noqa: F401
    accelerator,
    discovery,
    loading,
    module,
    renamed,
    spawning,
    startup,
    when,
)
from torch_xla_ext.device.random import follower
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.utils import versions

# torch_xla imports this last. The package itself may be half loaded, as it imports torch and so us.
_LAST_OF_TORCH_XLA = "torch_xla._internal.c10d_registration"
_starting = threading.Lock()  # Ranks that share a process get their first groups together.


def _add_device_module(_target: str, device_module: Any) -> None:
    if not hasattr(torch, "xla"):
        torch._register_device_module("xla", device_module)


patch(
    "torch:_register_device_module",
    when.IMPORT_TORCH,
    "Registers `torch.xla`, where torch looks for a device's streams, memory and random state",
    "device_type module",
    how=_add_device_module,
)(module)  # type: ignore[type-var]


def _on_torch_xla(_module: object) -> None:
    # With another torch_xla, the first group or use of MULTICPU says what to install.
    if versions.has_supported_torch():
        from torch_xla_ext.device import corrections  # noqa: F401
        from torch_xla_ext.integrations import safetensors, threads  # noqa: F401
        from torch_xla_ext.integrations.c10d import functional, functional_results  # noqa: F401
        from torch_xla_ext.integrations.fsdp import version_1  # noqa: F401
        from torch_xla_ext.integrations.transformers import generation, models  # noqa: F401

        when.IMPORT_TORCH_XLA.install()
        if startup.is_under_xlax_run():
            when.XLAX_JOB.install()
        follower().turn_on()


def declare_for_groups() -> None:
    """These modules import DTensor, which takes a second."""
    from torch_xla_ext._compat import torch_2_8 as release
    from torch_xla_ext.integrations import checkpoint, torch_2_8  # noqa: F401
    from torch_xla_ext.integrations.c10d import batch_norm, functions, training  # noqa: F401
    from torch_xla_ext.integrations.dtensor import context  # noqa: F401

    if release.HAS_DTENSOR:
        from torch_xla_ext.integrations.dtensor import operators, placements, random  # noqa: F401
        from torch_xla_ext.integrations.fsdp import modules  # noqa: F401


def create_group(settings: Any, options: Any) -> dist.ProcessGroup:
    versions.require_supported_torch()
    from torch_xla_ext.backend import lifecycle
    from torch_xla_ext.device import reads
    from torch_xla_ext.device.precision import precision
    from torch_xla_ext.device.topology import require_libtpu
    from torch_xla_ext.schedule.rank import current_rank

    require_libtpu()
    current_rank().check_eager_mode()
    declare_for_groups()
    group = lifecycle.create_group(settings, options)
    with _starting:
        when.XLAX_JOB.install()
        when.FIRST_GROUP.install()
        reads.watch()
        startup.accept_local_rank()
        if startup.is_initialized():
            startup.init()
        follower().catch_up()
        precision.follow_torch()
    return group


def _raise(message: str, *_: Any) -> None:
    raise ImportError(message)


@functools.cache
def register() -> None:
    """Add the backend and the corrections. `import torch` does so, unless its autoload is off."""
    if not dist.is_available():
        return
    # Under another torch the patches may not fit. `import torch` must work all the same.
    try:
        if not versions.supports_torch(torch.__version__):
            versions.require_supported_torch()
        from torch_xla_ext.integrations.c10d import groups

        when.IMPORT_TORCH.install()
        if startup.is_under_xlax_run():
            when.XLAX_JOB.install()
    except ImportError as error:
        dist.Backend.register_backend(NAME, functools.partial(_raise, str(error)), devices=["cpu"])
        return
    groups.register_backend(create_group)
    wrapt.register_post_import_hook(_on_torch_xla, _LAST_OF_TORCH_XLA)


def autoload() -> None:
    if os.environ.get("TORCH_DEVICE_BACKEND_AUTOLOAD", "1") == "1":  # As torch reads it.
        register()
