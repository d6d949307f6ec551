"""Short steps with batches of many forms: the real samples come once, and the padding never."""

import dataclasses
import random
import types

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils.rnn import (
    pack_padded_sequence,
    pack_sequence,
    pad_sequence,
    unpack_sequence,
)
from torch.utils.data import DataLoader, DistributedSampler, Subset

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import on_shared_ranks, same
from loader_helpers import Computed, Numbers, everyones, gathered, own_part, seed, sharded

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def loaders_of_seven(collate):
    """In each, rank 1 has fewer samples than rank 0."""
    rank = dist.get_rank()
    part = range(4, 7) if rank else range(4)
    for data, settings, is_sharded in (
        (range(7), {"batch_size": 4}, False),
        (range(7), {"batch_size": 4, "num_workers": 1}, False),
        (Numbers(range(7)), {"batch_size": 4}, False),
        (range(7), {"batch_sampler": [[0, 1, 2, 3, 4], [5, 6]]}, False),
        (range(7), {"batch_size": 4, "sampler": DistributedSampler(range(7))}, True),
        (part, {"batch_size": 4}, True),
        (Numbers(part), {"batch_size": 4}, True),
    ):
        plain = DataLoader(data, collate_fn=collate, **settings)
        yield ShardedDeviceLoader(plain, "xla", sharded=is_sharded)


@pytest.mark.quick
@on_shared_ranks()
def test_a_collate_fn_may_add_noise_and_shuffle(rank, world):
    def augment(items):
        ids = torch.tensor(random.sample(items, len(items)))
        return ids + torch.rand(len(items)) / 4, torch.randint(2, (len(items),)), random.random()

    seed(rank)
    for loader in loaders_of_seven(augment):
        for _ in range(4):
            for x, labels, _ in loader:
                assert len(set(everyones((len(x), len(labels))))) == 1
                assert sorted(loader.gather(x.cpu().floor()).tolist()) == list(range(7))


@on_shared_ranks()
def test_sorted_lengths_stay_sorted(rank, world):
    def by_length(items):
        rows = [torch.full((i + 1,), i) for i in sorted(items, reverse=True)]
        return pad_sequence(rows, batch_first=True), [len(row) for row in rows]

    for loader in loaders_of_seven(by_length):
        for rows, lengths in loader:
            assert len(set(everyones(len(lengths)))) == 1
            unpacked = unpack_sequence(pack_padded_sequence(rows.cpu(), lengths, True))
            found = loader.gather([row.tolist() for row in unpacked])
            assert sorted(found) == [[i] * (i + 1) for i in range(7)]


class Graphs:
    """Sample i is i + 1 nodes, and all samples' nodes are in one tensor."""

    def __init__(self, items):
        self.sizes = torch.tensor(items) + 1
        self.nodes = torch.tensor(items).repeat_interleave(self.sizes)

    def totals(self):
        return torch.stack([part.sum() for part in self.nodes.cpu().split(self.sizes.tolist())])


@pytest.mark.parametrize("arrange", [list, reversed], ids=["in order", "reversed"])
@on_shared_ranks()
def test_a_batch_that_joins_its_samples_stays_whole(rank, world, arrange):
    for loader in loaders_of_seven(lambda items: Graphs(list(arrange(items)))):
        for batch in loader:
            totals = batch.totals()
            for found in loader.gather((totals, totals.numpy(), totals.to("xla"), list(totals))):
                assert sorted(map(int, found)) == [i * (i + 1) for i in range(7)]


@on_shared_ranks()
def test_a_batch_stays_short_if_its_padding_is_in_doubt(rank, world):
    (batch,) = sharded(range(7), 4, collate_fn=Graphs)
    same(batch.sizes, [5, 6, 7] if rank else [1, 2, 3, 4])
    (batch,) = sharded(range(7), 4, collate_fn=lambda x: (torch.rand(len(x)), len(x)))
    assert (len(batch[0]), batch[1]) == (4 - rank, 4 - rank)


@on_shared_ranks()
def test_a_collate_fn_may_change_its_samples(rank, world):
    def collate(samples):
        return torch.stack([sample.pop("id").neg_() for sample in samples])

    for count in (5, 7):
        samples = ({"id": torch.tensor(i)} for i in range(count + 4))
        stream = Numbers(samples)
        assert gathered(sharded(stream, 3, collate_fn=collate)) == [-i for i in range(count + 4)]


@dataclasses.dataclass
class Record:
    ids: torch.Tensor
    names: list


class Plain:
    def __init__(self, ids, names):
        self.ids, self.names = ids, names


class Slotted:
    __slots__ = ("ids", "names")
    __init__ = Plain.__init__


@pytest.mark.parametrize("kind", [Record, Plain, Slotted, types.SimpleNamespace])
@on_shared_ranks()
def test_uneven_shards_of_batch_objects(rank, world, kind):
    def collate(items):
        return kind(ids=torch.tensor(items), names=[f"s{i}" for i in items])

    runs = [[7, 8, 9], [10, 11]] if rank else [[0, 1, 2], [3, 4, 5], [6]]
    part = [i for run in runs for i in run]
    for given in (DataLoader(part, 3, collate_fn=collate), [collate(run) for run in runs]):
        loader, seen = ShardedDeviceLoader(given, "xla", sharded=True), []
        for batch, rows in zip(loader, (3, 3, 1), strict=True):
            assert (batch.ids.is_xla, len(batch.ids), len(batch.names)) == (True, rows, rows)
            ids, names = loader.gather((batch.ids.cpu(), batch.names))
            assert names == [f"s{i}" for i in ids.tolist()]
            seen += ids.tolist()
        assert seen == [0, 1, 2, 7, 8, 9, 3, 4, 5, 10, 11, 6]


@on_shared_ranks()
def test_a_batch_that_does_not_pickle_is_not_borrowed(rank, world):
    class Local:
        def __init__(self, items):
            self.ids = torch.tensor(items)

    def loader(part):
        return ShardedDeviceLoader(DataLoader(part, 2, collate_fn=Local), "xla", sharded=True)

    uneven = loader([7, 8] if rank else range(5))
    assert gathered(uneven, lambda batch: batch.ids.cpu()) == [0, 1, 7, 8, 2, 3, 4]
    with pytest.raises(ValueError if rank else CollectiveError, match="does not pickle"):
        list(loader([] if rank else range(5)))


@on_shared_ranks()
def test_packed_sequences_are_padded_and_gathered(rank, world):
    def pack(items):
        return pack_sequence([torch.full((i % 3 + 1,), i) for i in items], enforce_sorted=False)

    ready = ShardedDeviceLoader([pack(range(4)), pack(range(4, 7))], "xla")
    for loader in (ready, *loaders_of_seven(pack)):
        for batch in loader:
            assert batch.data.is_xla and batch.batch_sizes.is_cpu
            assert len(set(everyones(int(batch.batch_sizes[0])))) == 1
            found = loader.gather({"packed": batch})["packed"]
            assert found.data.is_xla
            rows = [row.tolist() for row in unpack_sequence(found.to("cpu"))]
            assert sorted(rows) == [[i] * (i % 3 + 1) for i in range(7)]


class Table:
    """It fetches columns, and sorts the indices first, as a reader of one large file may."""

    def __init__(self, ids):
        self._ids = torch.tensor(ids)

    def __len__(self):
        return len(self._ids)

    def __getitems__(self, indices):
        return {name: self._ids[sorted(indices)] for name in ("id", "x", "y")}


@on_shared_ranks()
def test_a_data_set_may_fetch_columns(rank, world):
    def ids(data, wrap=sharded, **settings):
        return gathered(wrap(data, 4, collate_fn=dict, **settings), lambda b: b["id"].cpu())

    table = Table(range(15))
    assert ids(table) == list(range(15))
    assert ids(table, sampler=DistributedSampler(table, shuffle=False)) == list(range(15))
    for count in (16, 13):
        with pytest.raises(ValueError, match="pass sharded=True"):
            ids(Table(range(rank, count, world)))
        assert sorted(ids(Table(range(rank, count, world)), own_part)) == list(range(count))


@on_shared_ranks()
def test_a_data_set_may_sort_what_it_fetches(rank, world):
    class Sorting(Computed):
        def __getitems__(self, indices):
            return sorted(indices)

    assert gathered(sharded(Subset(Sorting(7, int), range(7)), 4)) == list(range(7))


def stops_at(*stops):
    return Computed(20, lambda i: next(iter([] if i in stops else [i])))


@pytest.mark.parametrize(("stop", "workers"), [(0, 0), (5, 0), (7, 0), (7, 1)])
@on_shared_ranks()
def test_stop_iteration_ends_the_epoch_as_in_a_data_loader(rank, world, stop, workers):
    plain = DataLoader(stops_at(stop), 2, num_workers=workers)
    loader = ShardedDeviceLoader(plain, "xla", sharded=False)
    with pytest.warns(UserWarning, match=f"StopIteration on rank {stop // 2 % 2}.* the epoch"):
        assert gathered(loader) == list(range(stop // 2 * 2))


@on_shared_ranks()
def test_stop_iteration_ends_only_its_own_shard(rank, world):
    data = stops_at(5)
    loader = sharded(data, sampler=DistributedSampler(data, shuffle=False))
    with pytest.warns(UserWarning, match="StopIteration on rank 1.* that shard"):
        assert gathered(loader) == [0, 1, 2, 3, *range(4, 20, 2)]


@pytest.mark.parametrize("drop_last", [False, True])
@on_shared_ranks()
def test_a_stream_that_ends_early_on_one_rank_fails(rank, world, drop_last):
    loader = sharded(Numbers(range(8 if rank else 16)), drop_last=drop_last)
    with pytest.raises(CollectiveError, match="rank 1: the end of the stream"):
        list(loader)


@on_shared_ranks()
def test_an_error_in_one_shard_s_sampler_reaches_every_rank(rank, world):
    sampler = (1 // (4 - i) if rank else i for i in range(8))
    steps = iter(ShardedDeviceLoader(DataLoader(range(8), 2, sampler=sampler), "xla", sharded=True))
    with pytest.raises(ZeroDivisionError if rank else CollectiveError):
        list(steps)
