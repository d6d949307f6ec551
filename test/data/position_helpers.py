"""The loaders, for 2 ranks, whose positions are stored in `positions/`."""

import json
import random
import types
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from loader_helpers import Computed, Drawing, Numbers, Private, Subclass


def ids(batch):
    return (batch["id"] if isinstance(batch, dict) else batch).cpu().long()


def noisy(items):
    return torch.tensor(items) + random.random() / 2


def records(count):
    def record(i):
        owner = types.SimpleNamespace(number=i)
        return {"id": i, "x": torch.full((5000,), i), "a": np.array([i]), "t": [f"s{i}", owner]}

    return Numbers(map(record, range(count)))


def only_ids(items):
    return {"id": torch.tensor([item["id"] for item in items])}


def sampler_in_epoch_3(count):
    sampler = DistributedSampler(range(count))
    sampler.set_epoch(3)
    return sampler


def declared(rank):
    data = Numbers(range(rank, 19, 2), random.randrange)
    data.rank, data.world_size = rank, 2
    return data


def loaders(rank):
    """By name, a loader and the `sharded` that it needs."""
    part, private = range(rank, 19, 2), torch.Generator().manual_seed(rank)
    stream, shard = Numbers(range(19), random.randrange), Numbers(part, random.randrange)
    ready = torch.arange(19).split(2)
    return {
        "shuffled": (DataLoader(range(19), 2, True), None),
        "workers": (DataLoader(range(19), 2, True, num_workers=1), None),
        "generator": (DataLoader(range(19), 2, True, generator=private), None),
        "long": (DataLoader(range(150), 1, sampler=Drawing(range(150))), None),
        "own collate_fn": (DataLoader(range(19), 4, collate_fn=noisy), None),
        "batch sampler": (DataLoader(range(9), batch_sampler=[[0, 1, 2], [3], [4], [5, 6]]), None),
        "ready-made": (DataLoader(ready, None, True), None),
        "stopped": (DataLoader(Computed(20, lambda i: next(iter([i][: i != 6]))), 2), False),
        "distributed sampler": (DataLoader(range(19), 2, sampler=sampler_in_epoch_3(19)), None),
        "distributed sampler, own collate_fn": (
            DataLoader(range(19), 5, sampler=sampler_in_epoch_3(19), collate_fn=noisy),
            None,
        ),
        "distributed sampler, lists": (
            DataLoader(
                torch.arange(19), None, sampler=BatchSampler(sampler_in_epoch_3(19), 2, False)
            ),
            None,
        ),
        "shard": (DataLoader(part, 2, True), True),
        "stream": (DataLoader(stream, 2, collate_fn=noisy), None),
        "stream in a worker": (DataLoader(stream, 2, collate_fn=noisy, num_workers=1), None),
        "stream of records": (DataLoader(records(19), 2, collate_fn=only_ids), None),
        "stream with a generator": (
            DataLoader(Private(range(19), np.random.default_rng(1)), 2),
            None,
        ),
        "stream of batches": (DataLoader(Numbers(ready, random.randrange), None), None),
        "subclass": (Subclass(range(19), 2, True), None),
        "sharded stream": (DataLoader(shard, 2, collate_fn=noisy), True),
        "sharded stream in a worker": (DataLoader(shard, 2, num_workers=1), True),
        "sharded subclass": (Subclass(part, 2, True), True),
        "stream that names its rank": (DataLoader(declared(rank), 2), True),
    }


def stored():
    """Each case has the state that commit 429a07a saved, and the samples that it gave after it.

    With "guessed", that commit had no `sharded` argument to go by. The generators' long states are
    stored once, by name.
    """
    folder = Path(__file__).parent / "positions"
    states = json.loads((folder / "generators.json").read_text())
    for case in json.loads((folder / "version_1.json").read_text()):
        records = [{k: states[v] for k, v in each.items()} for each in case["state"]["generators"]]
        case["state"]["generators"] = json.dumps(records)
        yield case
