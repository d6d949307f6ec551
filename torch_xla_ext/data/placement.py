"""Puts a CPU batch on the device. Under SPMD, all processes' batches become one global batch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
from torch.nn.utils.rnn import PackedSequence

from torch_xla_ext._compat import xla
from torch_xla_ext.data import columns, digests
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.utils import trees

# For each tensor of a batch, the dimension that runs over the samples, if there is one.
Axes = dict[trees.Path, int | None]


def _map_tensors(batch: Any, change: Callable[[torch.Tensor, trees.Path], Any]) -> Any:
    return trees.map_movable(
        batch, lambda leaf, path: change(leaf, path) if isinstance(leaf, torch.Tensor) else leaf
    )


class Placement:
    """One device for each rank. Any thread may call `upload`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def find_axes(self, batch: Any, rows: int) -> Axes:
        """What `upload` and `form` must know. It is called for the batches in their order."""
        return {}

    def require_rows(self, rows: int, longest: int) -> None:
        """Raise if this rank's batch may not be shorter than the step's longest."""

    def upload(self, batch: Any, axes: Axes) -> Any:
        send = functools.partial(xm.send_cpu_data_to_device, device=self._device)
        return trees.upload(batch, send)

    def form(self, batch: Any, axes: Axes) -> str:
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

    def __init__(
        self, device: torch.device, group: HostGroup, batchdim: int, input_sharding: Any
    ) -> None:
        super().__init__(device)
        if group.is_subgroup:
            raise ValueError(
                "Under SPMD all processes' rows form one batch, so ShardedDeviceLoader expected a "
                f"group of all ranks, got one of {group.size}. Leave it out, and use "
                "input_sharding to say which devices get the same rows."
            )
        specs = input_sharding.values() if isinstance(input_sharding, Mapping) else [input_sharding]
        for spec in specs:
            if spec is not None and not isinstance(spec, xs.ShardingSpec):
                raise TypeError(
                    "input_sharding must be a ShardingSpec or a dict of them, got "
                    f"{type(spec).__name__}; use xs.ShardingSpec(mesh, partition_spec)."
                )
        self._wanted, self._batchdim, self._is_alone = input_sharding, batchdim, group.size == 1
        # For each tensor, the dimensions that have had the batch's length in every step so far.
        self._dims: dict[tuple[trees.Path, int], list[int]] = {}
        # The ids by which a mesh knows the devices, in the order of a tensor's local shards.
        ids = group.exchange([int(name.rpartition(":")[2]) for name in xla.local_devices()])
        self._local = len(ids[0])
        self._mesh = xs.Mesh([i for row in ids for i in row], (group.size, self._local))

    def find_axes(self, batch: Any, rows: int) -> Axes:
        axes: Axes = {}

        def find(leaf: Any, path: trees.Path) -> Any:
            if isinstance(leaf, PackedSequence) and not self._is_alone:
                raise ValueError(
                    "Under SPMD all processes' rows form one batch, but "
                    f"{columns.name('batch', path)} is a PackedSequence, which has no rows. Make "
                    "collate_fn return a tensor that is padded to a fixed length, and the lengths."
                )
            if isinstance(leaf, torch.Tensor):
                key = path, leaf.ndim
                dims = self._dims.get(key, [self._batchdim, 0])
                dims = self._dims[key] = [d for d in dims if leaf.shape[d : d + 1] == (rows,)]
                axes[path] = dims[0] if dims else None
            return leaf

        trees.map_movable(batch, find)
        return axes

    def require_rows(self, rows: int, longest: int) -> None:
        if rows != longest:
            raise ValueError(
                f"Under SPMD every process must have the step's {longest} rows, but this one has "
                f"{rows}, and its batch has parts that do not show how to pad it. Give each part "
                "one row for each sample, or pass drop_last=True to the DataLoader."
            )

    def _start_spec(self, tensor: torch.Tensor, axis: int) -> tuple[Any, ...]:
        axes = (0, 1) if tensor.shape[axis] % self._local == 0 else 0
        return tuple(axes if dim == axis else None for dim in range(tensor.ndim))

    def upload(self, batch: Any, axes: Axes) -> Any:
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
            if (axis := axes[path]) is None:
                return xm.send_cpu_data_to_device(tensor, self._device)[0]
            spec = self._start_spec(tensor, axis)
            shards = tensor.chunk(self._local, axis) if spec[axis] else [tensor] * self._local
            shards = [shard.contiguous() for shard in shards]
            return xla.from_local_shards(shards, self._mesh.get_op_sharding(spec))

        return _map_tensors(batch, send)

    def form(self, batch: Any, axes: Axes) -> str:
        parts = []

        def describe(tensor: torch.Tensor, path: trees.Path) -> torch.Tensor:
            axis = axes[path]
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

        batch = trees.map_movable(
            batch, lambda x, _: x.to(self._device) if isinstance(x, PackedSequence) else x
        )
        return batch if self._wanted is None else _map_tensors(batch, reshard)
