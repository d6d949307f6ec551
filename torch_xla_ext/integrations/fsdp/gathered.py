"""Frees a gathered parameter, and fills it again, as FSDP does by resizing its storage on a GPU.

On XLA each view has a buffer of its own. Autograd saves views, such as a Linear's transposed
weight, and they would keep the whole model on every rank until the backward pass. So the views are
noted as they are saved, and are freed and filled with their parameter.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext.schedule.rank import Rank, current_rank

_by_storage: "weakref.WeakValueDictionary[int, Gathered]" = weakref.WeakValueDictionary()


def _empty_tensors(_rank: Rank) -> Callable[[torch.dtype], torch.Tensor]:
    return functools.cache(lambda dtype: xla.upload(torch.empty(0, dtype=dtype, device="cpu")))


class Gathered:
    """`base` must be no view. While it is freed, it and its views have no elements."""

    def __init__(self, base: torch.Tensor) -> None:
        self.base = base
        self._views: list[weakref.ref[torch.Tensor]] = []
        _by_storage[autograd.storage_id(base)] = self

    def add_view(self, view: torch.Tensor) -> None:
        self._views.append(weakref.ref(view))

    def _synced(self) -> list[torch.Tensor]:
        """The base and its live views, each up to date."""
        views = [view for each in self._views if (view := each()) is not None]
        self._views = [*map(weakref.ref, views)]
        for tensor in (tensors := [self.base, *views]):
            autograd.sync_view(tensor)
        return tensors

    def free(self) -> None:
        empty = current_rank().part(_empty_tensors)
        for tensor in self._synced():  # A stale view would later be made from an empty base.
            xla.replace_value(tensor, empty(tensor.dtype))

    def fill(self, value: torch.Tensor) -> None:
        xla.replace_value(self.base, value)
        autograd.commit_to_views(self.base)
        self._synced()


def _pack(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    saved = tensor.detach()
    local = autograd.local(saved)
    is_plain = type(local) is torch.Tensor and xla.holds(local)
    if is_plain and (gathered := _by_storage.get(autograd.storage_id(local))):
        gathered.add_view(local)
    return saved, autograd.version(saved)


def _unpack(packed: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Autograd leaves this check to the hooks."""
    saved, version = packed
    if autograd.version(saved) != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {saved.dtype} tensor of shape {list(saved.shape)} is at version "
            f"{autograd.version(saved)}; expected version {version} instead."
        )
    return saved


class ViewWatch:
    """Sees what autograd saves during a module's forward pass.

    If that pass raises, the hooks stay until the module's next one. They change no value.
    """

    def __init__(self, _rank: Rank) -> None:
        self._owner: Any = None

    def start(self, owner: object) -> None:
        # Hooks that are there already, as in activation checkpointing, decide what is saved.
        if autograd.saving_hooks() is None:
            autograd.push_saving_hooks(_pack, _unpack)
            self._owner = weakref.ref(owner)
        elif self._owner and self._owner() is None:
            self._owner = weakref.ref(owner)

    def stop(self, owner: object) -> None:
        is_owner = self._owner and self._owner() is owner
        if is_owner and autograd.saving_hooks() == (_pack, _unpack):
            autograd.pop_saving_hooks()
            self._owner = None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A view that is saved in here keeps its buffer, which costs only memory."""
        if is_watching := autograd.saving_hooks() == (_pack, _unpack):
            autograd.pop_saving_hooks()
        try:
            yield
        finally:
            if is_watching:
                autograd.push_saving_hooks(_pack, _unpack)
