"""Makes a prepared DataLoader behave as it does on other devices, and still prefetch.

accelerate runs its own loader inside torch_xla's prefetch thread. There `end_of_dataloader`
describes a batch that the script has not reached, and no collective can run. So the two change
places: accelerate's loader runs on the script's thread, and draws on a prefetched DataLoader.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from accelerate import DistributedType, PartialState
from accelerate.data_loader import (
    DataLoaderDispatcher,
    IterableDatasetShard,
    MpDeviceLoaderWrapper,
    get_sampler,
)
from torch.utils.data import DistributedSampler, SequentialSampler
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext._compat import xla
from torch_xla_ext.device import random
from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.prefetching import PrefetchedLoader
from torch_xla_ext.patching.installers import replaced
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.utils import trees

_END = object()
_MODULE = "accelerate.data_loader"
_PREPARE = f"{_MODULE}:prepare_data_loader"
_WHY = (
    "Sets `distributed_type` aside for the call, to get the loader of other devices. While that "
    "one yields a batch, its `base_dataloader` is a stand-in that loads ahead"
)
_RELIED_ON = "Not changed, only checked: the prepared loader relies on its form"


@patch(
    "accelerate.accelerator:Accelerator.prepare_data_loader",
    when.ACCELERATE,
    "Keeps device placement on, which `dispatch_batches` needs",
    "self data_loader device_placement",
    "XLA device_placement dispatch_batches prepare_data_loader",
)
def _prepare_for_accelerator(
    original: Original,
    self: Any,
    data_loader: Any,
    device_placement: bool | None = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if device_placement is None and (self.dispatch_batches or self.num_processes > 1):
        device_placement = self.device_placement
    return original(self, data_loader, device_placement, *args, **kwargs)


class _Loader(MpDeviceLoaderWrapper):
    """What a script gets. Trainer needs this base class under SPMD."""

    def __init__(self, dataloader: Any, device: torch.device) -> None:
        MpDeviceLoader.__init__(self, dataloader, device)  # The wrapper would take its generators.
        self.device = device

    def __getattr__(self, name: str) -> Any:
        """`dataset`, `state_dict` and the rest, which `save_state` needs."""
        if name.startswith("_"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.dataloader, name)

    def _upload(self, batch: Any) -> Any:
        if isinstance(self.dataloader, DataLoaderDispatcher):  # It joins batches on the host first.
            return batch
        where = {"device": self.device, "input_sharding": xla.input_sharding(self)}
        return trees.upload(batch, functools.partial(xm.send_cpu_data_to_device, **where))

    def __iter__(self) -> Iterator[Any]:
        inner = self.dataloader
        # Each rank keeps a slice of such a stream, so all must see one order, whenever it shuffles.
        sliced = isinstance(inner.dataset, IterableDatasetShard) and inner.num_workers == 0
        ahead = PrefetchedLoader(inner.base_dataloader, self._upload, threaded=not sliced)
        steps = current_rank().steps
        with contextlib.closing(iter(inner)) as batches:
            for position in itertools.count():
                torch_xla.sync()
                # No step may end among the batches that accelerate takes for one. That would draw
                # another seed at a pass's first batch, where a resumed run must not.
                with steps.held(), replaced(inner, "base_dataloader", ahead):
                    batch = next(batches, _END)
                if batch is _END:
                    break
                if position == 0:  # Make `active_dataloader` the object that the script holds.
                    inner.gradient_state._add_dataloader(self)
                yield trees.move_rest(batch, self.device)
        if position:
            inner.gradient_state._remove_dataloader(self)


def _as_off_xla() -> contextlib.AbstractContextManager[None]:
    """The XLA branches would overwrite the user's shuffle generator. The state is thread-local."""
    return replaced(PartialState(), "distributed_type", DistributedType.MULTI_CPU)


def _prepare_beside_siblings(prepare: Original, dataloader: Any, **settings: Any) -> Any:
    """Threads share the CPU's generators, so the order comes from the seed of the rank's device."""
    rank, sampler = current_rank(), get_sampler(dataloader)
    if "torch" in (settings.get("rng_types") or ()):
        rank.require_own_process('rng_types=["torch"]')
    if settings.get("data_seed") is None:
        settings["data_seed"] = random.initial_seed()
    for owner in (sampler, dataloader):  # The loader's own generator seeds its workers.
        if getattr(owner, "generator", False) is None:
            random.follower().before_use()
            owner.generator = torch.Generator().manual_seed(rank.seeds.draw())
    prepared = prepare(dataloader, **settings)
    has_one_order = isinstance(sampler, SequentialSampler | DistributedSampler | Sequence)
    if not (
        has_one_order or hasattr(sampler, "generator") or isinstance(prepared, DataLoaderDispatcher)
    ):
        rank.require_own_process(
            "Without dispatch_batches=True, preparing a stream or a sampler that has no `generator`"
        )
    return prepared


@patch(_PREPARE, when.ACCELERATE, _WHY, "dataloader device", "XLA DataLoaderShard")
def _prepare(
    original: Original, dataloader: Any, device: Any = None, *args: Any, **kwargs: Any
) -> Any:
    def prepare(loader: Any, **settings: Any) -> Any:
        with _as_off_xla():
            return original(loader, None, *args, **settings)

    if current_rank().has_siblings:
        prepare = functools.partial(_prepare_beside_siblings, prepare)
    prepared = prepare(dataloader, **kwargs)
    return _Loader(prepared, device or PartialState().device)


@patch(f"{_MODULE}:skip_first_batches", when.ACCELERATE, _WHY, "dataloader num_batches", "XLA")
def _skip(original: Original, dataloader: Any, num_batches: int = 0) -> Any:
    with _as_off_xla():
        if not isinstance(dataloader, MpDeviceLoaderWrapper):
            return original(dataloader, num_batches)
        return _Loader(original(dataloader.dataloader, num_batches), dataloader.device)


for _target, _names in {
    f"{_MODULE}:DataLoaderShard.__iter__": "base_dataloader end_of_dataloader",
    f"{_MODULE}:DataLoaderDispatcher.__iter__": "base_dataloader end_of_dataloader",
    "accelerate.state:GradientState._add_dataloader": "dataloader_references",
    "accelerate.state:GradientState._remove_dataloader": "dataloader_references",
}.items():
    patch(_target, when.ACCELERATE, _RELIED_ON, "self", _names, feature=_PREPARE)
