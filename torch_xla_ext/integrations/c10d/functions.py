"""The functions of torch.distributed that a ProcessGroup cannot reach."""

import datetime
import inspect
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from torch_xla_ext._compat import c10d, torch_2_8
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend import object_ops
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import Original, patch


def for_xlax_groups(name: str, why: str, ours: Callable[..., Any], **more: Any) -> None:
    """`ours` has the parameters of torch's function, and gets all of them, the group filled in."""
    parameters = inspect.signature(getattr(dist.distributed_c10d, name)).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    expected = " ".join(inspect.signature(ours).parameters)

    @patch(f"torch.distributed.distributed_c10d:{name}", when.FIRST_GROUP, why, expected, **more)
    @opaque
    def choose(original: Original, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False))
        arguments = defaults | given | kwargs
        group = arguments["group"] = arguments["group"] or dist.group.WORLD
        fits = len(given) == len(args) and arguments.keys() == parameters.keys()
        if fits and given.keys().isdisjoint(kwargs) and isinstance(group, ProcessGroupXlax):
            return ours(**arguments)
        return original(*args, **kwargs)


def _monitored_barrier(group: ProcessGroupXlax, timeout: Any, wait_all_ranks: bool) -> None:
    if isinstance(timeout, int | float):
        timeout = datetime.timedelta(seconds=timeout)
    group.monitored_barrier(timeout, wait_all_ranks)


def _set_timeout(timeout: datetime.timedelta, group: ProcessGroupXlax) -> None:
    group.set_timeout(timeout)


for _call in object_ops.CALLS:
    for_xlax_groups(_call.__name__, "Sends objects as uint8 frames of a few fixed sizes", _call)
for_xlax_groups("monitored_barrier", "torch allows it only on Gloo", _monitored_barrier)
for_xlax_groups("_set_pg_timeout", "torch knows only its own backends' timeouts", _set_timeout)


@patch(
    "torch_xla.distributed.xla_backend:new_xla_process_group",
    when.FIRST_GROUP,
    "torch_xla's `new_group` drops three arguments, so it keeps only the groups of its own backend",
    "ranks timeout backend",
)
def _new_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    backend = (args[2] if len(args) > 2 else kwargs.get("backend")) or dist.get_backend()
    return (original if backend == "xla" else c10d.new_group)(*args, **kwargs)


@patch(
    "torch.distributed.distributed_c10d:barrier",
    when.FIRST_GROUP,
    "`torch.compile` leaves it out of its graph without a warning about torch's own code",
    needed=not torch_2_8.INSTALLED,  # There xlax has a barrier of its own.
)
@opaque
def _barrier(original: Original, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **kwargs)
