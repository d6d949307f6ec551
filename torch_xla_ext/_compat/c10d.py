"""The private names of torch.distributed. This module must not import torch_xla."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as _c10d

new_group = _c10d.new_group  # torch_xla replaces `dist.new_group`.
group_rank = _c10d._canonicalize_group_rank
check_timeout = _c10d._check_valid_timeout
backend_plugins = dist.Backend._plugins
world: Any = _c10d._world
bindings: Any = torch._C._distributed_c10d  # Has the options of each call, and Gloo.
GlooOptions = bindings.ProcessGroupGloo._Options


class World:
    """One rank's groups. torch's own class keeps them in the globals of its module."""

    pg_config_info: Any = _c10d._World.pg_config_info

    def __init__(self, *_: Any) -> None:
        self.default_pg, self.group_count = None, 0
        for table in ["map", "names", "group_ranks", "backend_config", "to_tag", "coalesce_state"]:
            setattr(self, f"pg_{table}", {})
        self.tags_to_pg: dict[str, Any] = {}


def replace_world(replacement: Any) -> None:
    """C++ then knows a group's name only on the thread that made it, and in its backward pass."""
    global world
    world = _c10d._world = replacement
    bindings._set_thread_isolation_mode(True)


def attach_gloo(group: dist.ProcessGroup, gloo: Any) -> None:
    """A group keeps its name and its device types in its backends, so it needs one."""
    kind = dist.ProcessGroup.BackendType.GLOO
    for device in ("cpu", "xla"):
        group._register_backend(torch.device(device), kind, gloo)
    group._set_default_backend(kind)


def add_group(backend: str, ranks: list[int], parent: Any, name: str, **settings: Any) -> Any:
    """`new_group` for its members alone. Groups that share no rank may have one name."""
    store = dist.PrefixStore(f"from {ranks[0]}", world.pg_map[parent][1])
    group, _ = _c10d._new_process_group_helper(
        len(ranks), ranks.index(dist.get_rank()), ranks, backend, store, name, **settings
    )
    world.pg_group_ranks[group] = {rank: index for index, rank in enumerate(ranks)}
    return group


def backends_of(group: Any) -> list[Any]:
    return [group._get_backend(device) for device in group._device_types]


def premul_factor(op: Any) -> Any:
    return op.__getstate__()[1]


def options(kind: Any, **values: Any) -> Any:
    """An options object such as `bindings.BroadcastOptions`, whose constructor takes no values."""
    made = kind()
    for field, value in values.items():
        setattr(made, field, value)
    return made
