"""The `group` and `sharded` arguments of ShardedDeviceLoader."""

import functools
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import on_shared_ranks
from loader_helpers import Computed, Numbers, everyones, gathered, seed

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@functools.cache
def groups():
    """Ranks 0 and 1 are tensor-parallel peers, and so are 2 and 3."""
    return [dist.new_group([0, 2]), dist.new_group([1, 3])]


def over_my_group(plain, **settings):
    return ShardedDeviceLoader(plain, "xla", group=groups()[dist.get_rank() % 2], **settings)


def noisy(item):
    return item + (random.random() + np.random.rand() + torch.rand(()).item()) / 4


def add_noise(items):
    return torch.tensor(items) + torch.rand(len(items)) / 8


@on_shared_ranks(4)
def test_the_data_is_split_over_the_group(rank, world):
    loader, place = over_my_group(DataLoader(range(7), 2)), rank // 2
    assert len(loader) == 2
    assert [batch.tolist() for batch in loader] == [[[0, 1], [4, 5]], [[2, 3], [6, 6]]][place]
    assert gathered(loader, lambda batch: batch + 1) == list(range(1, 8))


@pytest.mark.parametrize("workers", [0, 1])
@on_shared_ranks(4)
def test_peers_shuffle_and_augment_alike_whatever_their_seeds(rank, world, workers):
    seed(rank)
    data, part = Computed(11, noisy), range(rank // 2, 11, 2)
    for items, settings, is_sharded in (
        (data, {"shuffle": True}, None),
        (Numbers(range(11), random.randrange), {}, None),
        (data, {"sampler": DistributedSampler(data, 2, rank // 2)}, None),
        (part, {"shuffle": True}, True),
        (Numbers(part, np.random.randint), {}, True),
    ):
        plain = DataLoader(items, 3, collate_fn=add_noise, num_workers=workers, **settings)
        loader, epochs = over_my_group(plain, sharded=is_sharded), []
        for _ in range(2):
            mine, found = [], []
            for batch in loader:
                mine.append(batch.tolist())
                found += loader.gather(mine[-1])
                torch.rand(rank + 1)  # As dropout on the host would.
            first, peer, second, its_peer = everyones(mine)
            assert first == peer != second == its_peer
            assert sorted(map(int, found)) == list(range(11))
            epochs.append(found)
        assert epochs[0] != epochs[1]


@on_shared_ranks(4)
def test_a_generator_chooses_a_subgroup_s_order(rank, world):
    def shuffled():
        return DataLoader(range(9), 2, True, generator=torch.Generator().manual_seed(5))

    assert gathered(over_my_group(shuffled())) == torch.cat(list(shuffled())).tolist()


@on_shared_ranks(4)
def test_one_rank_s_state_resumes_all_groups(rank, world):
    seed(rank)
    whole, before, after = (over_my_group(DataLoader(range(13), 2, True)) for _ in range(3))
    expected = [gathered(whole) for _ in range(3)]
    found = [gathered(before), gathered(before, steps=2)]
    after.load_state_dict(everyones(before.state_dict())[3])
    assert [found[0], found[1] + gathered(after), gathered(after)] == expected


@on_shared_ranks(4)
def test_a_group_runs_alone_and_its_errors_name_global_ranks(rank, world):
    groups()
    if rank % 2:
        loader = over_my_group(DataLoader(Computed(8, lambda i: 1 // (i - 3)), 2), sharded=False)
        with pytest.raises(ZeroDivisionError if rank == 3 else CollectiveError) as caught:
            list(loader)
        assert rank == 3 or caught.value.culprits == [3]


@on_shared_ranks(4)
def test_groups_that_cannot_be_right_are_refused(rank, world):
    plain = DataLoader(range(8))
    with pytest.raises(ValueError, match="one that it is not in"):
        ShardedDeviceLoader(plain, "xla", group=groups()[1 - rank % 2])
    with pytest.raises(TypeError, match="expected an xlax process group, got list"):
        ShardedDeviceLoader(plain, "xla", group=[0, 1])
    for is_sharded in (None, True):
        with pytest.raises(ValueError, match=r"group's 2 ranks .* DistributedSampler for 4"):
            for_all = DataLoader(range(8), sampler=DistributedSampler(range(8)))
            over_my_group(for_all, sharded=is_sharded)


@on_shared_ranks(4)
def test_sharded_replaces_the_comparison(rank, world):
    read = []
    data = Computed(8, lambda i: read.append(i) or i)
    split = ShardedDeviceLoader(DataLoader(data, 2), "xla", sharded=False, group=dist.group.WORLD)
    assert not read
    assert gathered(split) == list(range(8))
    for alike in (range(2), Numbers(range(2))):
        kept = ShardedDeviceLoader(DataLoader(alike, 2), "xla", sharded=True)
        assert gathered(kept) == [0, 1] * 4


@on_shared_ranks(4)
def test_sharded_false_is_refused_for_shards(rank, world):
    for plain in (
        DataLoader(range(8), sampler=DistributedSampler(range(8))),
        DataLoader(range(4 + rank)),
        DataLoader(Numbers(range(rank, 16, world))),
    ):
        with pytest.raises(CollectiveError, match="pass sharded=True"):
            list(ShardedDeviceLoader(plain, "xla", sharded=False))
    with pytest.raises(CollectiveError, match="rank 0: sharded=False"):
        ShardedDeviceLoader(DataLoader(range(8)), "xla", sharded=rank > 0)
    with pytest.raises(TypeError, match="True, False or None"):
        ShardedDeviceLoader(DataLoader(range(8)), "xla", sharded="yes")
