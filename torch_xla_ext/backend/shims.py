"""Changes the few functions of torch that a ProcessGroup cannot reach, for xlax groups.

Other groups act as before, but for one call that would give a wrong result in silence.
"""

import datetime
import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch.distributed as dist
import torch_xla.runtime as xr
from torch.distributed.device_mesh import DeviceMesh

from torch_xla_ext._compat import c10d, xla
from torch_xla_ext._redirect import redirect
from torch_xla_ext.backend import functional, object_calls, spmd
from torch_xla_ext.backend.group import ProcessGroupXlax


def _for_xlax_groups(function: Callable[..., Any], ours: Callable[..., Any]) -> None:
    """`ours` gets all of the function's arguments by name, with the group filled in."""
    parameters = inspect.signature(function).parameters
    defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}

    def choose(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(parameters, args, strict=False))
        arguments = defaults | given | kwargs
        group = arguments["group"] = arguments["group"] or dist.group.WORLD
        fits = len(given) == len(args) and arguments.keys() == parameters.keys()
        if fits and given.keys().isdisjoint(kwargs) and isinstance(group, ProcessGroupXlax):
            return ours(**arguments)
        return original(*args, **kwargs)

    redirect(function, choose)


def _monitored_barrier(group: ProcessGroupXlax, timeout: Any, wait_all_ranks: bool) -> None:
    if isinstance(timeout, int | float):
        timeout = datetime.timedelta(seconds=timeout)
    group.monitored_barrier(timeout, wait_all_ranks)


def _set_timeout(timeout: datetime.timedelta, group: ProcessGroupXlax) -> None:
    group.set_timeout(timeout)


def _refuse_xla_tensors(call: str) -> NoReturn:
    """A C++ backend is handed CPU copies of XLA tensors, and its results would be dropped."""
    raise ValueError(
        f"{call} expected CPU tensors, got XLA tensors, which this group's backend would leave "
        'unchanged. Use a group of the "xlax" backend, or pass .cpu() and copy the result back.'
    )


def _new_group(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """torch_xla's version drops three arguments, so leave it only the groups of its own backend."""
    backend = (args[2] if len(args) > 2 else kwargs.get("backend")) or dist.get_backend()
    return (original if backend == "xla" else c10d.new_group)(*args, **kwargs)


def _init_mesh(original: Callable[..., None], mesh: Any, /, *args: Any, **kwargs: Any) -> None:
    original(mesh, *args, **kwargs)
    # torch takes every "xla" mesh for an SPMD one, which needs no groups.
    if (
        mesh.device_type == "xla"
        and isinstance(dist.group.WORLD, ProcessGroupXlax)
        and not xr.is_spmd()
    ):
        c10d.complete_mesh(mesh, kwargs)


@functools.cache
def install() -> None:
    for name in (
        "all_gather_object",
        "gather_object",
        "broadcast_object_list",
        "scatter_object_list",
    ):
        _for_xlax_groups(getattr(dist, name), getattr(object_calls, name))
    _for_xlax_groups(dist.monitored_barrier, _monitored_barrier)
    _for_xlax_groups(c10d.set_group_timeout, _set_timeout)
    c10d.intercept_xla_writes(_refuse_xla_tensors)
    redirect(xla.four_argument_new_group, _new_group)
    redirect(DeviceMesh.__init__, _init_mesh)
    c10d.let_zero_load_xla_state()
    functional.install()
    spmd.install()
