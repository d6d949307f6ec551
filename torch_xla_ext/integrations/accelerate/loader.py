"""Makes a prepared DataLoader behave as it does on other devices, and still prefetch.

accelerate runs its own loader inside torch_xla's prefetch thread. There `end_of_dataloader`
describes a batch that the script has not reached, and no collective can run. So the two change
places: accelerate's loader runs on the script's thread, and draws on a prefetched DataLoader.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from accelerate import DistributedType, PartialState
from accelerate.data_loader import DataLoaderDispatcher, IterableDatasetShard, MpDeviceLoaderWrapper
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.patching.installers import add_getattr, replaced
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.utils import trees
from torch_xla_ext.utils.prefetched_loader import PrefetchedLoader

_Original = Callable[..., Any]
_END = object()
_MODULE = "accelerate.data_loader"
_PREPARE = f"{_MODULE}:prepare_data_loader"
_RELIED_ON = "Not changed, only checked: the prepared loader relies on its form"


@patch(
    "accelerate.accelerator:Accelerator.prepare_data_loader",
    when.ACCELERATE,
    "Keeps device placement on, which `dispatch_batches` needs",
    "self data_loader device_placement",
    "XLA device_placement dispatch_batches prepare_data_loader",
)
def _prepare_for_accelerator(
    original: _Original,
    self: Any,
    data_loader: Any,
    device_placement: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if device_placement is None and (self.dispatch_batches or self.num_processes > 1):
        device_placement = self.device_placement
    return original(self, data_loader, device_placement, *args, **kwargs)


@patch(
    _PREPARE,
    when.ACCELERATE,
    "Shards the loader as on other devices",
    "dataloader device",
    "PartialState XLA MpDeviceLoaderWrapper DataLoaderShard DataLoaderDispatcher",
)
def _prepare(
    original: _Original,
    dataloader: Any,
    device: torch.device | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    state = PartialState()
    # The XLA branch would overwrite the user's shuffle generator. The state is thread-local.
    with replaced(state, "distributed_type", DistributedType.MULTI_CPU):
        prepared = original(dataloader, None, *args, **kwargs)
    return MpDeviceLoaderWrapper(prepared, device or state.device)


@patch(
    f"{_MODULE}:MpDeviceLoaderWrapper.__init__",
    when.ACCELERATE,
    "Leaves the random generators to accelerate's own loader",
    "self dataloader device",
    "rng_types",
    feature=_PREPARE,
)
def _wrap(original: _Original, self: Any, dataloader: Any, device: torch.device) -> None:
    MpDeviceLoader.__init__(self, dataloader, device)
    self.device = device


@patch(
    f"{_MODULE}:MpDeviceLoaderWrapper.__iter__",
    when.ACCELERATE,
    "Prefetches beneath accelerate's loader, so that it knows which batch is the last",
    "self",
    "synchronize_rng_states",
    feature=_PREPARE,
)
def _iterate(original: _Original, self: Any) -> Iterator[Any]:
    inner, sharding = self.dataloader, xla.input_sharding(self)
    send = functools.partial(
        xm.send_cpu_data_to_device, device=self.device, input_sharding=sharding
    )

    def upload(batch: Any) -> Any:
        if isinstance(inner, DataLoaderDispatcher):  # It joins batches on the host first.
            return batch
        return trees.upload(batch, send)

    # Persistent workers have one iterator for all passes, which an unfinished one must let go of.
    if inner.persistent_workers and (unfinished := vars(self).get("_prefetcher")):
        unfinished.close()
    # Each rank keeps a slice of such a stream, so all must see one order, whenever it shuffles.
    sliced = isinstance(inner.dataset, IterableDatasetShard) and inner.num_workers == 0
    prefetcher = self._prefetcher = PrefetchedLoader(
        inner.base_dataloader, upload, threaded=not sliced
    )
    steps, started = iter(inner), False
    try:
        while True:
            torch_xla.sync()
            with replaced(inner, "base_dataloader", prefetcher):
                batch = next(steps, _END)
            if batch is _END:
                break
            if not started:  # Make `active_dataloader` the object that the script holds.
                inner.gradient_state._add_dataloader(self)
                started = True
            yield trees.move_rest(batch, self.device)
        inner.gradient_state._remove_dataloader(self)
    finally:
        prefetcher.close()
        if vars(self).get("_prefetcher") is prefetcher:
            del self._prefetcher


@patch(
    f"{_MODULE}:MpDeviceLoaderWrapper",
    when.ACCELERATE,
    "Gives it `dataset`, `state_dict` and the rest, which `save_state` needs",
    how=add_getattr,
    feature=_PREPARE,
)
def _forward(self: Any, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
    return getattr(self.dataloader, name)


for _name in ("DataLoaderShard", "DataLoaderDispatcher"):
    patch(
        f"{_MODULE}:{_name}.__iter__",
        when.ACCELERATE,
        _RELIED_ON,
        "self",
        "base_dataloader end_of_dataloader",
        feature=_PREPARE,
    )
for _name in ("_add_dataloader", "_remove_dataloader"):
    patch(
        f"accelerate.state:GradientState.{_name}",
        when.ACCELERATE,
        _RELIED_ON,
        "self dataloader",
        feature=_PREPARE,
    )
