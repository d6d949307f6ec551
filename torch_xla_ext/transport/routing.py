"""Decides whether a group's collectives can run on the device, and with which replica groups."""

import dataclasses
import functools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.hlo.lowering import Groups
from torch_xla_ext.schedule.rank import Rank

log = logging.getLogger("torch_xla_ext")


class ReplicaInfo(NamedTuple):
    """A rank's place in its XLA runtime. On a TPU pod the replica id need not be its rank."""

    replica: int
    replicas: int
    local_devices: int
    launches_alone: bool | None


def own_replica(rank: Rank) -> ReplicaInfo | None:
    """None while this process has not started its runtime."""
    if not xla.runtime_started():
        return None
    counts = xr.global_device_count(), 1 if rank.has_siblings else xr.addressable_device_count()
    return ReplicaInfo(xr.global_ordinal(), *counts, rank.launches_alone)


@dataclasses.dataclass(frozen=True)
class Route:
    reason: str
    members: tuple[int, ...] = ()  # Replica ids in rank order; empty on the host.
    groups: Groups = ()

    @functools.cached_property
    def on_device(self) -> bool:
        return bool(self.members)

    def __str__(self) -> str:
        return f"{'device' if self.on_device else 'host'} route: {self.reason}"


CPU = Route("the tensors are on the CPU")
MESSAGE = Route("a message involves only two ranks")
NO_RUNTIME = Route("some rank has not started its XLA runtime")
_SPMD = Route("under SPMD a rank is a process, not a device")
_NOT_ALONE = Route("on this device, a subgroup's launch waits for all the other ranks")
_UNTRIED = Route("no xlax group of all ranks has tried whether a subgroup can launch alone")


@functools.cache
def _warn_once(route: Route) -> None:
    log.warning("xlax: subgroups take the slower %s", route)


def tile(members: Sequence[int], order: Sequence[int]) -> Groups:
    """Equal groups that cover every replica in `order`, one of them `members`.

    The TPU compiler refuses anything less. Where it can, this repeats the members' pattern along
    `order`, so that the groups along one axis of a mesh all arrive at the same program.
    """
    position = {replica: i for i, replica in enumerate(order)}
    mine = [position[replica] for replica in members]
    free = set(range(len(order))) - set(mine)
    offsets = [i - min(mine) for i in mine]
    tiles = [mine]
    for start in sorted(free):
        if start in free and free.issuperset(shifted := [start + i for i in offsets]):
            tiles.append(shifted)
            free.difference_update(shifted)
    rest = sorted(free)
    tiles += [rest[i : i + len(mine)] for i in range(0, len(rest), len(mine))]
    return tuple(tuple(order[i] for i in tile) for tile in sorted(tiles))


def choose(
    group: Sequence[ReplicaInfo],
    world: Sequence[ReplicaInfo] | None,
    world_size: int,
    subgroups_on_device: bool,
) -> Route:
    """The route for a group's XLA tensors. `world` describes all ranks of the job, if known."""
    members = tuple(info.replica for info in group)
    replicas = group[0].replicas
    order = [info.replica for info in world or ()]
    if len(members) == 1:
        return Route("the group has one rank")
    if len(set(members)) < len(members) or any(info[1:3] != (replicas, 1) for info in group):
        return Route("the ranks are not one replica each of a shared XLA runtime")
    # Each runtime numbers its own replicas, so distinct ids do not show that ranks share one.
    if world_size > replicas or len(set(order)) < len(order):
        return Route("the job spans several XLA runtimes")
    if replicas % len(members):
        return Route(f"groups of {len(members)} do not tile {replicas} replicas")
    if len(members) < replicas and not subgroups_on_device:
        return Route("subgroups_on_device is off")
    if len(members) < replicas and not all(info.launches_alone for info in group):
        return _UNTRIED if any(info.launches_alone is None for info in group) else _NOT_ALONE
    if sorted(order) != list(range(replicas)):
        order = list(range(replicas))
    return Route(
        f"groups of {len(members)} tile {replicas} replicas", members, tile(members, order)
    )


class Router:
    """The route of one group's XLA tensors and objects, once all its ranks have a runtime."""

    def __init__(self, world: "Router | None", subgroups_on_device: bool) -> None:
        self._world = world.replicas if world else None
        self._subgroups_on_device = subgroups_on_device
        self._route: Route | None = None
        self.replicas: list[ReplicaInfo] | None = None

    def learn(self, replicas: Sequence[Any]) -> None:
        """`replicas` holds what `own_replica` gave on each rank."""
        if not all(replicas) or xr.is_spmd():
            return
        self.replicas = [ReplicaInfo(*info) for info in replicas]
        job = dist.get_world_size() if dist.is_initialized() else len(replicas)
        self._route = choose(self.replicas, self._world, job, self._subgroups_on_device)
        if self._route in (_NOT_ALONE, _UNTRIED):
            _warn_once(self._route)

    @property
    def route(self) -> Route | None:
        if self._route and self._route.on_device:
            return self._route
        return _SPMD if xr.is_spmd() else self._route
