"""What a DataLoader is made of, and how to make another like it."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch.utils import data
from torch.utils.data import DataLoader

from torch_xla_ext.data import randomness


def length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError, RuntimeError):
        return None


def is_plain(loader: Any) -> bool:
    """Whether a DataLoader with the same settings would do the same."""
    return type(loader).__iter__ is DataLoader.__iter__


def has_indices(loader: Any) -> bool:
    return is_plain(loader) and not isinstance(loader.dataset, data.IterableDataset)


def may_reorder(loader: DataLoader[Any]) -> bool:
    """Whether code of the user's sees a whole batch, and could sort copies among its samples."""
    inner = loader.dataset
    while type(inner) is data.Subset:
        inner = inner.dataset
    is_stock = loader.collate_fn in (data.default_collate, data.default_convert)
    return not is_stock or bool(getattr(inner, "__getitems__", None))


def like(loader: DataLoader[Any], **changes: Any) -> DataLoader[Any]:
    workers = "num_workers", "persistent_workers", "worker_init_fn", "multiprocessing_context"
    kept = {x: getattr(loader, x) for x in (*workers, "prefetch_factor", "timeout", "collate_fn")}
    return DataLoader(loader.dataset, **kept | changes)


def parts(loader: Any, ignored: Any = None) -> Iterator[Any]:
    """The loader, and the samplers and data sets that it wraps. Positions number them so."""
    pending, seen = [loader], {id(ignored)}
    while pending:
        if (part := pending.pop()) is not None and id(part) not in seen:
            seen.add(id(part))
            yield part
            names = "batch_sampler", "sampler", "dataset", "base_dataloader"
            pending += map(getattr(part, "__dict__", {}).get, names)


def sampler(loader: Any) -> Any:
    """What chooses the indices, apart from torch's own batching."""
    batcher = getattr(loader, "batch_sampler", None)
    found: Any = getattr(loader, "sampler", None) if batcher is None else batcher
    return found.sampler if type(found) is data.BatchSampler else found


def plain_keys(keys: Any) -> list[Any]:
    """A view of a tensor would be pickled with all of its storage."""
    return [key.tolist() if isinstance(key, torch.Tensor) else key for key in keys]


def generators(loader: Any) -> dict[str, Any]:
    """Those that the loader, its samplers and its stream hold as attributes."""
    inner = loader.dataset if isinstance(loader, DataLoader) else None
    ignored = None if isinstance(inner, data.IterableDataset) else inner  # Its draws only augment.
    return {
        f"{number}.{name}": value
        for number, part in enumerate(parts(loader, ignored))
        for name, value in getattr(part, "__dict__", {}).items()
        if isinstance(value, torch.Generator) or type(value) in randomness.KINDS
    }


def epoch_counters(loader: Any) -> dict[str, Any]:
    return {
        str(number): part
        for number, part in enumerate(parts(loader))
        if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), int)
    }
