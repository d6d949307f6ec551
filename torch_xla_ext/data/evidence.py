"""Tells whether a loader already gives each rank its own part of the data."""

import hashlib
import numbers
import warnings
from collections.abc import Iterator, Mapping, Sized
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, TensorDataset

from torch_xla_ext.data import columns

_RANK_AND_COUNT = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
)
_PROBES = 32


def _parts(loader: Any) -> Iterator[Any]:
    """The loader, and the samplers and data sets that it wraps."""
    pending, seen = [loader], set()
    while pending:
        if (part := pending.pop()) is not None and id(part) not in seen:
            seen.add(id(part))
            yield part
            fields = getattr(part, "__dict__", {})
            names = "batch_sampler", "sampler", "dataset", "base_dataloader"
            pending += [fields.get(name) for name in names]


def is_declared_sharded(loader: Any) -> bool:
    """Whether some part of it knows a rank among several, as a DistributedSampler does."""
    return any(
        isinstance(getattr(part, rank, None), int)
        and isinstance(size := getattr(part, count, None), int)
        and size > 1
        for part in _parts(loader)
        for rank, count in _RANK_AND_COUNT
    )


def _content(leaf: Any) -> bytes:
    if isinstance(leaf, torch.Tensor):
        if leaf.layout != torch.strided or not leaf.is_cpu:
            return repr(leaf.shape).encode()
        flat = leaf.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
        return flat.view(torch.uint8).numpy().tobytes()
    if isinstance(leaf, np.ndarray) and leaf.dtype.hasobject:
        return digest(leaf.tolist())
    if isinstance(leaf, str | bytes | range | numbers.Number):
        return repr(leaf).encode()
    if hasattr(leaf, "tobytes"):  # Arrays and images.
        return bytes(leaf.tobytes())
    return b""  # Its repr may hold an address.


def digest(value: Any) -> bytes:
    """Equal in all processes for equal data, whatever the order of a dict's keys."""
    hashes = (hashlib.sha256(_content(leaf)).digest() for leaf in columns.leaves(value).values())
    return hashlib.sha256(b"".join(sorted(hashes))).digest()[:16]


def length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _indices(indices: Any) -> Any:
    """In any order, since an order that differs is no sign of sharding."""
    try:
        return np.sort(np.asarray(indices, dtype=np.int64), axis=None)
    except (TypeError, ValueError):
        return None


def _visible(part: Any) -> Any:
    """What can be seen of a data set without running its code."""
    if isinstance(part, Subset):
        return [_indices(part.indices), _visible(part.dataset)]
    if isinstance(part, TensorDataset | ConcatDataset):
        inner = part.tensors if isinstance(part, TensorDataset) else part.datasets
        return [_visible(each) for each in inner]
    if type(part) in (list, tuple, range, torch.Tensor, np.ndarray):
        return [len(part), [part[i] for i in range(0, len(part), len(part) // _PROBES + 1)]]
    return len(part) if isinstance(part, Mapping) else length(part)


def identity(loader: Any) -> bytes:
    """It differs between ranks that hold different data, as far as that shows from outside."""
    if not isinstance(loader, DataLoader):
        return digest(length(loader))
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    chosen = sampler.indices if isinstance(sampler, SubsetRandomSampler) else sampler
    is_list = isinstance(chosen, list | tuple | range | torch.Tensor | np.ndarray)
    return digest([_visible(loader.dataset), _indices(chosen) if is_list else None])


def warn_of_different_data() -> None:
    warnings.warn(
        "The ranks hold different data, so ShardedDeviceLoader takes the loader as sharded and "
        "each rank reads all of its own. If the data should be the same, build it from one seed.",
        stacklevel=2,
    )
