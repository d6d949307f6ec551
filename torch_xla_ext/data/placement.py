"""Puts a CPU batch on the device. Under SPMD, all processes' batches become one global batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs

from torch_xla_ext._compat import xla
from torch_xla_ext.data import columns, digests
from torch_xla_ext.data.autodetect import Layout
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.utils import trees


def _map_tensors(batch: Any, change: Callable[[torch.Tensor, trees.Path], Any]) -> Any:
    return trees.map_movable(
        batch, lambda leaf, path: change(leaf, path) if isinstance(leaf, torch.Tensor) else leaf
    )


class Placement:
    """One device for each rank. Any thread may call `upload`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def upload(self, batch: Any, layout: Layout) -> Any:
        send = functools.partial(xm.send_cpu_data_to_device, device=self._device)
        return trees.upload(batch, send)

    def form(self, batch: Any, layout: Layout) -> str:
        """What must be equal on all ranks, besides the number of rows."""
        return ""

    def finish(self, batch: Any) -> Any:
        """The part that belongs in the step's graph."""
        return trees.move_rest(batch, self._device)


class SpmdPlacement(Placement):
    """Each process uploads its rows to its own devices, and the step's graph moves them on.

    torch_xla's `minibatch` mode would do for a batch that is split evenly over all devices in the
    order of their ids, and would give wrong values or an error for any other `input_sharding`.
    """

    def __init__(self, device: torch.device, group: HostGroup, input_sharding: Any) -> None:
        super().__init__(device)
        specs = input_sharding.values() if isinstance(input_sharding, Mapping) else [input_sharding]
        for spec in specs:
            if spec is not None and not isinstance(spec, xs.ShardingSpec):
                raise TypeError(
                    "input_sharding must be a ShardingSpec or a dict of them, got "
                    f"{type(spec).__name__}; use xs.ShardingSpec(mesh, partition_spec)."
                )
        self._wanted = input_sharding
        # The ids by which a mesh knows the devices, in the order of a tensor's local shards.
        ids = group.exchange([int(name.rpartition(":")[2]) for name in xla.local_devices()])
        self._local = len(ids[0])
        self._mesh = xs.Mesh([i for row in ids for i in row], (group.size, self._local))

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

        def send(tensor: torch.Tensor, path: trees.Path) -> torch.Tensor:
            if not tensor.is_cpu:
                return tensor
            if (axis := layout.axis(tensor)) is None:
                return xm.send_cpu_data_to_device(tensor, self._device)[0]
            spec = self._start_spec(tensor, axis)
            shards = tensor.chunk(self._local, axis) if spec[axis] else [tensor] * self._local
            shards = [shard.contiguous() for shard in shards]
            return xla.from_local_shards(shards, self._mesh.get_op_sharding(spec))

        return _map_tensors(batch, send)

    def form(self, batch: Any, layout: Layout) -> str:
        parts = []

        def describe(tensor: torch.Tensor, path: trees.Path) -> torch.Tensor:
            axis = layout.axis(tensor)
            text = f"{columns.name('batch', path)}: {columns.describe(tensor, axis)}"
            if axis is None:  # It is replicated, so its value must be equal too.
                text += f" with checksum {digests.digest(tensor)[:4].hex()}"
            parts.append(text)
            return tensor

        _map_tensors(batch, describe)
        return ", ".join(parts)

    def finish(self, batch: Any) -> Any:
        def reshard(tensor: torch.Tensor, path: trees.Path) -> torch.Tensor:
            spec = self._wanted.get(path[0]) if isinstance(self._wanted, Mapping) else self._wanted
            if spec is not None and spec.can_apply(tensor):
                xla.reshard(tensor, spec.mesh.get_op_sharding(spec.partition_spec))
            return tensor

        return batch if self._wanted is None else _map_tensors(batch, reshard)
