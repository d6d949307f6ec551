"""Makes an SPMD checkpoint hold every shard."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch_xla_ext.patching.registry import When, patch


@patch(
    "torch_xla.experimental.distributed_checkpoint.planners:SPMDSavePlanner.create_global_plan",
    When.IMPORT_TORCH_XLA,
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
