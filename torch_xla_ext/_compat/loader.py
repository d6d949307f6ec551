"""Thin aliases for the private names of torch and torch_xla 2.9 that the data loader needs."""

import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla

_C = torch_xla._XLAC


def timeout_of(group: Any) -> datetime.timedelta:
    """The timeout with which a group of another backend was made."""
    # torch_xla's group keeps it in an attribute, and torch's own in their backends' options.
    found = [getattr(group, "timeout", None)]
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        found.append(getattr(options, "_timeout", None))
    return next(filter(None, found), dist.default_pg_timeout)


def local_device_ids() -> list[int]:
    """This process's devices as a mesh numbers them, in the order of a tensor's local shards."""
    return [int(name.rpartition(":")[2]) for name in _C._xla_get_runtime_devices()]


def from_local_shards(shards: Sequence[torch.Tensor], sharding: Any) -> torch.Tensor:
    """Under SPMD, the global tensor of which each process supplies its devices' shards."""
    return _C._global_tensor_from_cpu_shards(shards, sharding)


def reshard(tensor: torch.Tensor, sharding: Any) -> None:
    """Change the sharding within the graph. `mark_sharding` refuses data that is sharded."""
    _C._xla_annotate_custom_sharding(tensor, sharding)
