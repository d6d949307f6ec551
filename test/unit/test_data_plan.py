"""Properties of the loader's arithmetic, and of its view of nested batches."""

import collections
import dataclasses
import datetime
import json
import random
import types
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, pad_sequence, unpack_sequence
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler

from torch_xla_ext.data import columns, digests, plan, randomness, torch_loader

pytestmark = pytest.mark.quick

counts, worlds, sizes = st.integers(0, 90), st.integers(1, 9), st.integers(1, 7)


def gathered(batches, shares):
    assert len({len(batch) for batch in batches}) == 1
    rows = [item for batch in batches for item in batch]
    return [rows[i] for i in plan.order(shares, len(batches[0]))]


@given(counts, worlds, sizes)
def test_dealing_and_gathering_gives_each_sample_once_in_order(count, world, size):
    steps, seen, padding = list(plan.chunks(range(count), world * size)), [], []
    for step in steps:
        taken = [plan.take(plan.split(step, world), rank) for rank in range(world)]
        assert all(1 <= len(batch) == share.rows <= size for batch, share in taken)
        assert all(set(batch) <= set(step) for batch, _ in taken)
        seen += gathered(*zip(*taken, strict=True))
        padding.append(sum(share.rows - share.real for _, share in taken))
    assert seen == list(range(count))
    assert not any(padding[:-1])
    assert sum(padding) == -count % world  # No less would do.


@given(st.lists(sizes, min_size=1, max_size=6), st.integers(0, 3))
def test_batches_of_different_sizes_stay_whole(lengths, idle_ranks):
    batches = [[(i, j) for j in range(length)] for i, length in enumerate(lengths)]
    taken = [plan.take(batches, rank) for rank in range(len(batches) + idle_ranks)]
    for batch, (mine, _) in zip(batches, taken, strict=False):
        assert set(mine) == set(batch)
    assert gathered(*zip(*taken, strict=True)) == [item for batch in batches for item in batch]


@given(st.integers(1, 60), worlds, sizes, st.booleans())
def test_a_distributed_sampler_is_undone(count, world, size, drop_last):
    ranks = range(world)
    samplers = [DistributedSampler(range(count), world, r, False, 0, drop_last) for r in ranks]
    seen, done = [], 0
    for batches in zip(*(BatchSampler(each, size, False) for each in samplers), strict=True):
        rows = len(batches[0])
        seen += gathered(batches, [plan.dealt_share(rows, done, each) for each in samplers])
        done += rows
    assert seen == list(range(count - count % world if drop_last else count))


Pair = collections.namedtuple("Pair", "ids names")


@dataclasses.dataclass(frozen=True)
class Batch:
    pair: Pair
    extra: dict


def padded(batch, have, longest, rows):
    outline = columns.Layout((rows,), (0,)).outline(longest)
    return columns.pad(batch, columns.Layout((have,), (0,)), rows, outline)


@given(sizes, st.integers(1, 9))
def test_resizing_repeats_the_rows_of_every_column(rows, more):
    def make(ids):
        names = tuple(f"s{i}" for i in ids)
        extra = {"both": [torch.tensor(ids), names], "array": np.array(ids), "task": "sum"}
        return Batch(Pair(torch.tensor(ids)[:, None].repeat(1, rows), list(names)), extra)

    batch = make(range(rows))
    assert columns.count_rows(batch, 0) == rows
    resized = padded(batch, rows, make(range(50, 50 + rows + more)), rows + more)
    assert repr(resized) == repr(make([min(i, rows - 1) for i in range(rows + more)]))


def stacked(samples, noise):
    rows = pad_sequence(samples, batch_first=True)
    return {"rows": rows, "noise": torch.tensor([noise.random() for _ in samples])}


def unstack(batch):
    return [row[row > 0] for row in batch["rows"]]


def joined(samples, noise):
    return torch.cat(samples), [len(sample) for sample in samples]


FORMS = [
    (stacked, unstack),
    (lambda samples, _: pad_sequence(samples), lambda batch: unstack({"rows": batch.T})),
    (lambda samples, _: pack_sequence(samples, False), unpack_sequence),
    (lambda samples, _: types.SimpleNamespace(rows=samples), lambda batch: batch.rows),
    (joined, lambda batch: batch[0].split(batch[1])),
]


@given(
    st.lists(st.tuples(st.integers(1, 3), st.integers(1, 5)), min_size=2, max_size=5),
    st.integers(1, 3),
    st.sampled_from(FORMS),
    st.booleans(),
    st.randoms(use_true_random=False),
)
def test_the_real_samples_come_first_whatever_collate_fn_does(items, more, form, shuffles, noise):
    """Samples may be equal, and as long as either batch."""
    join, split = form

    def collate(items):
        items = noise.sample(items, len(items)) if shuffles else items
        return join([torch.full((length,), value) for value, length in items], noise)

    rows, batch = len(items) + more, collate(items)
    result = padded(batch, len(items), collate((items * rows)[:rows]), rows)
    found = [(int(row[0]), len(row)) for row in split(batch if result is None else result)]
    assert sorted(found[: len(items)]) == sorted(items)
    assert len(found) == rows or (join is joined and result is None)


@given(st.integers(0, 99), st.integers(0, 99), st.integers(0, 9), st.none() | st.integers(0, 9))
def test_a_record_repeats_an_epoch_s_draws(first_seed, second_seed, earlier_epochs, common_seed):
    def epoch(loader, record):
        state = randomness.Draws(torch_loader.generators(loader), common_seed, record)
        with state.opening():
            found = [torch.cat(list(loader)).tolist(), random.random(), np.random.normal()]
        with state.later().in_use():
            return [*found, random.random()], json.loads(json.dumps(state.record))

    def job(seed):
        randomness.seed_all(seed)
        return DataLoader(range(9), 2, True, generator=torch.Generator().manual_seed(seed))

    with randomness.Generators(0).in_use():
        loader = job(first_seed)
        expected, record = [epoch(loader, None) for _ in range(earlier_epochs + 1)][-1]
        loader, before = job(second_seed), randomness.save(randomness._GLOBAL)
        assert epoch(loader, record) == (expected, record)
        assert randomness.save(randomness._GLOBAL) == before


def test_a_digest_follows_the_content_only():
    def item(value):
        return {"x": torch.tensor([[1, 2], [3, value]]).bfloat16().T[0], "y": object()}

    assert digests.digest(item(4)) == digests.digest(dict(reversed(item(5).items())))
    values = [torch.tensor(1), torch.tensor(2), np.array([3]), "a", 1.5, np.array(["b"], object)]
    for i in (1, 2):
        cyclic = types.SimpleNamespace(number=i)
        cyclic.me = cyclic
        values += [Path(str(i)), cyclic, uuid.UUID(int=i), datetime.date(2020, 1, i), {i}]
        values += [[i, 3 - i], {"a": i, "b": 3 - i}, torch.full((10_000,), i)]
    for digest in (digests.digest, digests.glimpse):
        assert len(set(map(digest, values))) == len(values)
