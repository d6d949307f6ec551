"""Before a read, launches the collectives that it depends on, and waits for those in flight."""

import functools
from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat import xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend.in_flight import in_flight
from torch_xla_ext.device import _executor, copies
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.patches import local_rank
from torch_xla_ext.patching.registry import When, install, patch, rebind
from torch_xla_ext.schedule.scheduler import NODE_PREFIX, scheduler

_Original = Callable[..., Any]
_FIRST = When.FIRST_COLLECTIVE
_WHY = "Launches the fused collectives together with the rest of their graph, so that they run once"


@functools.cache
def _watch_reads() -> None:
    local_rank.switch_off_unless_named()
    install(_FIRST)
    _executor.watch_reads(NODE_PREFIX, _before_read)
    copies.reads.run = _read  # type: ignore[method-assign]


scheduler.on_trace = in_flight.watch_reads = _watch_reads


@opaque
def _before_read(needs_collective: bool) -> None:
    """torch_xla's executor calls this whenever it is about to read one tensor."""
    if needs_collective:
        scheduler.flush_for_read()
    in_flight.wait()


def _read(tensors: Any, read: Callable[..., Any], *args: Any) -> Any:
    """`tensors` are those that the executor will read together, without calling back."""
    if tensors:
        _before_read(scheduler.needs_collective(tensors))
    try:
        return read(*args)
    except CollectiveError:
        raise
    except RuntimeError as error:
        if loss := in_flight.loss:
            raise CollectiveError(str(loss), loss.culprits) from error
        raise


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
