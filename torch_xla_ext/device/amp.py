"""`torch.xla.amp`: the names of `torch.cuda.amp`, for the XLA device."""

import functools
from typing import Any

import torch

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type="xla")
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type="xla")


class autocast(torch.amp.autocast):
    """Its default dtype is bfloat16, as that of `torch.autocast("xla")` is."""

    def __init__(
        self, enabled: bool = True, dtype: torch.dtype | None = None, cache_enabled: bool = True
    ) -> None:
        super().__init__("xla", dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("xla", *args, **kwargs)
