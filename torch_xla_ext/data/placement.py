"""Puts a CPU batch on the device. Under SPMD, all processes' batches become one global batch."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.utils.utils as xu

from torch_xla_ext._compat import loader as compat
from torch_xla_ext.data import columns, digests
from torch_xla_ext.data.columns import Layout
from torch_xla_ext.data.team import Team

_Path = tuple[Any, ...]


def _map_tensors(batch: Any, change: Callable[[torch.Tensor, _Path], Any]) -> Any:
    """Like MpDeviceLoader, this also looks into the attributes of a user's own batch class."""

    def visit(leaf: Any, path: _Path) -> Any:
        return xu.for_each_instance_rewrite(
            leaf, lambda value: isinstance(value, torch.Tensor), lambda tensor: change(tensor, path)
        )

    return columns.rewrite(batch, visit)


class Placement:
    """One device for each rank. Any thread may call `upload`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, batch: Any, layout: Layout) -> Any:
        tensors: list[torch.Tensor] = []

        def collect(tensor: torch.Tensor, path: _Path) -> torch.Tensor:
            tensors.append(tensor)
            return tensor

        _map_tensors(batch, collect)
        moved = iter(xm.send_cpu_data_to_device(tensors, self._device))
        return _map_tensors(batch, lambda *_: next(moved))

    def form(self, batch: Any, layout: Layout) -> str:
        """What must be equal on all ranks, besides the number of rows."""
        return ""

    def finish(self, batch: Any) -> Any:
        """The part that belongs in the step's graph."""
        return batch


class SpmdPlacement(Placement):
    """Each process uploads its rows to its own devices, and the step's graph moves them on.

    torch_xla's `minibatch` mode would do for a batch that is split evenly over all devices in the
    order of their ids, and would give wrong values or an error for any other `input_sharding`.
    """

    def __init__(self, device: torch.device, team: Team, input_sharding: Any) -> None:
        super().__init__(device)
        specs = input_sharding.values() if isinstance(input_sharding, Mapping) else [input_sharding]
        for spec in specs:
            if spec is not None and not isinstance(spec, xs.ShardingSpec):
                raise TypeError(
                    "input_sharding must be a ShardingSpec or a dict of them, got "
                    f"{type(spec).__name__}; use xs.ShardingSpec(mesh, partition_spec)."
                )
        self._wanted = input_sharding
        ids = team.exchange(compat.local_device_ids())
        self._local = len(ids[0])
        self._mesh = xs.Mesh([i for row in ids for i in row], (team.size, self._local))

    def _start_spec(self, tensor: torch.Tensor, axis: int) -> tuple[Any, ...]:
        axes = (0, 1) if tensor.shape[axis] % self._local == 0 else 0
        return tuple(axes if dim == axis else None for dim in range(tensor.ndim))

    def upload(self, batch: Any, layout: Layout) -> Any:
        if isinstance(self._wanted, Mapping):
            keys = list(batch) if isinstance(batch, Mapping) else []
            if unknown := [key for key in self._wanted if key not in keys]:
                raise ValueError(
                    f"input_sharding names {unknown}, but the batch is a {type(batch).__name__} "
                    f"with the keys {keys}; use its keys, or one ShardingSpec for all tensors."
                )

        def send(tensor: torch.Tensor, path: _Path) -> torch.Tensor:
            if not tensor.is_cpu:
                return tensor
            if (axis := layout.axis(tensor)) is None:
                return xm.send_cpu_data_to_device(tensor, self._device)[0]
            spec = self._start_spec(tensor, axis)
            shards = tensor.chunk(self._local, axis) if spec[axis] else [tensor] * self._local
            shards = [shard.contiguous() for shard in shards]
            return compat.from_local_shards(shards, self._mesh.get_op_sharding(spec))

        return _map_tensors(batch, send)

    def form(self, batch: Any, layout: Layout) -> str:
        parts = []

        def describe(tensor: torch.Tensor, path: _Path) -> torch.Tensor:
            axis = layout.axis(tensor)
            text = f"{columns.name('batch', path)}: {columns.describe(tensor, axis)}"
            if axis is None:  # It is replicated, so its value must be equal too.
                text += f" with checksum {digests.digest(tensor)[:4].hex()}"
            parts.append(text)
            return tensor

        _map_tensors(batch, describe)
        return ", ".join(parts)

    def finish(self, batch: Any) -> Any:
        def reshard(tensor: torch.Tensor, path: _Path) -> torch.Tensor:
            spec = self._wanted.get(path[0]) if isinstance(self._wanted, Mapping) else self._wanted
            if spec is not None and spec.can_apply(tensor):
                compat.reshard(tensor, spec.mesh.get_op_sharding(spec.partition_spec))
            return tensor

        return batch if self._wanted is None else _map_tensors(batch, reshard)
