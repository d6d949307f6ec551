"""Decides whether a group's collectives can run on the device, and with which replica groups."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.hlo.lowering import Groups


class Seat(NamedTuple):
    """Where a rank sits in its XLA runtime. On a TPU pod the replica id need not be its rank."""

    replica: int
    replicas: int
    local_devices: int


def own_seat() -> Seat | None:
    """None while this process has not started its runtime."""
    if not xla.runtime_started():
        return None
    return Seat(xr.global_ordinal(), xr.global_device_count(), xr.addressable_device_count())


@dataclasses.dataclass(frozen=True)
class Route:
    reason: str
    members: tuple[int, ...] = ()  # Replica ids in rank order; empty on the host.
    groups: Groups = ()

    @property
    def on_device(self) -> bool:
        return bool(self.members)

    def __str__(self) -> str:
        return f"{'device' if self.on_device else 'host'} route: {self.reason}"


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
    seats: Sequence[Seat], world: Sequence[Seat] | None, world_size: int, subgroups_on_device: bool
) -> Route:
    """The route for a group's XLA tensors. `world` holds all ranks' seats, if they are known."""
    members = tuple(seat.replica for seat in seats)
    replicas = seats[0].replicas
    order = [seat.replica for seat in world or ()]
    if len(members) == 1:
        return Route("the group has one rank")
    if len(set(members)) < len(members) or any(seat[1:] != (replicas, 1) for seat in seats):
        return Route("the ranks are not one replica each of a shared XLA runtime")
    # Each runtime numbers its own replicas, so distinct ids do not show that ranks share one.
    if world_size > replicas or len(set(order)) < len(order):
        return Route("the job spans several XLA runtimes")
    if replicas % len(members):
        return Route(f"groups of {len(members)} do not tile {replicas} replicas")
    if len(members) < replicas and not subgroups_on_device:
        return Route("subgroups_on_device is off")
    if sorted(order) != list(range(replicas)):
        order = list(range(replicas))
    return Route(
        f"groups of {len(members)} tile {replicas} replicas", members, tile(members, order)
    )
