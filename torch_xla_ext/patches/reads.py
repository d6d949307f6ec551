"""Before a read, launches the collectives that it depends on, and waits for those in flight."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend.in_flight import in_flight
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.patches import local_rank
from torch_xla_ext.patching.kernels import first_kernel
from torch_xla_ext.patching.registry import When, install, patch, rebind
from torch_xla_ext.patching.switch import Switch
from torch_xla_ext.schedule.scheduler import scheduler

_Original = Callable[..., Any]
_TO_COPY = "torch:ops.aten._to_copy.default"
_FIRST = When.FIRST_COLLECTIVE
_WHY = (
    "Before a read, launches the fused collectives that it needs, so that they run once, and waits "
    "for those in flight, so that a lost rank is named"
)
_WHILE_NEEDED = f"{_WHY}. It is taken out again while none is pending or in flight"

_copies = Switch(
    lambda: not (scheduler.has_collectives() or in_flight.loss) and in_flight.is_empty()
)


def _watch_first_reads() -> None:
    local_rank.kernels.off()  # Ours must hand over to torch_xla's kernels, which stay.
    install(_FIRST)
    local_rank.switch_on_if_named()
    scheduler.on_trace = in_flight.watch_reads = _copies.on
    _copies.on()


scheduler.on_trace = in_flight.watch_reads = _watch_first_reads


def _read(tensors: Any, read: Callable[..., Any], *args: Any) -> Any:
    scheduler.before_read(tensors)
    in_flight.wait()
    try:
        return read(*args)
    except RuntimeError as error:
        if loss := in_flight.loss:
            raise CollectiveError(str(loss), loss.culprits) from error
        raise


def _as_tensor(value: Any) -> torch.Tensor:
    """The dispatcher hands a kernel in Python a number in place of a wrapped scalar."""
    if isinstance(value, torch.Tensor):
        return value
    wide = {float: torch.float64, complex: torch.complex128}.get(type(value))
    return torch.tensor(value, dtype=wide, device="cpu")


@patch(_TO_COPY, When.FIRST_USE, local_rank.WHY, "self dtype", how=local_rank.beyond_rank_0)
@patch(_TO_COPY, _FIRST, _WHILE_NEEDED, "self dtype", how=_copies.xla_kernel)
def _to_copy(previous: _Original, tensor: Any, **options: Any) -> Any:
    device = options.get("device")
    if device and device.type == "cpu" and isinstance(tensor, torch.Tensor) and xla.holds(tensor):
        # `previous` would be entered with the GIL, which torch_xla then drops and, if the
        # tensor's program has failed, never takes back. That aborts the process.
        host = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        _read([tensor], torch.ops.aten._copy_from, tensor, host)
        layout = options.get("memory_format") or torch.preserve_format
        return host.to(options.get("dtype") or host.dtype, memory_format=layout)
    return previous(_as_tensor(tensor), **local_rank.on_own_device(options))


@patch("torch:ops.aten.copy_.default", _FIRST, _WHILE_NEEDED, "self src", how=_copies.xla_kernel)
def _copy(previous: _Original, target: Any, source: Any, *args: Any) -> Any:
    if target.is_cpu and isinstance(source, torch.Tensor) and xla.holds(source):
        return target.copy_(_to_copy(previous, source, device=target.device))
    return previous(target, _as_tensor(source), *args)


# An operator with no XLA kernel copies its inputs with `_to_cpu`. `item()` and `bool()` do too.
@patch("torch:ops.aten._to_cpu.default", _FIRST, _WHY, "tensors", how=first_kernel)
@patch("torch_xla:_XLAC._xla_get_cpu_tensors", _FIRST, _WHY, how=rebind)
@opaque
def _download(original: _Original, tensors: Any) -> Any:
    if any(tensor is not None and xla.holds(tensor) for tensor in tensors):
        return _read(tensors, original, tensors)
    return original(tensors)


@patch("torch_xla:_XLAC._xla_sync_multi", _FIRST, _WHY, how=rebind)  # As in `xm.save`.
@opaque
def _sync_some(original: _Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(xla.is_pending, tensors)):
        scheduler.flush_collectives()
    return original(tensors, *args, **kwargs)


@patch(
    "torch_xla:_XLAC._xla_wait_device_ops",
    _FIRST,
    "Notes that the collectives in flight have ended",
    how=rebind,
)
@opaque
def _wait_for_device(original: _Original, devices: Any) -> None:
    original(devices)
    in_flight.merge_ended()


@patch(
    "torch_xla:_XLAC._run_cached_graph",
    _FIRST,
    "Keeps a `torch.compile` graph from overtaking the collectives that are pending",
    how=rebind,
)
@opaque
def _replay(original: _Original, *args: Any) -> Any:
    scheduler.flush_collectives()
    return original(*args)


def _record(original: _Original, *args: Any, **kwargs: Any) -> Any:
    if not scheduler.recording:
        scheduler.flush_collectives()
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
