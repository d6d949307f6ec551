"""Tells the scheduler of the `xm` collectives in a step."""

from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.patching.registry import When, patch, rebind
from torch_xla_ext.schedule.scheduler import scheduler

_WHY = "Keeps `xm` collectives, which pin their layouts, out of a program that holds xlax's"


@opaque
def _collective(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    scheduler.before_xm_collective()
    return original(*args, **kwargs)


for _name in [
    "all_reduce",
    "all_reduce_inplace",
    "all_to_all",
    "collective_permute",
    *(
        f"{call}{form}"
        for call in ("all_gather", "reduce_scatter")
        for form in ("", "_out", "_coalesced", "_coalesced_out")
    ),
]:
    patch(f"torch_xla:_XLAC._xla_{_name}", When.FIRST_GROUP, _WHY, how=rebind)(_collective)
