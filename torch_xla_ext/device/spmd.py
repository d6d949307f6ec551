"""The functions of torch_xla that go wrong under SPMD."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch


@patch(
    "torch_xla.experimental.distributed_checkpoint.planners:SPMDSavePlanner.create_global_plan",
    when.IMPORT_TORCH_XLA,
    "The planner drops every copy of a shard that two devices of one process hold",
    "self all_plans",
    on_import=True,
)
def _plan_each_shard_once(original: Callable[..., Any], planner: Any, all_plans: list[Any]) -> Any:
    plans = []
    for plan in all_plans:
        unique = {item.index: item for item in plan.items}
        plans.append(dataclasses.replace(plan, items=list(unique.values())))
    return original(planner, plans)


_SPMD_FIRST = "Call xr.use_spmd() before init_process_group."


@patch(
    "torch_xla.runtime:use_spmd",
    when.FIRST_GROUP,
    "Raises where starting SPMD after `init_process_group` would crash or split the job",
    "auto",
)
def _use_spmd_late(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    if xr.is_spmd():
        return original(*args, **kwargs)
    # torch_xla keeps its first device for good, and would crash on the first sharded tensor.
    if xla.is_replica():
        raise RuntimeError(
            f"SPMD cannot start, as this process is already a replica. {_SPMD_FIRST}"
        )
    original(*args, **kwargs)
    # Without RANK or SPMD, each host of a pod takes itself for the whole job.
    if dist.is_initialized() and dist.get_world_size() == 1 and xr.process_count() > 1:
        raise RuntimeError(
            f"SPMD has {xr.process_count()} processes, but each has already made a process group "
            f"of its own, with one rank. {_SPMD_FIRST}"
        )
