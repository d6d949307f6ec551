"""`state_dict` and `load_state_dict` of ShardedDeviceLoader."""

import io
import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.utils.data import DataLoader, DistributedSampler

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import on_ranks, on_shared_ranks, run_ranks, shared_dir
from loader_helpers import (
    Computed,
    Drawing,
    Numbers,
    Private,
    Subclass,
    everyones,
    gathered,
    seed,
    sharded,
)
from position_helpers import ids, loaders, stored


def own(items):
    """Uneven shards."""
    return [i for i in items if i % 5 % dist.get_world_size() == dist.get_rank()]


def with_generator(items, size):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return DataLoader(items, size, True, generator=generator)


KINDS = {
    "shuffled": lambda items, size: DataLoader(items, size, True),
    "generator": with_generator,
    "workers": lambda items, size: DataLoader(items, size, True, num_workers=1),
    "drawing sampler": lambda items, size: DataLoader(range(30), size, sampler=Drawing(items)),
    "ready-made": lambda items, size: DataLoader(torch.tensor(items).split(size), None, True),
    "subclass": lambda items, size: Subclass(items, size, True),
    "stream": lambda items, size: DataLoader(Numbers(items, np.random.randint), size),
    "stream in a worker": lambda items, size: DataLoader(
        Numbers(items, random.randrange), size, num_workers=1
    ),
    "Python's generator": lambda items, size: DataLoader(Private(items, random.Random(1)), size),
    "NumPy's generator": lambda items, size: DataLoader(
        Private(items, np.random.default_rng(1)), size
    ),
}


def saved(loader):
    """Rank 0's state, as it comes out of a file."""
    states, file = everyones(loader.state_dict()), io.BytesIO()
    assert states == [states[0]] * len(states)
    torch.save(states[0], file)
    file.seek(0)
    return torch.load(file, weights_only=True)


@pytest.mark.parametrize("kind", KINDS)
@on_shared_ranks(3)
def test_an_epoch_goes_on_as_if_it_had_not_been_interrupted(rank, world, kind):
    """Random sizes and places, in the first or a later epoch, with two restarts under new seeds."""
    cases = random.Random(kind)
    for is_sharded in (None, True):
        items, size = list(range(cases.randint(3, 30))), cases.randint(1, 4)
        mine = own(items) if is_sharded else items
        first, *others = (
            ShardedDeviceLoader(KINDS[kind](mine, size), "xla", sharded=is_sharded)
            for _ in range(3)
        )
        seed(cases.randrange(99) + rank)
        for _ in range(cases.randrange(2)):
            gathered(first)
        steps = [(first.gather(batch.tolist()), saved(first)) for batch in first]
        assert sorted(i for found, _ in steps for i in found) == items
        done = cases.randrange(len(steps))
        state = steps[done][1]
        for loader, limit in zip(others, (1, None), strict=True):
            seed(cases.randrange(99, 999) + rank)
            loader.load_state_dict(state)
            expected = [i for found, _ in steps[done + 1 :][:limit] for i in found]
            assert gathered(loader, steps=limit) == expected
            if expected:
                state, done = saved(loader), done + 1
        assert sorted(gathered(loader)) == items


@on_shared_ranks(3)
def test_a_long_epoch_does_not_depend_on_what_the_loop_draws(rank, world):
    def make():
        return sharded(range(420), 1, sampler=Drawing(range(420)))

    before, after, seen = make(), make(), []
    for _, batch in zip(range(100), before, strict=False):
        seen += batch.tolist()
        random.random()
    after.load_state_dict(saved(before))
    seen += [batch.item() for batch in after]
    assert sorted(i for each in everyones(seen) for i in each) == list(range(420))


@on_shared_ranks(3)
def test_skipped_samples_are_not_loaded_and_the_random_state_is_left_alone(rank, world):
    read = []
    plain = DataLoader(Computed(12, lambda i: read.append(i) or i), 1, True)
    before, after = (ShardedDeviceLoader(plain, "xla", sharded=False) for _ in range(2))
    states = [before.state_dict() for _ in before]
    read.clear()
    state = torch.get_rng_state()
    after.load_state_dict(states[2])
    assert after.state_dict() == states[2]
    assert [batch.item() for batch in after] == read and len(read) == 1
    assert torch.equal(torch.get_rng_state(), state)
    assert (after.state_dict()["epoch"], after.state_dict()["step"]) == (1, 0)


@on_shared_ranks(3)
def test_a_distributed_sampler_gets_its_epoch_back(rank, world):
    def make():
        sampler = DistributedSampler(range(16))
        return sampler, sharded(range(16), sampler=sampler)

    (sampler, before), (fresh, after) = make(), make()
    sampler.set_epoch(7)
    whole, first = gathered(before), gathered(before, steps=1)
    after.load_state_dict(saved(before))
    fresh.set_epoch(8)
    with pytest.raises(ValueError, match="cannot resume epoch 1: its first 1 steps"):
        next(iter(after))
    after.load_state_dict(saved(before))
    assert first + gathered(after) == whole


@on_shared_ranks(3)
def test_a_generator_goes_on_between_epochs(rank, world):
    before, after = (ShardedDeviceLoader(with_generator(range(20), 2), "xla") for _ in range(2))
    first = gathered(before)
    after.load_state_dict(saved(before))
    assert gathered(after) == gathered(before) != first


@pytest.mark.filterwarnings("ignore:.*StopIteration")
@on_shared_ranks()
def test_positions_of_version_1_resume(rank, world):
    alone = [dist.new_group([0]), dist.new_group([1])][rank]
    for case in stored():
        state, found = case["state"], []
        for steps in (1, None):  # What is saved after resuming must resume too.
            seed(99 + rank)
            plain, is_sharded = loaders(rank)[case["loader"]]
            group = alone if case.get("group") else None
            loader = ShardedDeviceLoader(plain, "xla", group=group, sharded=is_sharded)
            loader.load_state_dict(state)
            found += gathered(loader, ids, steps)
            state = loader.state_dict()
            if not found:
                break
        assert found == case["rest"], case["loader"]


@on_shared_ranks(3)
def test_an_epoch_that_stop_iteration_ended_stays_ended(rank, world):
    plain = DataLoader(Computed(30, lambda i: next(iter([] if i == 8 else [i]))), 2)
    loader = ShardedDeviceLoader(plain, "xla", sharded=False)
    with pytest.warns(UserWarning, match="StopIteration"):
        states = [loader.state_dict() for _ in loader]
    loader.load_state_dict(states[-1])
    assert gathered(loader) == []


@on_shared_ranks(3)
def test_another_order_is_refused(rank, world):
    before = sharded(range(30))
    gathered(before, steps=2)
    for after in (
        sharded(range(30), 3),
        sharded(range(30), shuffle=True),
        sharded(range(5)),
        sharded(Numbers(range(30))),
    ):
        after.load_state_dict(before.state_dict())
        for _ in range(2):
            with pytest.raises(ValueError, match="now hold other samples"):
                next(iter(after))


@on_ranks()  # Its persistent workers outlive it.
def test_persistent_workers_resume_unless_they_shuffle(rank, world):
    def interrupted(data, **settings):
        before, after = (
            sharded(data, num_workers=1, persistent_workers=True, **settings) for _ in range(2)
        )
        gathered(before)
        first = gathered(before, steps=2)
        after.load_state_dict(before.state_dict())
        return sorted(first + gathered(after))

    assert interrupted(range(19), shuffle=True) == list(range(19))
    assert interrupted(Numbers(range(19))) == list(range(19))
    with pytest.raises(ValueError, match="persistent workers"):
        interrupted(Numbers(range(19), random.randrange))


@on_shared_ranks(3)
def test_all_ranks_must_load_the_state(rank, world):
    before, after = sharded(range(30)), sharded(range(30))
    gathered(before, steps=2)
    if rank != 1:
        after.load_state_dict(before.state_dict())
    with pytest.raises(CollectiveError, match="rank 1: epoch 0, step 0"):
        next(iter(after))


@on_shared_ranks(3)
def test_bad_states_are_refused(rank, world):
    loader = sharded(range(30))
    steps = iter(loader)
    next(steps)
    state = json.loads(json.dumps(loader.state_dict()))
    for bad, error, text in (
        ("loader.pt", TypeError, "expected a dict, got str"),
        (state | {"version": 2}, ValueError, "of version 1, got version 2"),
        ({"loader": state}, ValueError, r"'version', got only the keys \['loader'\]"),
        (state | {"step": -1}, ValueError, "whole number as the state's 'step', got -1"),
        (state | {"ranks": 2}, ValueError, "a group of 3, got one that a group of 2 saved"),
    ):
        with pytest.raises(error, match=text):
            loader.load_state_dict(bad)
    loader.load_state_dict(state)
    with pytest.raises(RuntimeError, match="ended with load_state_dict"):
        next(steps)
    assert gathered(loader) == list(range(6, 30))


@on_shared_ranks(3)
def test_it_is_stateful_for_distributed_checkpoint(rank, world):
    before, after = (sharded(range(20), shuffle=True) for _ in range(2))
    first = gathered(before, steps=2)
    dcp.save({"loader": before}, checkpoint_id=shared_dir() / "checkpoint")
    dcp.load({"loader": after}, checkpoint_id=shared_dir() / "checkpoint")
    assert sorted(first + gathered(after)) == list(range(20))


@pytest.mark.quick
def test_a_new_job_goes_on_where_the_last_one_ended():
    def job(state, steps):
        def main(rank, world):
            torch.seed()
            loader = sharded(range(21), shuffle=True)
            if state:
                loader.load_state_dict(state)
            return gathered(loader, steps=steps), loader.state_dict()

        return main

    first, state = run_ranks(job(None, 2))[0]
    rest, state = run_ranks(job(state, None))[0]
    assert (len(first), sorted(first + rest)) == (8, list(range(21)))
    whole, state = run_ranks(job(state, None), 1)[0]  # Between epochs the size may change.
    assert (sorted(whole), state["epoch"]) == (list(range(21)), 2)
