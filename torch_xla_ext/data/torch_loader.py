"""What kind of DataLoader one is, and how to make another like it."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, default_collate


def is_plain(loader: Any) -> bool:
    """Whether a DataLoader with the same settings would do the same."""
    return type(loader).__iter__ is DataLoader.__iter__


def has_indices(loader: Any) -> bool:
    return is_plain(loader) and not isinstance(loader.dataset, IterableDataset)


def has_own_collate(loader: Any) -> bool:
    is_batched = isinstance(loader, DataLoader) and loader.batch_sampler is not None
    return is_batched and loader.collate_fn is not default_collate


def may_reorder(loader: DataLoader[Any]) -> bool:
    """Whether code of the user's sees a whole batch, and so could sort it."""
    data = loader.dataset
    while type(data) is Subset:
        data = data.dataset
    return has_own_collate(loader) or bool(getattr(data, "__getitems__", None))


def parts(loader: Any, ignored: Any = None) -> Iterator[Any]:
    """The loader, and the samplers and data sets that it wraps."""
    pending, seen = [loader], {id(ignored)}
    while pending:
        if (part := pending.pop()) is not None and id(part) not in seen:
            seen.add(id(part))
            yield part
            fields = getattr(part, "__dict__", {})
            names = "batch_sampler", "sampler", "dataset", "base_dataloader"
            pending += [fields.get(name) for name in names]


def length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError, RuntimeError):
        return None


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
