"""The functions of torch.distributed that a ProcessGroup cannot reach."""

import datetime
import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend import object_ops
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.patches.registration import C10D
from torch_xla_ext.patching.registry import When, patch, redirect_on_torch_2_8

_Original = Callable[..., Any]


def _for_xlax_groups(name: str, why: str, ours: Callable[..., Any], **more: Any) -> None:
    """`ours` has the parameters of torch's function, and gets all of them, the group filled in."""
    parameters = inspect.signature(getattr(dist.distributed_c10d, name)).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    expected = " ".join(inspect.signature(ours).parameters)

    @patch(f"{C10D}:{name}", When.FIRST_GROUP, why, expected, **more)
    @opaque
    def choose(original: _Original, *args: Any, **kwargs: Any) -> Any:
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


def _barrier(group: ProcessGroupXlax, async_op: bool, device_ids: Any) -> Any:
    work = group.barrier(c10d.options(c10d.bindings.BarrierOptions, asyncOp=async_op))
    if async_op:
        return work
    work.wait()


def _set_timeout(timeout: datetime.timedelta, group: ProcessGroupXlax) -> None:
    group.set_timeout(timeout)


for _call in object_ops.CALLS:
    _for_xlax_groups(_call.__name__, "Sends objects as uint8 frames of a few fixed sizes", _call)
_for_xlax_groups("monitored_barrier", "torch allows it only on Gloo", _monitored_barrier)
_for_xlax_groups(
    "barrier",
    "Only on torch 2.8, where it raises once `mark_sharding` has loaded torchax",
    _barrier,
    how=redirect_on_torch_2_8,
)
_for_xlax_groups("_set_pg_timeout", "torch knows only its own backends' timeouts", _set_timeout)


@patch(
    "torch_xla.distributed.xla_backend:new_xla_process_group",
    When.FIRST_GROUP,
    "torch_xla's `new_group` drops three arguments, so it keeps only the groups of its own backend",
    "ranks timeout backend",
)
def _new_group(original: _Original, *args: Any, **kwargs: Any) -> Any:
    backend = (args[2] if len(args) > 2 else kwargs.get("backend")) or dist.get_backend()
    return (original if backend == "xla" else c10d.new_group)(*args, **kwargs)


@patch(
    "torch.nn.parallel.distributed:DistributedDataParallel._ddp_init_helper",
    When.FIRST_GROUP,
    "Refuses XLA parameters without functionalization, where DDP would train to other weights",
    "self parameters",
    "process_group",
)
def _start_ddp(original: _Original, ddp: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = isinstance(ddp.process_group, ProcessGroupXlax) and any(map(xla.holds, parameters))
    if is_ours and not xla.functionalizes():
        raise RuntimeError(
            "DistributedDataParallel keeps gradients in views of its buckets, and with "
            "XLA_DISABLE_FUNCTIONALIZATION set, each sync() cuts a view off from its base. Unset "
            "the variable, or average the gradients yourself with dist.all_reduce."
        )
    return original(ddp, parameters, *args, **kwargs)


@patch(
    "torch.distributed.optim.zero_redundancy_optimizer:_broadcast_object",
    When.FIRST_GROUP,
    'ZeRO loads its peers\' state with `map_location="xla"`, which torch lacks',
    "obj src_rank group device",
    "load",
    on_import=True,
)
def _broadcast_state(
    original: _Original, obj: Any, src_rank: int, group: Any = None, device: Any = "cpu"
) -> Any:
    """An XLA tensor is saved as CPU storage and a device, so it comes back on XLA all the same."""
    on_xla = torch.device(device).type == "xla"
    if on_xla and isinstance(group or dist.group.WORLD, ProcessGroupXlax):
        device = "cpu"
    return original(obj, src_rank, group, torch.device(device))
