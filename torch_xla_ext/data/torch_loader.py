"""What kind of DataLoader one is, and how to make another like it."""

from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate


def is_plain(loader: Any) -> bool:
    """Whether a DataLoader with the same settings would do the same."""
    return type(loader).__iter__ is DataLoader.__iter__


def has_indices(loader: Any) -> bool:
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def may_reorder(loader: Any) -> bool:
    """Whether it collates samples with a function that could sort them."""
    is_batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    return is_batched and loader.collate_fn is not default_collate


def plain_index(index: Any) -> Any:
    """A view of a tensor would be pickled with all of its storage."""
    return index.tolist() if isinstance(index, torch.Tensor) else index


def like(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    kept = (
        "collate_fn",
        "multiprocessing_context",
        "num_workers",
        "persistent_workers",
        "prefetch_factor",
        "timeout",
        "worker_init_fn",
    )
    settings = {name: getattr(loader, name) for name in kept}
    return DataLoader(loader.dataset, **settings | changes)
