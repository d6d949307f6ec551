"""Tells the scheduler before torch_xla launches a part of the pending graph, or a compiled one."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext.patches.kernels import first_kernel, xla_kernel
from torch_xla_ext.patches.registry import When, install, patch, rebind
from torch_xla_ext.schedule.scheduler import scheduler

_Original = Callable[..., Any]
_WHY = "A read that depends on a fused collective first launches the whole graph, so it runs once"

scheduler.on_first_trace = lambda: install(When.FIRST_FUSED)


def _as_tensor(value: Any) -> torch.Tensor:
    """The dispatcher hands a kernel in Python a number in place of a wrapped scalar."""
    if isinstance(value, torch.Tensor):
        return value
    wide = {float: torch.float64, complex: torch.complex128}.get(type(value))
    return torch.tensor(value, dtype=wide, device="cpu")


@patch("torch:ops.aten._to_copy.default", When.FIRST_FUSED, _WHY, "self dtype", how=xla_kernel)
def _to_copy(previous: _Original, tensor: Any, **options: Any) -> Any:
    if (device := options.get("device")) and device.type == "cpu":
        scheduler.before_read([tensor])
        if isinstance(tensor, torch.Tensor) and xla.holds(tensor):
            # `previous` would be entered with the GIL, which torch_xla then drops and, if the
            # tensor's program has failed, never takes back. That aborts the process.
            host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            torch.ops.aten._copy_from(tensor, host)
            layout = options.get("memory_format") or torch.preserve_format
            return host.to(options.get("dtype") or host.dtype, memory_format=layout)
    return previous(_as_tensor(tensor), **options)


@patch("torch:ops.aten.copy_.default", When.FIRST_FUSED, _WHY, "self src", how=xla_kernel)
def _copy(previous: _Original, target: Any, source: Any, *args: Any) -> Any:
    if target.is_cpu and isinstance(source, torch.Tensor) and xla.holds(source):
        return target.copy_(_to_copy(previous, source, device=target.device))
    return previous(target, _as_tensor(source), *args)


# An operator with no XLA kernel copies its inputs with `_to_cpu`. `item()` and `bool()` do too.
@patch("torch:ops.aten._to_cpu.default", When.FIRST_FUSED, _WHY, "tensors", how=first_kernel)
@patch("torch_xla:_XLAC._xla_get_cpu_tensors", When.FIRST_FUSED, _WHY, how=rebind)
def _download(original: _Original, tensors: Any) -> Any:
    scheduler.before_read(tensors)
    return original(tensors)


@patch("torch_xla:_XLAC._xla_sync_multi", When.FIRST_FUSED, _WHY, how=rebind)  # As in `xm.save`.
def _sync_some(original: _Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(xla.is_pending, tensors)):
        scheduler.flush_collectives()
    return original(tensors, *args, **kwargs)


@patch(
    "torch_xla:_XLAC._run_cached_graph",
    When.FIRST_FUSED,
    "Keeps a `torch.compile` graph from overtaking the collectives that are pending",
    how=rebind,
)
def _replay(original: _Original, *args: Any) -> Any:
    scheduler.flush_collectives()
    return original(*args)


def _record(original: _Original, *args: Any, **kwargs: Any) -> Any:
    before, scheduler.recording = scheduler.recording, True
    try:
        return original(*args, **kwargs)
    finally:
        scheduler.recording = before


for _name in ("extract_compiled_graph", "extract_graph_helper"):
    patch(
        f"torch_xla._dynamo.dynamo_bridge:{_name}",
        When.FIRST_GROUP,
        "Notes that `torch.compile` will replay the collectives that it is tracing",
        "xla_model",
        on_import=True,
    )(_record)
