"""Makes `torch.accelerator` name the XLA device in an xlax job, by way of `torch.xla`."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import wrapt

from torch_xla_ext.device import module, startup, when
from torch_xla_ext.device.index import check_device
from torch_xla_ext.patching.installers import rebind, redirect, run_once
from torch_xla_ext.patching.registry import Original, patch

_Installer = Callable[[str, Any], None]


@functools.cache
def _is_wanted() -> bool:
    """A GPU stays the accelerator, and USE_TORCH_XLA=0 asks libraries to keep off the device."""
    is_turned_off = os.environ.get("USE_TORCH_XLA", "1").upper() not in ("1", "ON", "YES", "TRUE")
    return not (is_turned_off or torch.accelerator.device_count())


def _is_xla() -> bool:
    """A job whose default group is Gloo's is a CPU job, whatever other groups it has."""
    return not dist.is_initialized() or "xla" in dist.get_backend()


def _patch(target: str, why: str, parameters: str = "", how: _Installer = redirect) -> Any:
    def install(target: str, replacement: Any) -> None:
        if _is_wanted():
            how(target, replacement)

    return patch(target, when.XLAX_JOB, why, parameters, how=install)


def _instead(function: Original) -> Original:
    def choose(original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return (function if _is_xla() else original)(*args, **kwargs)

    return choose


def _xla(check: bool = False) -> torch.device:
    if "torch_xla" not in sys.modules:  # The caller may go on to make a tensor there.
        startup.prepare()
    return torch.device("xla")


for _name in ("_get_accelerator", "_accelerator_getAccelerator"):
    _patch(f"torch:_C.{_name}", "The accelerator is the XLA device", how=rebind)(_instead(_xla))


@_patch("torch:device", "A bare index, as in `.to(1)`, names an XLA device", how=run_once)
def _catch_up(_target: str = "") -> None:
    from torch_xla_ext._compat import _executor

    _executor.take_bare_indices(_is_xla())
    torch.get_device_module.cache_clear()


@_patch(
    "torch.distributed.distributed_c10d:_update_default_pg",
    "Gives torch its own accelerator back while the default group is Gloo's",
    "pg",
)
def _follow_default_group(original: Original, pg: Any) -> None:
    original(pg)
    _catch_up()


_CALLS: dict[str, Original] = {
    "current_device_index": module.current_device,
    "set_device_index": module.set_device,
    "device_index.__enter__": lambda context: check_device(context.idx),
    "device_index.__exit__": lambda *_: None,
    "current_stream": module.current_stream,
    "set_stream": module.set_stream,
    "synchronize": module.synchronize,
    "empty_cache": module.empty_cache,
    "memory_stats": module.memory_stats,
    "reset_peak_memory_stats": module.reset_peak_memory_stats,
    "reset_accumulated_memory_stats": lambda device=None: check_device(device),  # It has no totals.
}
for _name, _function in _CALLS.items():
    if hasattr(torch.accelerator, _name.partition(".")[0]):  # torch 2.8 has no memory figures.
        _patch(f"torch.accelerator:{_name}", "Acts as its counterpart in `torch.xla`")(
            _instead(_function)
        )


def _make(theirs: type, _instance: None, args: Any, kwargs: Any) -> Any:
    device = args[0] if args else kwargs.get("device")
    is_other = isinstance(device, str | torch.device) and torch.device(device).type != "xla"
    if is_other or "stream_id" in kwargs or len(args) > 1 or not _is_xla():
        return theirs(*args, **kwargs)
    check_device(device)
    kwargs.pop("device", None)
    return getattr(module, theirs.__name__)(**kwargs)


def _wrap_class(target: str, make: Original) -> None:
    """The proxy still serves as a base class, and in `isinstance`."""
    wrapt.wrap_function_wrapper("torch", target.removeprefix("torch:"), make)


for _name in ("Stream", "Event"):
    _patch(f"torch:{_name}", "Makes its counterpart in `torch.xla`", how=_wrap_class)(_make)


@_patch(
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__init__",
    "Ignores `pin_memory=True`, since XLA has no pinned memory",
    "self loader",
)
def _pin_nothing(original: Original, iterator: Any, loader: Any) -> None:
    original(iterator, loader)
    iterator._pin_memory = False
