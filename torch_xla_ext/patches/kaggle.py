"""Lets several processes start on Kaggle, whose image is set up for one."""

import os
from collections.abc import Callable
from typing import Any

from torch_xla_ext.patching.registry import When, patch

_ADDRESSES = "TPU_PROCESS_ADDRESSES"


def is_set_up_for_one_process() -> bool:
    return os.environ.get(_ADDRESSES) == "local"


@patch(
    "torch_xla._internal.tpu:configure_topology",
    When.KAGGLE,
    "Lets torch_xla list the addresses of several TPU processes, which could not meet otherwise",
    "local_rank local_world_size",
    _ADDRESSES,
    on_import=True,
    feature="torch_xla._internal.tpu:configure_topology",
)
def _configure(
    original: Callable[..., None], local_rank: int, local_world_size: int, *args: Any, **kwargs: Any
) -> None:
    if local_world_size > 1 and is_set_up_for_one_process():
        del os.environ[_ADDRESSES]
    original(local_rank, local_world_size, *args, **kwargs)
