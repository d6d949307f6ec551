"""Everything that the loader guesses from the user's values. Prefer a plain rule to a new guess.

- `is_sharded`: whether a loader already gives each rank its own part. In doubt it raises.
- `count_rows`: the size of a batch that was collated elsewhere.
- `Layout` and `ResultReader`: which parts of a result run over the samples.
"""

import copy
import dataclasses
import functools
import heapq
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence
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

from torch_xla_ext.data import columns, digests, randomness, torch_loader
from torch_xla_ext.data.columns import Array
from torch_xla_ext.data.host_group import HostGroup
from torch_xla_ext.data.torch_loader import length
from torch_xla_ext.utils import trees

T = TypeVar("T")

_RANK_AND_COUNT = (
    ("rank", "num_replicas"),
    ("rank", "world_size"),
    ("process_index", "num_processes"),
)
# How much is compared: items in memory, samples that a data set must load, indices of a sampler.
_ITEMS, _SAMPLES, _INDICES = 32, 8, 100_000
_SEED = 0
# In the place of a digest. The error belongs to the step that needs that sample.
_FAILED = b""

# For each field of a sample, its digests in some samples. None if it changes from read to read.
_Fields = dict[str, tuple[bytes | None, ...] | None]


def declared_shards(loader: Any) -> int:
    """The number of ranks among which some part of it knows its own, as a DistributedSampler."""
    counts = [
        size
        for part in torch_loader.parts(loader)
        for rank, count in _RANK_AND_COUNT
        if isinstance(getattr(part, rank, None), int)
        and isinstance(size := getattr(part, count, None), int)
    ]
    return max(counts, default=1)


def _as_set(indices: Any) -> Any:
    """Rank 0's sampler sets the order, so another order on the other ranks does no harm."""
    found = digests.indices(indices)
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
        return [digests.indices(data.indices), _visible(data.dataset)]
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
    try:
        head = [torch_loader.plain_index(index) for index in itertools.islice(indices, _INDICES)]
    except Exception:
        return _FAILED
    return digests.digest(_as_set(head))


def _start_worker(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    if worker_init_fn:
        worker_init_fn(worker)
    randomness.seed_all(_SEED)


def _digest_fields(fetched: Any) -> dict[str, bytes]:
    """A collate_fn for one sample. It leaves the generators as they were before that was loaded."""
    randomness.seed_all(_SEED)
    # `__getitems__` may return columns instead of a list of samples.
    sample = fetched[0] if isinstance(fetched, list) and len(fetched) == 1 else fetched
    fields = trees.children(sample)
    if not fields or len(fields) > _ITEMS:  # Such as a list of tokens.
        fields = {None: sample}
    return {repr(key): digests.digest(part) for key, part in fields.items()}


def _by_field(rows: list[dict[str, bytes] | None]) -> _Fields:
    keys = set().union(*filter(None, rows))
    return {key: tuple(_FAILED if row is None else row.get(key) for row in rows) for key in keys}


def _rows(trial: DataLoader[Any]) -> list[dict[str, bytes] | None]:
    """None for a sample that cannot be loaded. It raises if none can."""
    rows: list[dict[str, bytes] | None] = []
    batches, count = iter(trial), len(trial)
    while len(rows) < count:
        try:
            rows.append(next(batches))
        except Exception:
            rows.append(None)
            if rows.count(None) == count:
                raise
    return rows


def _samples(loader: DataLoader[Any]) -> _Fields:
    """Load a few samples twice, which shows the fields that a private generator augments."""
    data, count = loader.dataset, length(loader.dataset)
    keys = list(digests.spread(_SAMPLES if count is None else count, _SAMPLES))
    if isinstance(data, Mapping):
        keys = heapq.nsmallest(_SAMPLES, data, key=repr)
    # In a worker if there are any: a file that the data set opened here would be shared by all.
    trial = torch_loader.like(
        loader,
        batch_sampler=[[key] for key in keys * 2],
        collate_fn=_digest_fields,
        generator=torch.Generator(),
        num_workers=min(loader.num_workers, 1),
        persistent_workers=False,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
    )
    rows = _rows(trial)
    first, second = _by_field(rows[: len(keys)]), _by_field(rows[len(keys) :])
    return {key: row if second.get(key) == row else None for key, row in first.items()}


def _vary(found: Iterable[bytes | None]) -> bool:
    return len(set(found) - {_FAILED}) > 1


def _samples_differ(everyones: list[_Fields]) -> bool:
    keys = set().union(*everyones)
    steady = [key for key in keys if all(fields.get(key, ()) is not None for fields in everyones)]
    table = [[fields.get(key) or () for fields in everyones] for key in steady]
    # A field that is the same in all of a rank's samples may only name its host or process.
    telling = [rows for rows in table if any(map(_vary, rows))]
    for rows in telling or table:
        differ = [_vary(sample) for sample in itertools.zip_longest(*rows)]
        if sum(differ) >= min(2, len(differ)):  # One alone can be a rare augmentation.
            return True
    if not telling and len(steady) < len(keys):
        _refuse_to_guess("the samples change from one read to the next")
    return False


def _on_all_ranks(
    look: Callable[[DataLoader[Any]], T], loader: DataLoader[Any], group: HostGroup, what: str
) -> list[T]:
    """What each rank sees under one seed."""
    found = failure = None
    try:
        with randomness.Generators(_SEED).in_use():
            found = look(loader)
    except Exception as error:
        failure = type(error).__name__ + ": " + str(error).strip().rpartition("\n")[2]
    everyones, failures = zip(*group.exchange((found, failure)), strict=True)
    if failure := next(filter(None, failures), None):
        _refuse_to_guess(f"a trial of {what} raised {failure}")
    return list(everyones)


def _differs(loader: Any, group: HostGroup) -> bool:
    if len(set(group.report(lambda: (None, _outside(loader)))[1])) > 1:
        return True
    if not torch_loader.has_indices(loader):  # A stream shows it when it is read.
        return False
    if _vary(_on_all_ranks(_choices, loader, group, "a copy of the sampler")):
        return True
    if all(group.exchange(_is_in_memory(loader.dataset) or length(loader.dataset) == 0)):
        return False
    return _samples_differ(_on_all_ranks(_samples, loader, group, "the data set"))


def is_sharded(loader: Any, group: HostGroup) -> bool:
    """A collective. All ranks get the same answer."""
    if any(group.exchange(declared_shards(loader) > 1)):
        return True
    if group.size > 1 and _differs(loader, group):
        refuse_different_data()
    return False


def refuse_different_data() -> NoReturn:
    raise ValueError(
        "The ranks hold different data, or hold it in different orders. If each has its own part, "
        "pass sharded=True to ShardedDeviceLoader. If not, that would repeat samples: build and "
        "shuffle the data from one seed on all ranks."
    )


def _refuse_to_guess(reason: str) -> NoReturn:
    raise ValueError(
        f"ShardedDeviceLoader cannot tell whether the loader is sharded already, since {reason}. "
        "Pass sharded=True if each rank has its own part, or sharded=False if each has all of it."
    )


def count_rows(batch: Any, batchdim: int) -> int:
    """The size of a batch that was collated elsewhere."""
    is_object = trees.children(batch) is None and not isinstance(batch, Array | str | bytes)
    if is_object and (size := length(batch)) is not None:
        return size
    # A list of objects holds samples, so its length counts, and not that of their tensors.
    for parts in (trees.children, _fields):
        for _, node in trees.walk(batch, parts):
            if isinstance(node, PackedSequence):
                return columns.count_sequences(node)
            if isinstance(node, Array) and node.ndim:
                return int(node.shape[batchdim if batchdim < node.ndim else 0])
    if is_object:
        lists = [x for x in trees.attributes(batch).values() if isinstance(x, list | tuple)]
        return max(map(len, lists), default=1)
    if isinstance(batch, Mapping) and batch:
        return max(count_rows(part, batchdim) for part in batch.values())
    if isinstance(batch, tuple) and batch and all(isinstance(p, list | tuple) for p in batch):
        return len(batch[0])
    return len(batch) if isinstance(batch, list | tuple) else 1


def _fields(node: Any) -> dict[Any, Any] | None:
    return None if isinstance(node, list | tuple) else trees.contents(node)


@dataclasses.dataclass(frozen=True)
class Layout:
    """A column has one of `lengths` entries. A list can be a column, or a container of columns."""

    lengths: tuple[int, ...]
    # The dimensions that can run over the samples of an array with several, the usual one first.
    dims: tuple[int, ...]
    # By id, whether a list or tuple is a column, whatever it looks like.
    known: Mapping[int, bool] = dataclasses.field(default_factory=dict)
    # By id, the axis of an array that has several `axes`.
    chosen: Mapping[int, int] = dataclasses.field(default_factory=dict)

    def axes(self, array: Array) -> list[int]:
        """The dimensions that could run over the samples."""
        ndim = array.ndim
        dims = {d % ndim: None for d in (self.dims if ndim > 1 else [0]) if -ndim <= d < ndim}
        return [dim for dim in dims if array.shape[dim] in self.lengths]

    def axis(self, column: Any) -> int:
        if not isinstance(column, Array):
            return 0
        return self.chosen.get(id(column), self.axes(column)[0])

    def is_column(self, node: Any) -> bool:
        if isinstance(node, Array):
            return bool(self.axes(node))
        if isinstance(node, PackedSequence):
            return columns.count_sequences(node) in self.lengths
        if id(node) in self.known:
            return self.known[id(node)]
        if not self._fits(node):
            return False
        if isinstance(node, tuple):  # default_collate leaves strings in tuples.
            return not any(map(self.is_column, self._inside(node)))
        if not any(isinstance(leaf, Array) for leaf in trees.leaves(node).values()):
            return True
        return not self._holds_columns(node)

    def is_unclear(self, node: Any) -> bool:
        """Whether `is_column` has to guess."""
        if not self._fits(node):
            return False
        return not self.is_column(node) if isinstance(node, tuple) else self._holds_columns(node)

    def _fits(self, node: Any) -> bool:
        is_sequence = isinstance(node, list | tuple) and not hasattr(node, "_make")
        return is_sequence and len(node) in self.lengths

    def _inside(self, node: Any) -> list[Any]:
        return [leaf for part in node for leaf in trees.leaves(part, self.is_column).values()]

    def _holds_columns(self, node: Any) -> bool:
        return all(leaf is None or self.is_column(leaf) for leaf in self._inside(node))


# The call's number in its step and its line, the path, the kind of the parts, and how it was read:
# the axis of an array, the length of a list of columns, or None for a list of samples.
Sighting = tuple[tuple[int, str], str, str, int | None]


def _kind(node: Any) -> str:
    """What the samples of one list have in common."""
    if isinstance(node, Array):
        return f"{node.dtype} in {node.ndim} dimensions"
    first = list((trees.children(node) or {}).values())[:1]
    return " of ".join([type(node).__name__, *map(_kind, first)])


class ResultReader:
    """Decides for one call's argument which lists hold samples, and each array's axis.

    Two tensors of two rows each, in a step of two samples, can be samples or columns. A square
    array can have the samples along `batchdim` or along its rows. The same call in another step, or
    on another rank, often shows which. So the clear cases are added to `seen`.
    """

    def __init__(
        self, layout: Layout, call: tuple[int, str], seen: set[Sighting], batch: Any
    ) -> None:
        self._layout, self._call, self._seen, self._batch = layout, call, seen, batch
        self.doubts = False

    def _settle_axis(self, array: Array, name: str, axes: Sequence[int]) -> int:
        seen = [dim for dim in axes if (self._call, name, _kind(array), dim) in self._seen]
        if len(seen) == 1:
            return seen[0]
        batchdim = axes[0]
        inputs = [x for _, x in trees.walk(self._batch, trees.contents) if isinstance(x, Array)]
        if any(array is x for x in inputs):
            return batchdim
        raise ValueError(
            f"gather cannot tell whether the samples of {name}, with the shape "
            f"{list(array.shape)}, run along dimension {batchdim} (batchdim) or 0. "
            f"Pass dim={batchdim} or dim=0."
        )

    def _settle(self, node: Any, name: str, as_samples: bool, as_columns: bool) -> bool:
        if as_samples != as_columns:
            return as_samples
        usual = self._layout.is_column(node)
        is_explicit = usual or isinstance(node, tuple) or len(set(map(_kind, node))) > 1
        if is_explicit and not as_samples:
            return usual
        raise ValueError(
            f"gather cannot tell whether {name} holds one entry for each of the step's samples or "
            f"{len(node)} columns, since its parts have as many rows as it has parts. Pass columns "
            "in a dict or a tuple, and samples as one tensor (torch.stack) or as plain lists."
        )

    def read(self, value: Any, *, settle: bool) -> Layout:
        """Unless it is to `settle` the unclear parts, it only notes them in `doubts`."""
        layout, known, chosen = self._layout, {}, {}

        def visit(node: Any, path: tuple[Any, ...]) -> None:
            name = columns.name("x", path)
            if isinstance(node, Array):
                if len(axes := layout.axes(node)) == 1:
                    self._seen.add((self._call, name, _kind(node), axes[0]))
                elif axes and settle:
                    chosen[id(node)] = self._settle_axis(node, name, axes)
                elif axes:
                    self.doubts = True
            elif isinstance(node, PackedSequence):
                return
            elif isinstance(node, list | tuple):
                samples = ((self._call[0], ""), name, _kind(node), None)
                group = (*samples[:3], len(node))
                is_column = layout.is_column(node)
                if not layout.is_unclear(node):
                    self._seen.add(samples if is_column else group)
                elif settle:
                    is_column = self._settle(node, name, samples in self._seen, group in self._seen)
                else:
                    self.doubts = True
                known[id(node)] = is_column
                if is_column:
                    return
            for key, part in (trees.children(node) or {}).items():
                visit(part, (*path, key))

        visit(value, ())
        return dataclasses.replace(layout, known=known, chosen=chosen)
