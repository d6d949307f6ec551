"""Short steps and odd batches under SPMD: 2 processes with 2 devices each."""

import pytest
import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import on_shared_ranks, same
from loader_helpers import gathered, sharded

under_spmd = on_shared_ranks(backend=None, env={"CPU_NUM_DEVICES": 4})


def start():
    if not dist.is_initialized():
        xr.use_spmd()
        dist.init_process_group("xlax")


@under_spmd
def test_each_tensor_keeps_its_axis_in_a_short_step(rank, world):
    def collate(items):
        ids = torch.tensor(items)
        return ids.repeat(5, 1), torch.stack([ids, -ids], 1), torch.tensor([7, 8])

    start()
    loader = ShardedDeviceLoader(DataLoader(range(12), 4, collate_fn=collate), "xla", batchdim=1)
    for ids, (tokens, labels, weights) in zip(torch.arange(12).split(8), loader, strict=True):
        same(tokens, ids.repeat(5, 1))
        same(loader.gather(labels + 0, dim=0), torch.stack([ids, -ids], 1))
        same(weights, [7, 8])


@under_spmd
def test_a_noisy_batch_is_padded_and_resumed(rank, world):
    def make():
        return sharded(range(15), 4, collate_fn=lambda x: torch.tensor(x) + torch.rand(len(x)) / 2)

    start()
    before, after = make(), make()
    first = gathered(before, steps=1)
    after.load_state_dict(before.state_dict())
    assert list(map(int, first + gathered(after))) == list(range(15))


@under_spmd
def test_what_cannot_form_one_batch_is_refused(rank, world):
    def two_views(items):
        return torch.tensor(items * 2)

    start()
    with pytest.raises(CollectiveError, match="drop_last=True"):
        list(sharded(range(7), 4, collate_fn=two_views))
    with pytest.raises(ValueError, match="is a PackedSequence"):
        list(sharded(list(torch.ones(4, 3)), collate_fn=pack_sequence))
    alone = [dist.new_group([0]), dist.new_group([1])][rank]
    with pytest.raises(ValueError, match="expected a group of all ranks"):
        ShardedDeviceLoader(DataLoader(range(4)), "xla", group=alone)
