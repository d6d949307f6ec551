"""Loads batches and copies them to the device ahead of the step that needs them.

The script and Lightning keep their own DataLoader objects. Only the iteration is replaced.
What `Strategy.process_dataloader` returns would become the script's `trainer.train_dataloader`.
"""

import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch_xla
from torch.utils.data import DataLoader, IterableDataset

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.lightning.packages import extended, patch, resolve
from torch_xla_ext.integrations.lightning.strategies import DEVICE, XlaxStrategy
from torch_xla_ext.integrations.prefetching import PrefetchedLoader
from torch_xla_ext.patching.installers import replaced
from torch_xla_ext.utils import trees

_WHY = "Loads batches and copies them to the XLA device ahead of the step"


def _upload(batch: Any) -> Any:
    """An object with a `to` of its own is left for Lightning to move."""

    def move(leaf: Any, _path: trees.Path) -> Any:
        is_plain = type(leaf) is torch.Tensor and leaf.is_cpu and leaf.layout == torch.strided
        return xla.upload(leaf, DEVICE) if is_plain and not leaf.requires_grad else leaf

    return trees.rewrite(batch, move, lambda node: hasattr(node, "to"))


def _ahead(loader: Any, uploads: bool) -> Any:
    """A loader with a state is left alone, since a checkpoint needs its true position."""
    if not isinstance(loader, DataLoader) or hasattr(loader, "state_dict"):
        return loader
    # A stream in this process may depend on the training loop, and would lose the batches that
    # were read ahead and not used.
    threaded = loader.num_workers > 0 or not isinstance(loader.dataset, IterableDataset)
    return PrefetchedLoader(loader, _upload if uploads else lambda x: x, threaded)


class _Fetcher:
    uploads: bool

    def __iter__(self) -> Any:
        stock: Any = super()
        loaders = [_ahead(loader, self.uploads) for loader in stock.combined_loader.flattened]
        with replaced(stock.combined_loader, "_flattened", loaders):
            return stock.__iter__()


def _expects_host_batches(trainer: Any) -> bool:
    """Whether the script has a hook that must see a batch before it is moved."""
    is_overridden = resolve("{trainer}.utilities.model_helpers:is_overridden", trainer)
    return any(
        is_overridden(hook, owner)
        for hook in ("on_before_batch_transfer", "transfer_batch_to_device")
        for owner in (trainer.lightning_module, trainer.datamodule)
    )


@patch(
    "{trainer}.loops.utilities:_select_data_fetcher",
    f"{_WHY}. Its fetcher lends `CombinedLoader` stand-ins while a pass begins",
    "trainer stage",
    "_PrefetchDataFetcher",
)
def _select_fetcher(original: Callable[..., Any], trainer: Any, stage: Any) -> Any:
    fetcher = original(trainer, stage)
    # A step that takes `dataloader_iter` gets another kind, and moves its own batches.
    usual = resolve("{trainer}.loops.fetchers:_PrefetchDataFetcher", trainer)
    if isinstance(trainer.strategy, XlaxStrategy) and fetcher.__class__ is usual:
        fetcher = extended(usual, _Fetcher)()
        fetcher.uploads = not _expects_host_batches(trainer)
    return fetcher


def _in_steps(original: Callable[..., Iterator[Any]], wrapper: Any) -> Iterator[Any]:
    twin = copy.copy(wrapper)
    twin._dataloader = _ahead(wrapper._dataloader, uploads=True)
    wrapper._num_iter_calls += 1
    torch_xla.sync()
    for batch in original(twin):
        yield batch
        torch_xla.sync()


@patch(
    "{fabric}.wrappers:_FabricDataLoader.__iter__",
    f"{_WHY}, and ends a step after each",
    "self",
    "_dataloader _device _num_iter_calls",
)
def _iterate(original: Callable[..., Iterator[Any]], self: Any) -> Iterator[Any]:
    return _in_steps(original, self) if self.device == DEVICE else original(self)
