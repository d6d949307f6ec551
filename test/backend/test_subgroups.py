"""The calls of torch.distributed that tie a group to a device."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives as functional

from harness import on_shared_ranks, same


def total(group):
    dist.all_reduce(x := torch.tensor([10.0 ** dist.get_rank()]).to("xla"), group=group)
    return x.item()


@on_shared_ranks(4)
def test_a_group_has_a_backend_for_the_device(rank, world):
    group = dist.new_group([1, 3], device_id=(device := torch.device("xla", rank)))
    if rank % 2:
        assert {each.type for each in group._device_types} == {"cpu", "xla"}
        assert (group._get_backend(device).name(), total(group)) == ("xlax", 1010)
    with pytest.raises(ValueError, match="got xla:7"):
        dist.new_group(device_id=torch.device("xla", 7))


@on_shared_ranks(4)
def test_a_split_counts_in_its_parents_ranks(rank, world):
    half = dist.split_group(split_ranks=[[2, 0], [1, 3]], group_desc="half")
    assert (half.rank(), half.group_desc, total(half)) == (rank // 2, "half", [101, 1010][rank % 2])
    x = torch.tensor([float(rank)]).to("xla")
    same(functional.all_gather_tensor(x, 0, half), [rank % 2, rank % 2 + 2])
    if rank % 2:  # The other half knows nothing of this.
        last = dist.split_group(half, [[1]])
        assert last is None if rank == 1 else total(last) == 1000
    dist.destroy_process_group(half)
    pair = dist.new_group([0, 1])
    assert rank > 1 or total(pair) == 11
    for wrong in (None, [[]], [[0, 1], [1, 2]], [[4]]):
        with pytest.raises(ValueError, match="ranks 0 to 3 at most once"):
            dist.split_group(split_ranks=wrong)
