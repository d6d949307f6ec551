"""Thin aliases for the private names of torch_xla 2.9 that the data loader needs."""

from collections.abc import Sequence
from typing import Any

import torch
import torch_xla

_C = torch_xla._XLAC


def local_device_ids() -> list[int]:
    """This process's devices as a mesh numbers them, in the order of a tensor's local shards."""
    return [int(name.rpartition(":")[2]) for name in _C._xla_get_runtime_devices()]


def from_local_shards(shards: Sequence[torch.Tensor], sharding: Any) -> torch.Tensor:
    """Under SPMD, the global tensor of which each process supplies its devices' shards."""
    return _C._global_tensor_from_cpu_shards(shards, sharding)


def reshard(tensor: torch.Tensor, sharding: Any) -> None:
    """Change the sharding within the graph. `mark_sharding` refuses data that is sharded."""
    _C._xla_annotate_custom_sharding(tensor, sharding)
