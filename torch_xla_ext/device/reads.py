"""Before a read, launches the collectives that it depends on, and waits for those in flight."""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_xla_ext._compat import _executor, autograd, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.errors import CollectiveError, afresh
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.schedule.scheduler import NODE_PREFIX

READS_FIRST = "Raises before it changes or deletes a file, if a lost rank has cost it a tensor"


class _Reading(threading.local):
    is_checked = False  # Whether the tensors of this thread's read are known to be readable.


_reading = _Reading()


@functools.cache
def watch() -> None:
    """From now on torch_xla's executor reports every read, whatever function makes it."""
    _executor.watch_reads(NODE_PREFIX, _before_read)


@opaque
def _before_read(needs_collective: bool) -> None:
    rank = current_rank()
    rank.before_read(needs_collective)
    if not _reading.is_checked:
        rank.failures.require_free_device()


def checked(tensors: Sequence[torch.Tensor], read: Callable[..., Any], *args: Any) -> Any:
    """`read(*args)`, which reads these tensors. If it fails, the error names a lost rank."""
    rank = current_rank()
    rank.before_reading(tensors)
    _reading.is_checked = True
    try:
        return read(*args)
    except (CollectiveError, torch.OutOfMemoryError):
        raise
    except RuntimeError as error:
        if loss := rank.in_flight.loss:
            raise afresh(loss) from error
        raise
    finally:
        _reading.is_checked = False


def require_readable(state: Any) -> None:
    """For a writer of several files, which reads each file's tensors only when it comes to them."""
    tensors = [autograd.local(x) for x in tree_leaves(state) if isinstance(x, torch.Tensor)]
    if not (tensors := [x for x in tensors if xla.holds(x)]):
        return
    rank = current_rank()
    rank.before_reading(tensors)
    rank.failures.raise_unreported(settle=True)
    if rank.in_flight.loss or _executor.has_dropped():
        for tensor in tensors:
            tensor.detach().cpu()


@patch(
    "torch_xla:_XLAC._xla_sync_multi",  # As in `xm.save`.
    when.FIRST_GROUP,
    "Launches the fused collectives together with the rest of their graph, so that they run once",
    "tensors",
    how=rebind,
)
@opaque
def _sync_some(original: Callable[..., Any], tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if any(map(xla.is_pending, tensors)):
        current_rank().scheduler.flush_collectives()
    return original(tensors, *args, **kwargs)
