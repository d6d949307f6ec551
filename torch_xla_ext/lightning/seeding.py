"""Makes `seed_everything` reach the XLA device, as it reaches a GPU."""

import os
from collections.abc import Callable
from typing import Any

import torch_xla

from torch_xla_ext._compat import xla
from torch_xla_ext.lightning.packages import patch


def seed_device() -> None:
    """Apply the last `seed_everything`, which may have come before the device could be opened."""
    if (seed := os.environ.get("PL_GLOBAL_SEED")) is not None:
        torch_xla.manual_seed(int(seed))


@patch(
    "{fabric}.utilities.seed:seed_everything",
    "Also seeds the XLA device, once it is open",
    "seed",
    "manual_seed environ",
)
def _seed_everything(original: Callable[..., int], *args: Any, **kwargs: Any) -> int:
    seed = original(*args, **kwargs)
    if xla.runtime_started():
        seed_device()
    return seed
