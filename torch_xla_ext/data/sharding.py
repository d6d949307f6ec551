"""Settles whether each rank's loader holds its own part of the data, or all of it."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils import data

from torch_xla_ext.data import digests, randomness, torch_loader
from torch_xla_ext.data.host_group import HostGroup

# How many indices of a sampler, and samples of a data set, the ranks compare.
_INDICES, _SAMPLES = 100_000, 16
ADVICE = (
    "If each rank has its own part, pass sharded=True to ShardedDeviceLoader. Otherwise build and "
    "shuffle the data from one seed on all ranks."
)


def distributed_sampler(loader: Any) -> Any:
    found = (x for x in torch_loader.parts(loader) if isinstance(x, data.DistributedSampler))
    return next((each for each in found if each.num_replicas > 1), None)


def _trial(loader: Any) -> tuple[bytes, list[bytes]]:
    """Digests of the keys that the sampler draws, and of some samples; empty if one fails."""
    sampler = torch_loader.sampler(loader)
    keys: Sequence[Any] = ()
    if type(sampler) in (data.SequentialSampler, data.RandomSampler):
        keys = digests.spread(len(sampler.data_source), _SAMPLES)
    else:
        with contextlib.suppress(Exception):  # It may count epochs, or be readable only once.
            twin = copy.deepcopy(sampler, {id(loader.dataset): loader.dataset})
            drawn = itertools.chain.from_iterable(twin) if sampler is loader.batch_sampler else twin
            keys = sorted(torch_loader.plain_keys(itertools.islice(drawn, _INDICES)), key=repr)
    reader = torch_loader.like(
        loader,
        batch_sampler=[[keys[i]] for i in digests.spread(len(keys), _SAMPLES)],
        collate_fn=digests.digest,
        generator=torch.Generator().manual_seed(0),
        # A file that the data set opened in this process would be shared by all workers.
        num_workers=min(loader.num_workers, 1),
        persistent_workers=False,
        worker_init_fn=functools.partial(randomness.start_worker_alike, loader.worker_init_fn),
    )
    samples, found = iter(reader), [b""] * len(reader)
    for i in range(len(reader)):
        with contextlib.suppress(Exception):  # The error belongs to the step that needs the sample.
            found[i] = next(samples)
    return digests.digest(digests.indices(keys)), found


def is_sharded(loader: Any, group: HostGroup, sharded: bool | None) -> bool:
    """A collective. Streams are compared later, as they are read."""
    sampler = distributed_sampler(loader)
    note = f"{sharded=}" + (f", a DistributedSampler for {sampler.num_replicas}" if sampler else "")
    group.require_equal(group.exchange(note), "the loader's sharding", "Make it equal.")
    if sampler and (sharded is None or group.is_subgroup):
        shards = sorted(group.exchange(sampler.rank))
        if shards != list(range(sampler.num_replicas)):
            raise ValueError(
                f"The group's {group.size} ranks read the shards {shards} of a DistributedSampler "
                f"for {sampler.num_replicas}. Give it group.size() and group.rank() of the group= "
                "that splits the data. Without a group, sharded=True takes the shards as they are."
            )
    if sharded or (sampler and sharded is None):
        return True
    sizes = map(torch_loader.length, (loader, getattr(loader, "dataset", None)))
    note = "{} batches of {} items".format(*sizes) + (f", shard {sampler.rank}" if sampler else "")
    group.require_equal(group.exchange(note), "what the loader holds", ADVICE)
    if sharded is None and group.size > 1 and torch_loader.has_indices(loader):
        with randomness.Generators(0).in_use():
            keys, samples = zip(*group.ask(lambda: _trial(loader)), strict=True)
        loaded = [set(sample) for sample in zip(*samples, strict=False) if all(sample)]
        is_equal = len(set(keys)) == 1 and {*map(len, loaded)} == {1}
        if not is_equal and torch_loader.length(loader) != 0:
            raise ValueError(
                "The ranks hold different data, hold it in different orders, or could not compare "
                f"it. {ADVICE} If it differs only by random augmentation, or its sampler cannot be "
                "copied, pass sharded=False."
            )
    return False
