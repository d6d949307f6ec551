"""Before a read, launches the collectives that it depends on, and waits for those in flight."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import _executor, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend.in_flight import in_flight
from torch_xla_ext.device import copies
from torch_xla_ext.errors import CollectiveError, afresh
from torch_xla_ext.patches import local_rank
from torch_xla_ext.patching.registry import When, install, patch, rebind
from torch_xla_ext.schedule.failures import failures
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


class _Reading(threading.local):
    is_checked = False  # Whether the tensors of this thread's read are known to be readable.


_reading = _Reading()


@opaque
def _before_read(needs_collective: bool) -> None:
    """torch_xla's executor calls this whenever it is about to read one tensor."""
    if needs_collective:
        scheduler.flush_for_read()
    in_flight.wait()
    if not _reading.is_checked:
        failures.require_free_device()


def _read(tensors: Any, read: Callable[..., Any], *args: Any) -> Any:
    if scheduler.needs_collective(tensors):
        scheduler.flush_for_read()
    in_flight.wait()
    failures.require_free_device(tensors)
    _reading.is_checked = True
    try:
        return read(*args)
    except (CollectiveError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        if loss := in_flight.loss:
            raise afresh(loss) from error
        raise
    finally:
        _reading.is_checked = False


@patch("torch_xla:_XLAC._xla_sync_multi", _FIRST, _WHY, how=rebind)  # As in `xm.save`.
@opaque
def _sync_some(original: _Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(xla.is_pending, tensors)):
        scheduler.flush_collectives()
    return original(tensors, *args, **kwargs)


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
