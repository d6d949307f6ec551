"""Makes a prepared DataLoader behave as it does on other devices, and still prefetch.

accelerate runs its own loader inside torch_xla's prefetch thread. There `end_of_dataloader`
describes a batch that the script has not reached, and no collective can run. So the two change
places: accelerate's loader runs on the script's thread, and draws on a prefetched DataLoader.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla
from accelerate import DistributedType, PartialState
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard, MpDeviceLoaderWrapper
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext._compat import accelerate as compat
from torch_xla_ext.accelerate import batches
from torch_xla_ext.accelerate.patching import Patch
from torch_xla_ext.accelerate.prefetch import Prefetcher

_Original = Callable[..., Any]
_END = object()


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _prepare_for_accelerator(
    original: _Original,
    self: Any,
    data_loader: Any,
    device_placement: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    # On XLA accelerate turns placement off, which rules out dispatching.
    if device_placement is None and (self.dispatch_batches or self.num_processes > 1):
        device_placement = self.device_placement
    return original(self, data_loader, device_placement, *args, **kwargs)


def _prepare(
    original: _Original,
    dataloader: Any,
    device: torch.device | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    state = PartialState()
    # The XLA branch would overwrite the user's shuffle generator. The state is thread-local.
    with _replaced(state, "distributed_type", DistributedType.MULTI_CPU):
        prepared = original(dataloader, None, *args, **kwargs)
    return MpDeviceLoaderWrapper(prepared, device or state.device)


def _wrap(original: _Original, self: Any, dataloader: Any, device: torch.device) -> None:
    MpDeviceLoader.__init__(self, dataloader, device)
    self.device = device


def _iterate(original: _Original, self: Any) -> Iterator[Any]:
    inner, sharding = self.dataloader, compat.input_sharding(self)

    def upload(batch: Any) -> Any:
        if isinstance(inner, DataLoaderDispatcher):  # It joins batches on the host first.
            return batch
        return batches.upload(batch, self.device, sharding)

    # Persistent workers have one iterator for all passes, which an unfinished one must let go of.
    if inner.persistent_workers and (unfinished := vars(self).get("_prefetcher")):
        unfinished.close()
    # Each rank keeps a slice of such a stream, so all must see one order, whenever it shuffles.
    sliced = isinstance(inner.dataset, IterableDatasetShard) and inner.num_workers == 0
    prefetcher = self._prefetcher = Prefetcher(inner.base_dataloader, upload, threaded=not sliced)
    steps, started = iter(inner), False
    try:
        while True:
            torch_xla.sync()
            with _replaced(inner, "base_dataloader", prefetcher):
                batch = next(steps, _END)
            if batch is _END:
                break
            if not started:  # Make `active_dataloader` the object that the script holds.
                inner.gradient_state._add_dataloader(self)
                started = True
            yield batch
        inner.gradient_state._remove_dataloader(self)
    finally:
        prefetcher.close()
        if vars(self).get("_prefetcher") is prefetcher:
            del self._prefetcher


def _forward(self: Any, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
    return getattr(self.dataloader, name)


def forward_attributes() -> None:
    """Give the wrapper `dataset`, `state_dict` and the rest, which `save_state` needs."""
    MpDeviceLoaderWrapper.__getattr__ = _forward


_MODULE = "accelerate.data_loader"
PATCHES = (
    Patch(
        "accelerate.accelerator:Accelerator.prepare_data_loader",
        _prepare_for_accelerator,
        "self data_loader device_placement",
        "XLA device_placement dispatch_batches prepare_data_loader",
    ),
    Patch(
        f"{_MODULE}:prepare_data_loader",
        _prepare,
        "dataloader device",
        "PartialState XLA MpDeviceLoaderWrapper DataLoaderShard DataLoaderDispatcher",
    ),
    Patch(
        f"{_MODULE}:MpDeviceLoaderWrapper.__init__", _wrap, "self dataloader device", "rng_types"
    ),
    Patch(f"{_MODULE}:MpDeviceLoaderWrapper.__iter__", _iterate, "self", "synchronize_rng_states"),
    # These stay as they are, but `_iterate` relies on their form.
    Patch(f"{_MODULE}:DataLoaderShard.__iter__", None, "self", "base_dataloader end_of_dataloader"),
    Patch(f"{_MODULE}:DataLoaderDispatcher.__iter__", None, "self", "base_dataloader broadcast"),
    Patch("accelerate.state:GradientState._add_dataloader", None, "self dataloader", ""),
    Patch("accelerate.state:GradientState._remove_dataloader", None, "self dataloader", ""),
)
