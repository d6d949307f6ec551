"""Tells the scheduler what else happens in a step: `xm` collectives, and its end."""

from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend.in_flight import in_flight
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


@patch(
    "torch_xla:_XLAC._xla_step_marker",
    When.FIRST_USE,
    "Notes that the fused collectives are now in flight",
    how=rebind,
)
@opaque
def _end_step(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    with scheduler.launching:
        token = scheduler.pending_token()
        original(*args, **kwargs)
    scheduler.note_launch(token)
    scheduler.end_step()
    in_flight.count_step()
