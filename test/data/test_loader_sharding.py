"""Which samples ShardedDeviceLoader gives to which rank, and in what order."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

from torch_xla_ext import ShardedDeviceLoader

from harness import on_ranks, on_shared_ranks
from loader_helpers import (
    Computed,
    Numbers,
    SizedNumbers,
    epoch,
    everyones,
    own_part,
    seed,
    sharded,
)

pytestmark = pytest.mark.quick


def split_over_workers(worker):
    info = get_worker_info()
    info.dataset.items = info.dataset.items[worker :: info.num_workers]
    seed(int(os.environ["RANK"]))


@on_shared_ranks(4)
def test_each_rank_gets_its_own_part(rank, world):
    loader = sharded(range(12))
    assert epoch(loader) == ([[2 * rank, 2 * rank + 1], [8 + rank]], list(range(12)))
    assert len(loader) == 2


@pytest.mark.parametrize("count", [0, 1, 3, 9, 17])
@on_shared_ranks(4)
def test_any_number_of_samples_comes_once_in_order(rank, world, count):
    for data in (range(count), SizedNumbers(range(count))):
        loader = sharded(data)
        mine, gathered = epoch(loader)
        assert (len(mine), gathered) == (len(loader), list(range(count)))


@pytest.mark.parametrize("count", [0, 1, 3, 9, 17])
@on_shared_ranks(4)
def test_drop_last_keeps_only_whole_steps(rank, world, count):
    for data in (range(count), SizedNumbers(range(count))):
        loader = sharded(data, drop_last=True)
        assert epoch(loader)[1] == list(range(count // 8 * 8))
        assert len(loader) == count // 8


@on_shared_ranks(4)
def test_a_rank_reads_only_its_own_samples(rank, world):
    read = []
    loader = sharded(Computed(16, lambda i: read.append(i) or i))
    read.clear()
    list(loader)
    assert read == [2 * rank, 2 * rank + 1, 8 + 2 * rank, 9 + 2 * rank]


@on_shared_ranks()
def test_all_ranks_shuffle_alike_and_anew(rank, world):
    seed(0)
    alone = DataLoader(range(21), 4, shuffle=True)
    expected = [torch.cat(list(alone)).tolist() for _ in range(2)]
    assert expected[0] != expected[1]
    seed(rank)
    loader = sharded(range(21), shuffle=True)
    assert [epoch(loader)[1] for _ in range(2)] == expected


@on_shared_ranks()
def test_shuffling_follows_the_generator_of_rank_0(rank, world):
    def with_generator(seed):
        return DataLoader(range(9), 2, True, generator=torch.Generator().manual_seed(seed))

    own = ShardedDeviceLoader(with_generator(5 + rank), "xla")
    assert epoch(own)[1] == torch.cat(list(with_generator(5))).tolist()


@on_shared_ranks()
def test_random_samplers_give_each_sample_once(rank, world):
    class PythonSampler:
        def __iter__(self):
            return iter(torch.tensor(random.sample(range(11), 11)))

    seed(rank)
    for sampler in (PythonSampler(), WeightedRandomSampler([1] * 11, 11, replacement=False)):
        assert sorted(epoch(sharded(range(11), sampler=sampler))[1]) == list(range(11))


@on_shared_ranks()
def test_ranks_that_are_seeded_alike_stay_so(rank, world):
    loader = sharded(range(21), shuffle=True)
    seed(3)
    epoch(loader)
    assert len(set(everyones(torch.rand(()).item()))) == 1


BATCHES = [[0, 1, 2], [3], [4, 5], [6, 7], [8, 9]]
DEALT = [[[0, 1, 2], [4, 5], [8, 9]], [[3, 3, 3], [6, 7], [8, 9]]]


@on_shared_ranks()
def test_the_batches_of_a_batch_sampler_stay_whole(rank, world):
    loader = ShardedDeviceLoader(DataLoader(range(10), batch_sampler=BATCHES), "xla")
    assert epoch(loader) == (DEALT[rank], list(range(10)))


@on_shared_ranks()
def test_ready_made_batches_stay_whole(rank, world):
    ready = [torch.tensor(batch) for batch in BATCHES]
    for given in (ready, iter(ready), DataLoader(ready, None), DataLoader(Numbers(ready), None)):
        assert epoch(ShardedDeviceLoader(given, "xla")) == (DEALT[rank], list(range(10)))


@on_shared_ranks()
def test_a_subclass_keeps_its_own_iteration(rank, world):
    class Doubling(DataLoader):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    seed(rank)
    doubled = epoch(ShardedDeviceLoader(Doubling(range(9), 2, shuffle=True), "xla"))[1]
    assert sorted(doubled) == list(range(0, 18, 2))


@on_shared_ranks()
def test_an_endless_sampler_is_dealt_in_turns(rank, world):
    endless = sharded(Computed(0, int), 1, sampler=itertools.count())
    first = [batch.item() for batch in itertools.islice(endless, 150)]
    assert first == list(range(rank, 300, 2))


@on_shared_ranks(3)
def test_a_distributed_sampler_is_left_alone(rank, world):
    sampler = DistributedSampler(range(10))
    plain = DataLoader(range(10), 3, sampler=sampler)
    loader = ShardedDeviceLoader(plain, "xla")
    for number in range(2):
        sampler.set_epoch(number)
        order = torch.randperm(10, generator=torch.Generator().manual_seed(number)).tolist()
        assert epoch(loader) == ([batch.tolist() for batch in plain], order)
    assert len(loader) == 2


@on_shared_ranks(3)
def test_data_that_differs_between_ranks_must_be_called_sharded(rank, world):
    part = range(rank, 12, world)
    for data, sampler in (
        (list(part), None),
        (Subset(Computed(12, int), part), None),
        (range(12), SubsetRandomSampler(part)),
    ):
        with pytest.raises(ValueError, match=r"hold different data.* sharded=True"):
            sharded(data, sampler=sampler)
        mine, gathered = epoch(own_part(data, sampler=sampler))
        assert (sorted(itertools.chain(*mine)), sorted(gathered)) == (list(part), list(range(12)))


SHARDS = [[0, 1, 2, 3, 4], [5, 6, 7], []]
STEPS = [[[0, 1], [2, 3], [4]], [[5, 6], [7, 7], [4]], [[0, 1], [2, 3], [4]]]


@on_shared_ranks(3)
def test_attributes_do_not_make_a_loader_sharded(rank, world):
    declared = Numbers(SHARDS[rank])
    declared.rank, declared.world_size = rank, world
    with pytest.raises(ValueError, match="pass sharded=True"):
        epoch(sharded(declared))


@on_shared_ranks(3)
def test_uneven_shards_take_the_same_steps(rank, world):
    part, expected = SHARDS[rank], STEPS[rank]
    for data, workers in ((part, 0), (Numbers(part), 0), (Numbers(part), 1)):
        loader = own_part(data, num_workers=workers)
        for _ in range(2):
            assert epoch(loader) == (expected, [0, 1, 5, 6, 2, 3, 7, 4])
    assert len(own_part(part)) == 3


@on_shared_ranks(3)
def test_drop_last_ends_with_the_shortest_shard(rank, world):
    loader = own_part(range(2 * rank + 3), drop_last=True)
    assert (len(loader), epoch(loader)[0]) == (1, [[0, 1]])


@on_ranks()  # Its persistent workers outlive it.
def test_a_stream_shuffles_alike_and_anew(rank, world):
    def drawing_collate(items):
        for _ in range(rank + 1):
            random.random(), np.random.rand(), torch.rand(())
        return torch.tensor(items)

    seed(rank)
    workers = {"num_workers": 2, "worker_init_fn": split_over_workers}
    for draw, settings in (
        (random.randrange, {}),
        (np.random.randint, {}),
        (lambda n: int(torch.randint(n, ())), {}),
        (random.randrange, workers),
        (np.random.randint, workers | {"persistent_workers": True}),
    ):
        loader = sharded(Numbers(range(23), draw), collate_fn=drawing_collate, **settings)
        next(iter(loader))
        first, second = epoch(loader)[1], epoch(loader)[1]
        assert first != second
        assert sorted(first) == sorted(second) == list(range(23))


@on_shared_ranks()
def test_a_stream_has_no_length(rank, world):
    loader = sharded(Numbers(range(23), random.randrange))
    with pytest.raises(TypeError, match="len"):
        len(loader)
