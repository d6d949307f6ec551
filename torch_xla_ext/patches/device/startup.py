"""Loads torch_xla, and starts its runtime, when `torch.xla` first needs them."""

import sys

from torch_xla_ext.patches.registry import When, install
from torch_xla_ext.utils import versions


def declare_group_patches() -> None:
    """These modules import torch_xla, so they load only once the device or a group is wanted."""
    from torch_xla_ext.patches import (  # noqa: F401
        autocast,
        distributed,
        functional,
        hub_kernels,
        local_rank,
        parallel,
        reads,
        safetensors,
        saving,
        spmd,
        steps,
    )


def is_initialized() -> bool:
    """Whether the XLA runtime has started."""
    if "torch_xla" not in sys.modules:
        return False
    from torch_xla_ext._compat import xla

    return xla.runtime_started()


def prepare() -> None:
    """Make XLA tensors usable, on this process's own chip. It opens nothing."""
    versions.require_supported_torch()
    import torch_xla.runtime as xr

    from torch_xla_ext.bootstrap import chips

    if not (is_initialized() or xr.is_spmd()):
        chips.assign()
    declare_group_patches()
    install(When.FIRST_USE)


def init() -> None:
    """Start the runtime. Under a launcher, all processes of the job must do so."""
    prepare()
    from torch_xla_ext._compat import xla

    xla.default_device()
