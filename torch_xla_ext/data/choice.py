"""Chooses how to read a loader, and refuses a `sharded` or `group` that contradicts it."""

from typing import Any

from torch_xla_ext.data import autodetect, distributed_sampler, torch_loader
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.indexed import Indexed, PreShardedIndexed
from torch_xla_ext.data.sources import Source
from torch_xla_ext.data.stream import PreShardedStream, Stream


def _check_shards(loader: Any, group: HostGroup, sharded: bool | None) -> tuple[None, str]:
    """Shards for all ranks would give the peers of a subgroup's rank different batches."""
    if interleaving := distributed_sampler.find(loader):
        count = interleaving.replicas
    else:
        count = autodetect.declared_shards(loader) if sharded is None else 1
    if group.is_subgroup and count > group.size:
        raise ValueError(
            f"ShardedDeviceLoader expected a loader for the group's {group.size} ranks, got one "
            f"whose sampler or data set is sharded over {count}. Leave its sharding out, or give "
            "it group.size() and group.rank()."
        )
    return None, f"{sharded=}"


def _extent(loader: Any) -> str:
    """What must be equal on all ranks if each is to have all of the data."""
    interleaving = distributed_sampler.find(loader)
    part = f", from a DistributedSampler of rank {interleaving.rank}" if interleaving else ""
    data = torch_loader.length(getattr(loader, "dataset", None))
    return f"{torch_loader.length(loader)} batches out of {data} items{part}"


def choose_source(loader: Any, group: HostGroup, batchdim: int, sharded: bool | None) -> Source:
    """A collective."""
    notes = group.report(lambda: _check_shards(loader, group, sharded))[1]
    group.require_equal(notes, "whether the loader is sharded", "Pass the same on all ranks.")
    if sharded is False:
        group.require_equal(
            group.report(lambda: (None, _extent(loader)))[1],
            "what the loader holds",
            "With sharded=False every rank must have all of the data. If each has its own part, "
            "pass sharded=True.",
        )
    has_indices = torch_loader.has_indices(loader)
    if autodetect.is_sharded(loader, group) if sharded is None else sharded:
        return (PreShardedIndexed if has_indices else PreShardedStream)(loader, group, batchdim)
    if has_indices:
        return Indexed(loader, group, batchdim)
    return Stream(loader, group, batchdim, may_be_sharded=sharded is None)
