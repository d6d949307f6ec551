"""Loads torch_xla, and starts its runtime, when `torch.xla` first needs them."""

import os
import sys
from pathlib import Path

from torch_xla_ext.device import when
from torch_xla_ext.device.index import local_rank
from torch_xla_ext.utils import versions

# `xlax run` puts this folder on the PYTHONPATH of its ranks.
_RUN_FOLDER = str(Path(__file__).parents[1] / "cli" / "run" / "site")


def is_under_xlax_run() -> bool:
    return _RUN_FOLDER in os.environ.get("PYTHONPATH", "").split(os.pathsep)


def is_initialized() -> bool:
    """Whether the XLA runtime has started."""
    if "torch_xla" not in sys.modules:
        return False
    from torch_xla_ext._compat import xla

    return xla.runtime_started()


def accept_local_rank() -> None:
    """Its kernels slow every factory, so local rank 0 does without them."""
    if local_rank():
        when.LOCAL_RANK.install()


def prepare() -> None:
    """Make XLA tensors usable, on this process's own chip. It opens nothing."""
    versions.require_supported_torch()
    import torch_xla.runtime as xr

    from torch_xla_ext.bootstrap import chips

    if not (is_initialized() or xr.is_spmd()):
        chips.assign()
    accept_local_rank()


def init() -> None:
    """Start the runtime. Under a launcher, all processes of the job must do so."""
    prepare()
    from torch_xla_ext._compat import xla
    from torch_xla_ext.device import executor

    xla.default_device()
    executor.prove_keys_differ()
