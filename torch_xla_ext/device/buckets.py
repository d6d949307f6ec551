"""Keeps DDP's views of its buckets from holding copies that nothing reads.

On XLA each view has a buffer of its own, which every launch fills. The result of `as_strided` also
keeps the value of the base that it was cut from. DDP writes each gradient through such a view, so a
launch would store the whole bucket once for each parameter.
"""

import contextvars
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from torch_xla_ext._compat import autograd
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import wrap
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import Rank, current_rank

_is_making_buckets = contextvars.ContextVar("is_making_buckets", default=False)


def _views_by_place(_rank: Rank) -> "weakref.WeakValueDictionary[Any, Tensor]":
    return weakref.WeakValueDictionary()


def as_strided(
    cut: Callable[..., Tensor],
    x: Tensor,
    size: Sequence[int],
    stride: Sequence[int],
    offset: int | None = None,
) -> Tensor:
    """`cut` makes an ordinary view, which any tensor but a bucket gets."""
    views, is_new = current_rank().part(_views_by_place), _is_making_buckets.get()
    if not ((is_new or views) and autograd.is_real(x) and autograd.is_functional(x)):
        return cut(x, size, stride, offset)
    place = autograd.storage_id(x), x.dtype, offset, *size, *stride
    if is_new:
        # The result of a further `view` keeps no base, unless autograd notes how it was made.
        with autograd.below_autograd():
            views[place] = view = cut(x, size, stride, offset).view(size)
        return view
    if x.requires_grad or (known := views.get(place)) is None:
        return cut(x, size, stride, offset)
    # After each reduction DDP cuts the same views again. Until used, these share the old buffers.
    autograd.own_from_python(known)
    with autograd.below_autograd():
        autograd.sync_view(known)
    return known.detach()


@opaque
def _make_buckets(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    before = _is_making_buckets.set(True)
    try:
        return original(*args, **kwargs)
    finally:
        _is_making_buckets.reset(before)


for _name in ("__init__", "_rebuild_buckets"):
    patch(
        f"torch.distributed:Reducer.{_name}",
        when.IMPORT_TORCH_XLA,
        "Keeps each view of a DDP bucket on XLA from holding a copy of the whole bucket",
        how=wrap,
    )(_make_buckets)
