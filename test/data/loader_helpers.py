"""Data sets and checks that the tests of ShardedDeviceLoader share."""

import itertools
import random
import time

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import (
    DataLoader,
    IterableDataset,
)

from torch_xla_ext import ShardedDeviceLoader


def sharded(data, batch_size=2, **settings):
    return ShardedDeviceLoader(DataLoader(data, batch_size, **settings), "xla")


def own_part(data, batch_size=2, **settings):
    return ShardedDeviceLoader(DataLoader(data, batch_size, **settings), "xla", sharded=True)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def epoch(loader):
    """This rank's batches and the gathered samples. All ranks must have seen the same shapes."""
    mine, gathered = [], []
    for batch in loader:
        assert batch.is_xla
        mine.append(batch.tolist())
        gathered += loader.gather(batch.cpu()).tolist()
    summary = [len(batch) for batch in mine], gathered
    assert everyones(summary) == [summary] * dist.get_world_size()
    return mine, gathered


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


class Numbers(IterableDataset):
    """`shuffle(n)` picks the next of the n items that are left."""

    def __init__(self, items, shuffle=None):
        self.items, self.shuffle = list(items), shuffle

    def __iter__(self):
        items = list(self.items)
        while items:  # It draws at every item, not only at the start.
            yield items.pop(self.shuffle(len(items)) if self.shuffle else 0)


class SizedNumbers(Numbers):
    def __len__(self):
        return len(self.items)


class Drawing:
    """A sampler that draws from a global generator for each index."""

    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(Numbers(self.items, random.randrange))


class Private(Numbers):
    def __init__(self, items, generator):
        super().__init__(items, lambda n: int(generator.random() * n))
        self.generator = generator


class Subclass(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class Computed:
    def __init__(self, count, function):
        self.count, self.function = count, function

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


def gathered(loader, results=torch.Tensor.cpu, steps=None):
    """All ranks' results in one pass, or in its first `steps`."""
    batches = itertools.islice(loader, steps)
    return [each for batch in batches for each in loader.gather(results(batch)).tolist()]
