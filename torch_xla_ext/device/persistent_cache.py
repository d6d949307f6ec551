"""`xr.initialize_cache`, on a device that keeps the cache itself."""

from collections.abc import Callable

import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch


@patch(
    "torch_xla.runtime:initialize_cache",
    when.IMPORT_TORCH_XLA,
    "Hands the folder to MULTICPU. torch_xla cannot load a plugin's programs",
)
def _initialize(original: Callable[..., None], path: str, readonly: bool = False) -> None:
    original(path, readonly)
    if xr.device_type() == "MULTICPU" and (plugin := xla.plugin()):
        plugin.take_over_cache()
