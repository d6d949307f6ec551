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


class Placement:
    """One device for each rank."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def prepare(self, batch: Any, rows: int) -> tuple[Callable[[], Any], str]:
        """An upload for any thread, and what must be equal on all ranks. Call it in order."""
        send = functools.partial(xm.send_cpu_data_to_device, device=self._device)
        return torch.no_grad()(lambda: trees.upload(batch, send)), ""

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

    def _send(self, tensor: torch.Tensor, axis: int | None) -> torch.Tensor:
        if axis is None:
            return xm.send_cpu_data_to_device(tensor, self._device)[0]
        divides = tensor.shape[axis] % self._local == 0
        spec = [((0, 1) if divides else 0) if dim == axis else None for dim in range(tensor.ndim)]
        shards = tensor.chunk(self._local, axis) if divides else [tensor] * self._local
        sharding = self._mesh.get_op_sharding(tuple(spec))
        return xla.from_local_shards([shard.contiguous() for shard in shards], sharding)

    def prepare(self, batch: Any, rows: int) -> tuple[Callable[[], Any], str]:
        keys = list(batch) if isinstance(batch, Mapping) else []
        if isinstance(self._wanted, Mapping) and (unknown := [*self._wanted.keys() - keys]):
            raise ValueError(
                f"input_sharding names {unknown}, but the batch is a {type(batch).__name__} "
                f"with the keys {keys}; use its keys, or one ShardingSpec for all tensors."
            )
        axes, form = dict[trees.Path, int | None](), []

        def look(leaf: Any, path: trees.Path) -> Any:
            name = columns.name("batch", path)
            if isinstance(leaf, PackedSequence) and not self._is_alone:
                raise ValueError(
                    f"Under SPMD all processes' rows form one batch, but {name} is a PackedSequence"
                    ". Make collate_fn return a tensor of a fixed length, and the lengths."
                )
            if isinstance(leaf, torch.Tensor) and leaf.is_cpu:
                dims = self._dims.setdefault((path, leaf.ndim), [self._batchdim, 0])
                dims[:] = [dim for dim in dims if leaf.shape[dim : dim + 1] == (rows,)]
                axes[path] = dims[0] if dims else None
                # Without rows it is replicated, so its value must be equal too.
                value = "" if dims else f" with checksum {digests.digest(leaf)[:4].hex()}"
                form.append(f"{name}: {columns.describe(leaf, axes[path])}{value}")
            return leaf

        def send(leaf: Any, path: trees.Path) -> Any:
            return self._send(leaf.detach(), axes[path]) if path in axes else leaf

        trees.map_movable(batch, look)
        return lambda: trees.map_movable(batch, send), ", ".join([*form, f"{rows} rows"])

    def finish(self, batch: Any) -> Any:
        def reshard(leaf: Any, path: trees.Path) -> Any:
            spec = self._wanted.get(path[0]) if isinstance(self._wanted, Mapping) else self._wanted
            if spec is not None and isinstance(leaf, torch.Tensor) and spec.can_apply(leaf):
                xla.reshard(leaf, spec.mesh.get_op_sharding(spec.partition_spec))
            return leaf.to(self._device) if isinstance(leaf, PackedSequence) else leaf

        return trees.map_movable(batch, reshard)
