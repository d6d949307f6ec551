"""The `xlax` backend of torch.distributed for XLA devices, and the MULTICPU device.

`import torch` loads this package to register the backend. So it must not import torch_xla, which
may be what is importing torch, and the names that need torch_xla load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

# First: the entry point that this import runs must find no module of ours half loaded.
import torch  # noqa: F401

from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.integrations.autoload import autoload as _autoload
from torch_xla_ext.integrations.autoload import register
from torch_xla_ext.options import Options
from torch_xla_ext.utils import versions

if TYPE_CHECKING:
    from torch_xla_ext.data.loader import ShardedDeviceLoader
    from torch_xla_ext.schedule.rank import fused

__all__ = ["CollectiveError", "Options", "ShardedDeviceLoader", "fused", "register"]

_LAZY = {"ShardedDeviceLoader": "data.loader", "fused": "schedule.rank"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    versions.require_supported_torch()
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)


_autoload()
