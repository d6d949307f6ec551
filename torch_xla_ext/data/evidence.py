"""Tells whether a loader already gives each rank its own part of the data."""

import copy
import functools
import heapq
import itertools
import warnings
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    RandomSampler,
    SequentialSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from torch_xla_ext.data import columns, digests, loaders, randomness
from torch_xla_ext.data.team import Team

T = TypeVar("T")

_RANK_AND_COUNT = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
)
# How much is compared: items in memory, samples that a data set must load, indices of a sampler.
_ITEMS, _SAMPLES, _INDICES = 32, 8, 100_000
_SEED = 0

# For each field of a sample, its digests in some samples. None if it changes from read to read.
_Fields = dict[str, tuple[bytes | None, ...] | None]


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


def _is_declared_sharded(loader: Any) -> bool:
    """Whether some part of it knows a rank among several, as a DistributedSampler does."""
    return any(
        isinstance(getattr(part, rank, None), int)
        and isinstance(size := getattr(part, count, None), int)
        and size > 1
        for part in _parts(loader)
        for rank, count in _RANK_AND_COUNT
    )


def length(value: Any) -> int | None:
    try:
        return len(value) if isinstance(value, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _numbers(indices: Any) -> Any:
    """An array if they are whole numbers, since that is hashed much faster than a list."""
    try:
        return np.asarray(indices).astype(np.int64, casting="same_kind")
    except (TypeError, ValueError):
        return list(indices)


def _as_set(indices: Any) -> Any:
    """Rank 0's sampler sets the order, so another order on the other ranks does no harm."""
    found = _numbers(indices)
    if isinstance(found, np.ndarray):
        return np.sort(found, axis=None)
    return sorted(map(digests.digest, found))


def _is_in_memory(data: Any) -> bool:
    if type(data) is Subset:
        return _is_in_memory(data.dataset)
    if type(data) is ConcatDataset:
        return all(map(_is_in_memory, data.datasets))
    return type(data) in (list, tuple, range, torch.Tensor, np.ndarray, TensorDataset)


def _visible(data: Any) -> Any:
    """What can be seen of a data set without running its code."""
    if isinstance(data, Subset):
        return [_numbers(data.indices), _visible(data.dataset)]
    if isinstance(data, TensorDataset | ConcatDataset):
        inner = data.tensors if isinstance(data, TensorDataset) else data.datasets
        return [_visible(each) for each in inner]
    if _is_in_memory(data):
        return [len(data), [data[i] for i in digests.spread(len(data), _ITEMS)]]
    return length(data)


def _outside(loader: Any) -> bytes:
    data = _visible(loader.dataset) if isinstance(loader, DataLoader) else None
    return digests.digest([length(loader), data])


def _choices(loader: DataLoader[Any]) -> bytes:
    """A digest of the indices that the sampler chooses from."""
    batcher = loader.batch_sampler
    is_batched = batcher is not None and type(batcher) is not BatchSampler
    sampler: Any = batcher if is_batched else getattr(batcher, "sampler", loader.sampler)
    if type(sampler) is BatchSampler:  # With batch_size=None, for a data set that takes lists.
        sampler = sampler.sampler
    if type(sampler) in (SequentialSampler, RandomSampler):
        return digests.digest(len(sampler))
    if type(sampler) is WeightedRandomSampler:
        return digests.digest(sampler.weights > 0)
    if type(sampler) is SubsetRandomSampler:
        return digests.digest(_as_set(sampler.indices))
    if not isinstance(sampler, list | tuple):  # It may count epochs, or be readable only once.
        sampler = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
    indices = itertools.chain.from_iterable(sampler) if is_batched else sampler
    head = [loaders.plain_index(index) for index in itertools.islice(indices, _INDICES)]
    return digests.digest(_as_set(head))


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    if worker_init_fn:
        worker_init_fn(worker)
    randomness.seed_all(_SEED)


def _digest_fields(samples: list[Any]) -> _Fields:
    """A collate_fn. It leaves the generators as they were before these samples were loaded."""
    randomness.seed_all(_SEED)
    rows = []
    for sample in samples:
        fields = columns.children(sample)
        if not fields or len(fields) > _ITEMS:  # Such as a list of tokens.
            fields = {None: sample}
        rows.append({repr(key): digests.digest(part) for key, part in fields.items()})
    return {key: tuple(row.get(key) for row in rows) for key in set().union(*rows)}


def _samples(loader: DataLoader[Any]) -> _Fields:
    """Load a few samples twice, which shows the fields that a private generator augments."""
    data, count = loader.dataset, length(loader.dataset)
    keys = list(digests.spread(_SAMPLES if count is None else count, _SAMPLES))
    if isinstance(data, Mapping):
        keys = heapq.nsmallest(_SAMPLES, data, key=repr)
    # In a worker if there are any: a file that the data set opened here would be shared by all.
    first, second = loaders.like(
        loader,
        batch_sampler=[keys, keys],
        collate_fn=_digest_fields,
        generator=torch.Generator(),
        num_workers=min(loader.num_workers, 1),
        persistent_workers=False,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
    )
    return {key: row if second.get(key) == row else None for key, row in first.items()}


def _samples_differ(everyones: list[_Fields]) -> bool:
    keys = set().union(*everyones)
    steady = [key for key in keys if all(fields.get(key, ()) is not None for fields in everyones)]
    if not steady:
        _warn_of_no_evidence("the samples change from one read to the next")
    table = [[fields.get(key) or () for fields in everyones] for key in steady]
    # A field that is the same in all of a rank's samples may only name its host or process.
    telling = [rows for rows in table if any(len(set(row)) > 1 for row in rows)] or table
    for rows in telling:
        differ = [len(set(sample)) > 1 for sample in itertools.zip_longest(*rows)]
        if sum(differ) >= min(2, len(differ)):  # One alone can be a rare augmentation.
            return True
    return False


def _on_all_ranks(
    look: Callable[[DataLoader[Any]], T], loader: DataLoader[Any], team: Team, what: str
) -> list[T]:
    """What each rank sees under one seed. Nothing if one fails: that error belongs to a step."""
    found = failure = None
    try:
        with randomness.Generators(_SEED).in_use():
            found = look(loader)
    except Exception as error:
        failure = type(error).__name__ + ": " + str(error).strip().rpartition("\n")[2]
    everyones, failures = zip(*team.exchange((found, failure)), strict=True)
    if failure := next(filter(None, failures), None):
        _warn_of_no_evidence(f"a trial of {what} raised {failure}")
        return []
    return list(everyones)


def _differs(loader: Any, team: Team) -> bool:
    if len(set(team.report(lambda: (None, _outside(loader)))[1])) > 1:
        return True
    if not loaders.has_indices(loader):  # A stream shows it when it is read.
        return False
    if len(set(_on_all_ranks(_choices, loader, team, "a copy of the sampler"))) > 1:
        return True
    if all(team.exchange(_is_in_memory(loader.dataset) or length(loader.dataset) == 0)):
        return False
    samples = _on_all_ranks(_samples, loader, team, "the data set")
    return bool(samples) and _samples_differ(samples)


def is_sharded(loader: Any, team: Team) -> bool:
    """A collective. All ranks get the same answer."""
    if any(team.exchange(_is_declared_sharded(loader))):
        return True
    if team.size > 1 and _differs(loader, team):
        warn_of_different_data()
        return True
    return False


def warn_of_different_data() -> None:
    warnings.warn(
        "The ranks hold different data, or hold it in different orders, so ShardedDeviceLoader "
        "takes the loader as sharded and each rank reads all of its own. If it is sharded, give "
        "the loader the attributes rank and world_size. If not, samples will be repeated: build "
        "and shuffle the data from one seed on all ranks.",
        stacklevel=2,
    )


def _warn_of_no_evidence(reason: str) -> None:
    warnings.warn(
        f"ShardedDeviceLoader cannot tell whether the loader is sharded already, since {reason}. "
        "It splits the data, which loses samples if it is. Give a sharded loader the attributes "
        "rank and world_size, and any other a DistributedSampler.",
        stacklevel=2,
    )
