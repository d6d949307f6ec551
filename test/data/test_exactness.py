"""Loaders that invite ShardedDeviceLoader to lose or repeat samples."""

import os
import random
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    get_worker_info,
)

from torch_xla_ext import CollectiveError, ShardedDeviceLoader
from torch_xla_ext.data import randomness

from harness import on_shared_ranks

pytestmark = [pytest.mark.quick, pytest.mark.filterwarnings("error::UserWarning")]


def gathered(loader, results=lambda batch: batch.tolist(), **options):
    loader = ShardedDeviceLoader(loader, "xla", **options)
    return [each for batch in loader for each in loader.gather(results(batch))]


class Loaded:
    """A library's data set, whose content shows only when it is loaded."""

    def __init__(self, items, load=lambda item: item):
        self._items, self._load = items, load

    def __len__(self):
        return len(self._items)

    def __getitem__(self, index):
        return self._load(self._items[index])


class Chosen:
    """A sampler that counts its epochs."""

    def __init__(self, choose):
        self.choose, self.epochs = choose, 0

    def __iter__(self):
        self.epochs += 1
        return iter(self.choose())


class Generated(IterableDataset):
    def __init__(self, generate):
        self.generate = generate

    def __iter__(self):
        return self.generate()


def firsts(samples):
    return torch.tensor([sample[0] for sample in samples])


def augmented(item):
    return item, random.random(), np.random.rand(), torch.rand(2)


@on_shared_ranks()
def test_shards_that_do_not_say_so_are_not_split_again(rank, world):
    part = range(rank, 8, world)
    paths = [Path(str(i)) for i in part]
    objects = [types.SimpleNamespace(file=types.SimpleNamespace(number=i)) for i in part]
    for loader in (
        DataLoader(paths, 2, collate_fn=lambda all: torch.tensor([int(p.name) for p in all])),
        DataLoader(objects, 2, collate_fn=lambda all: torch.tensor([o.file.number for o in all])),
        DataLoader(range(8), batch_sampler=[[0, 1], [2, 3], [4, 5], [6, 7]][rank::world]),
        DataLoader(range(8), batch_sampler=Chosen(lambda: [part[:2], part[2:]])),
        DataLoader(range(8), 2, sampler=Chosen(lambda: random.sample(part, 4))),
        DataLoader(Loaded(part), 2),
        DataLoader(Subset(Loaded(part), range(4)), 2),
        DataLoader(dict(enumerate(part)), 2),
        DataLoader(Loaded(part, augmented), 2, collate_fn=firsts, num_workers=1),
    ):
        with pytest.raises(ValueError, match=r"hold different data.* sharded=True"):
            gathered(loader)
        assert sorted(gathered(loader, sharded=True)) == list(range(8))


@on_shared_ranks()
def test_the_same_samples_in_another_order_are_refused(rank, world):
    order = list(range(8))[:: -1 if rank else 1]
    stream = Generated(lambda: iter(order[2:6] + order[:2] + order[6:]))
    for data in (order, Subset(range(8), order), Loaded(order), stream):
        with pytest.raises(ValueError, match=r"sharded=True.* from one seed"):
            gathered(DataLoader(data, 2))


@on_shared_ranks()
def test_comparing_the_data_leaves_the_random_state_alone(rank, world):
    random.seed(rank)
    before = random.getstate()
    ShardedDeviceLoader(DataLoader(Loaded(range(9), augmented)), "xla")
    assert random.getstate() == before


@on_shared_ranks()
def test_equal_data_is_split_despite_random_augmentation(rank, world):
    def in_a_worker(item):
        assert get_worker_info() is not None
        return augmented(item)

    random.seed(rank)
    for load, workers in ((augmented, 0), (in_a_worker, 1)):
        loader = DataLoader(Loaded(range(9), load), 2, collate_fn=firsts, num_workers=workers)
        assert gathered(loader) == list(range(9))


@on_shared_ranks()
def test_a_random_sampler_is_drawn_once(rank, world):
    random.seed(rank)
    some = Chosen(lambda: random.sample(range(1000), 6))
    assert len(set(seen := gathered(DataLoader(range(1000), 2, sampler=some)))) == len(seen) == 6
    assert some.epochs == 1


@on_shared_ranks()
def test_a_sampler_with_a_private_generator_follows_rank_0(rank, world):
    private = Chosen(lambda: random.Random(rank).sample(range(9), 9))
    order = random.Random(0).sample(range(9), 9)
    assert gathered(DataLoader(range(9), 2, sampler=private)) == order


@on_shared_ranks()
def test_a_sampler_that_cannot_be_copied_needs_the_argument(rank, world):
    loader = DataLoader(range(9), 2, sampler=(i for i in range(9)))
    with pytest.raises(ValueError, match=r"cannot be copied, pass sharded=False"):
        gathered(loader)
    assert gathered(loader, sharded=False) == list(range(9))


@on_shared_ranks()
def test_samples_that_change_need_the_argument(rank, world):
    def noisy(i):
        return i + np.random.default_rng().random() / 2

    for load, collate in (
        (noisy, None),
        (lambda i: (noisy(i), "the same label"), firsts),
        (lambda i: (i, os.getpid()), firsts),
    ):
        loader = DataLoader(Loaded(range(9), load), 2, collate_fn=collate)
        with pytest.raises(ValueError, match=r"augmentation.* sharded=False"):
            gathered(loader)
        assert list(map(int, gathered(loader, sharded=False))) == list(range(9))


@on_shared_ranks()
def test_a_sample_that_fails_does_not_hide_that_the_others_differ(rank, world):
    with pytest.raises(ValueError, match="hold different data"):
        gathered(DataLoader(Loaded(range(rank, 16, world), lambda i: i // i * i), 2))
    with pytest.raises(ValueError, match="could not compare"):
        gathered(DataLoader(Loaded(range(8), lambda i: i // 0), 2))


@on_shared_ranks()
def test_a_collate_fn_that_sorts_loses_no_sample(rank, world):
    def descending(items):
        return torch.tensor(sorted(items, reverse=True))

    def sentences(items):
        """Sample i is 6 + i // 2 times the token i, so lengths tie."""
        return sorted((torch.full((6 + i // 2,), i) for i in items), key=len, reverse=True)

    def masked(items):
        return {"noise": torch.rand(len(items)), "ids": descending(items)}

    for collate, results in (
        (lambda items: torch.tensor(sorted(items)), torch.Tensor.tolist),
        (masked, lambda batch: batch["ids"].tolist()),
        (lambda items: types.SimpleNamespace(ids=descending(items)), lambda b: b.ids.tolist()),
        (lambda items: pad_sequence(sentences(items)), lambda batch: batch[0].tolist()),
        (
            lambda items: pack_sequence(sentences(items)),
            lambda batch: batch.data.tolist()[: int(batch.batch_sizes.tolist()[0])],
        ),
    ):
        for data, settings in (
            (range(7), {"batch_size": 4}),
            (Generated(lambda: iter(range(7))), {"batch_size": 4}),
            (range(7), {"batch_sampler": [[0, 1, 2, 3, 4], [5, 6]]}),
            (range(7), {"batch_size": 4, "sampler": DistributedSampler(range(7))}),
        ):
            loader = DataLoader(data, collate_fn=collate, **settings)
            assert sorted(gathered(loader, results)) == list(range(7))


@on_shared_ranks()
def test_equal_samples_are_not_taken_for_padding(rank, world):
    equal = [0, 0, 0, 0, 1, 1, 2]  # Rank 1 has two equal samples besides the copy.
    assert gathered(DataLoader(equal, 4, collate_fn=torch.tensor)) == equal
    descending = DataLoader(equal, 4, collate_fn=lambda x: torch.tensor(sorted(x, reverse=True)))
    assert gathered(descending) == [0, 0, 0, 0, 2, 1, 1]


@on_shared_ranks()
def test_rows_are_told_from_columns(rank, world):
    # Two classes, and the last step has two rows on each rank.
    loader = ShardedDeviceLoader(DataLoader(range(12), 4), "xla")
    for ids, batch in zip(torch.arange(12).split(8), loader, strict=True):
        mine, both = batch.cpu(), [ids.tolist(), (-ids).tolist()]
        scores, expected = torch.stack([mine, -mine], 1), torch.stack([ids, -ids], 1).tolist()
        assert [row.tolist() for row in loader.gather(list(scores), samples=True)] == expected
        assert [column.tolist() for column in loader.gather((mine, -mine))] == both
        assert [column.tolist() for column in loader.gather([mine, -mine.float()])] == both
        assert loader.gather(scores.tolist()) == expected
        if len(mine) == 4:  # These forms would change their meaning in the last step.
            for unclear in (tuple(scores), scores.T.tolist(), [mine]):
                with pytest.raises(ValueError, match="several results in a tuple or a dict"):
                    loader.gather(unclear)
            assert [row.tolist() for row in loader.gather(list(scores))] == expected
            assert [column.tolist() for column in loader.gather([mine, -mine])] == both


@on_shared_ranks()
def test_a_list_that_may_be_rows_or_columns_is_refused(rank, world):
    loader = ShardedDeviceLoader(DataLoader(range(4), 2), "xla")
    for batch in loader:
        with pytest.raises(ValueError, match=r"whether x\['scores'\] holds.* samples=True"):
            loader.gather({"scores": list(torch.zeros(2, 2))})
        assert [column.tolist() for column in loader.gather((batch, batch))] == [[0, 1, 2, 3]] * 2


@on_shared_ranks()
def test_padding_tells_samples_from_channels(rank, world):
    # Batches for detection. Rank 1's has 3 samples, as many as there are channels and boxes.
    def sample(i):
        return torch.full((3, 5, 5), i), {"boxes": torch.full((3, 4), i)}

    def collate(samples):
        images, targets = zip(*samples, strict=True)
        return list(images), torch.stack(images), list(targets), torch.ones(3)

    data = DataLoader(Loaded(range(4 - rank), sample), 4, collate_fn=collate)
    (batch,) = ShardedDeviceLoader(data, "xla", sharded=True)
    expected = collate(map(sample, [0, 1, 2, 2 if rank else 3]))
    torch.testing.assert_close(batch, expected, check_device=False)


class Own(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


@on_shared_ranks()
def test_a_distributed_sampler_is_undone_in_any_loader(rank, world):
    sampler = DistributedSampler(range(7), shuffle=False)
    lists = DataLoader(torch.arange(7), None, sampler=BatchSampler(sampler, 3, False))
    assert gathered(lists) == list(range(7))
    for size in (2, 3):
        even = Own(range(8), size, sampler=DistributedSampler(range(8), shuffle=False))
        assert gathered(even) == list(range(8))
    ready = torch.arange(13).split(2)
    assert gathered(DataLoader(ready, None, sampler=sampler)) == list(range(13))


@on_shared_ranks()
def test_gathering_raises_if_the_padding_is_in_doubt(rank, world):
    class Reversed(DistributedSampler):
        def __iter__(self):
            return reversed(list(super().__iter__()))

    class Batcher(BatchSampler):
        pass

    sampler = DistributedSampler(range(7), shuffle=False)
    for loader in (
        Own(range(7), 2, sampler=sampler),
        DataLoader(range(7), 2, sampler=Reversed(range(7))),
        DataLoader(range(7), batch_sampler=Batcher(sampler, 2, False)),
    ):
        with pytest.raises(ValueError, match="Leave the sampler out"):
            gathered(loader)
        assert len(list(ShardedDeviceLoader(loader, "xla"))) == 2  # Training needs no gather.


@on_shared_ranks()
def test_a_distributed_sampler_must_cover_the_data(rank, world):
    for replicas, place in ((2, 0), (4, rank)):
        with pytest.raises(ValueError, match=r"read the shards.* sharded=True"):
            gathered(DataLoader(range(8), sampler=DistributedSampler(range(8), replicas, place)))


@on_shared_ranks(4)
def test_ranks_with_the_same_place_in_a_sampler_may_hold_different_data(rank, world):
    for replicas in (1, 2):  # Each rank, or each host of two, has its own files.
        part = range(rank // replicas, 16, world // replicas)
        loader = DataLoader(part, 2, sampler=DistributedSampler(part, replicas, rank % replicas))
        with pytest.raises(ValueError, match="sharded=True"):
            gathered(loader)
        assert sorted(gathered(loader, sharded=True)) == list(range(16))


@on_shared_ranks()
def test_a_stream_stays_alike_beside_another_loader(rank, world):
    def augment(item):
        for _ in range(3):
            random.random()
            time.sleep(0.001 * (1 + rank))
        return item

    def shuffled():
        items = list(range(40))
        while items:
            time.sleep(0.002)
            yield items.pop(random.randrange(len(items)))

    other = ShardedDeviceLoader(DataLoader(Loaded(range(400), augment), 2), "xla")
    stream, seen = ShardedDeviceLoader(DataLoader(Generated(shuffled), 2), "xla"), []
    for _, batch in zip(other, stream, strict=False):
        seen += stream.gather(batch.tolist())
    assert sorted(seen) == list(range(40))


@on_shared_ranks()
def test_streams_that_part_fail(rank, world):
    def parting():
        yield from range(4)
        yield from random.Random(rank).sample(range(4, 40), 36)

    for workers in (0, 1):
        with pytest.raises(CollectiveError, match="disagree on the items of the stream"):
            gathered(DataLoader(Generated(parting), 2, num_workers=workers))


def test_a_stuck_read_does_not_hold_up_other_loaders(monkeypatch):
    monkeypatch.setattr(randomness, "_PATIENCE_SECONDS", 0.1)
    began, go_on = threading.Event(), threading.Event()

    def stuck():
        began.set()
        yield go_on.wait(30)

    thread = threading.Thread(target=list, args=(randomness.each_within(randomness.turn, stuck()),))
    thread.start()
    began.wait()
    with randomness.Generators(3).in_use():
        drawn, was_stuck = random.random(), thread.is_alive()
    go_on.set()
    thread.join()
    assert (drawn, was_stuck) == (random.Random(3).random(), True)
