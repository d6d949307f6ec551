"""The `xlax` backend of torch.distributed for XLA devices, and the MULTICPU device.

`import torch` loads this package to register the backend. So it must not import torch_xla, which
may be what is importing torch, and the names that need torch_xla load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

# First: the entry point that this import runs must find no module of ours half loaded.
import torch  # noqa: F401

from torch_xla_ext import _versions
from torch_xla_ext._errors import CollectiveError
from torch_xla_ext._options import Options
from torch_xla_ext.backend.registration import register as _register

if TYPE_CHECKING:
    from torch_xla_ext.data.loader import ShardedDeviceLoader
    from torch_xla_ext.schedule.regions import fused

__all__ = ["CollectiveError", "Options", "ShardedDeviceLoader", "fused"]

_LAZY = {"ShardedDeviceLoader": "data.loader", "fused": "schedule.regions"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _versions.require_supported_torch()
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


_register()
