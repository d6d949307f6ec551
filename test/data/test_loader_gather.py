"""`ShardedDeviceLoader.gather`."""

import collections
import dataclasses
import re

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
)

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import on_shared_ranks, same
from loader_helpers import (
    sharded,
)

pytestmark = pytest.mark.quick


Pair = collections.namedtuple("Pair", "double texts")


@dataclasses.dataclass
class Result:
    pair: Pair
    missing: None = None


class Custom:
    def __init__(self, items):
        self.ids = torch.tensor(items)


@on_shared_ranks()
def test_gather_keeps_the_structure(rank, world):
    def results(ids):
        numbers = ids.tolist()
        texts = [f"s{i}" for i in numbers]
        return {
            "result": Result(Pair(ids[:, None] * torch.ones(2, device=ids.device), texts)),
            "two columns": [ids, ids > 3],
            "collated": [ids, tuple(texts)],
            "mapping": collections.UserDict(cpu=ids.cpu(), array=np.array(texts)),
            "records": [{"id": i, "vector": torch.zeros(2), "text": "t"} for i in numbers],
            "rows": [[i, i] for i in numbers],
        }

    loader = sharded(range(11))
    for ids, batch in zip(torch.arange(11).split(4), loader, strict=True):
        gathered = loader.gather(results(batch))
        assert gathered["result"].pair.double.is_xla
        assert gathered["mapping"]["cpu"].is_cpu
        assert re.sub(r",\s+device='xla:0'", "", repr(gathered)) == repr(results(ids))


@on_shared_ranks()
def test_ragged_rows_are_gathered_beside_columns(rank, world):
    loader = sharded(range(11))
    for ids, batch in zip(torch.arange(11).split(4), loader, strict=True):
        rows = [torch.arange(2 + i // 2) for i in batch.tolist()]
        ragged, both = loader.gather({"rows": rows, "both": (batch, batch)}, samples=True).values()
        assert [column.tolist() for column in both] == [ids.tolist()] * 2
        assert [len(row) for row in ragged] == [2 + i // 2 for i in ids.tolist()]


@on_shared_ranks()
def test_a_batch_of_the_users_own_class_reaches_the_device(rank, world):
    loader = sharded(range(3), collate_fn=Custom)
    assert [(b.ids.is_xla, loader.gather(b.ids).tolist()) for b in loader] == [(True, [0, 1, 2])]


@on_shared_ranks()
def test_gather_follows_batchdim(rank, world):
    table = torch.arange(15).view(3, 5)
    time_major = DataLoader(table.T, 2, collate_fn=lambda items: torch.stack(items, 1))
    loader = ShardedDeviceLoader(time_major, "xla", batchdim=1)
    same(torch.cat([loader.gather(batch).cpu() for batch in loader], 1), table)


@on_shared_ranks()
def test_a_scalar_on_one_rank_fails_the_gather_everywhere(rank, world):
    loader = sharded(range(4))
    for batch in loader:
        with pytest.raises(
            ValueError if rank == 1 else CollectiveError, match=r"x\['loss'\] has the shape \[\]"
        ):
            loader.gather({"loss": batch.sum() if rank else batch})
        same(loader.gather(batch), range(4))


@on_shared_ranks()
def test_shapes_that_differ_fail_the_gather_everywhere(rank, world):
    loader = sharded(range(4))
    for batch in loader:
        with pytest.raises(CollectiveError, match=r"rank 1: x: float32\[rows, 4\]"):
            loader.gather(torch.zeros(2, 3 + rank))
        same(loader.gather(batch), range(4))


@on_shared_ranks()
def test_gather_is_refused_after_the_loop(rank, world):
    loader = sharded(range(4))
    (batch,) = loader
    with pytest.raises(RuntimeError, match="inside the loop"):
        loader.gather(batch)


def time_major(count, length, batch_size):
    data = [torch.full((length,), i) for i in range(count)]
    plain = DataLoader(data, batch_size, collate_fn=lambda items: torch.stack(items, 1))
    return ShardedDeviceLoader(plain, "xla", batchdim=1)


@pytest.mark.parametrize("count", [12, 11, 10])
@on_shared_ranks()
def test_a_result_keeps_its_axis_in_a_short_step(rank, world, count):
    loader, width = time_major(count, 5, 4), (count - 7) // 2
    for ids, batch in zip(torch.arange(count).split(8), loader, strict=True):
        scores = batch[0].cpu()[:, None] + 100 * torch.arange(width)
        expected = ids[:, None] + 100 * torch.arange(width)
        if len(scores) == width:
            with pytest.raises(ValueError, match="Pass dim=1 or dim=0"):
                loader.gather(scores)
        else:
            same(loader.gather(scores), expected)
        found = loader.gather({"rows": scores, "array": scores.numpy()}, dim=0)
        assert found["rows"].tolist() == found["array"].tolist() == expected.tolist()
        same(loader.gather(scores.T, dim=1), expected.T)


@on_shared_ranks()
def test_a_square_result_needs_dim(rank, world):
    loader, expected = time_major(4, 5, 2), torch.tensor([[i, -i] for i in range(4)])
    for batch in loader:
        scores = torch.stack([batch[0], -batch[0]], 1).cpu()
        with pytest.raises(ValueError, match=r"x, with the shape \[2, 2\].* Pass dim=1 or dim=0"):
            loader.gather(scores)
        same(loader.gather(scores, dim=0), expected)
        columns, ids = loader.gather((scores.T, batch[0].cpu()), dim=-1)
        same(columns, expected.T)
        same(ids, range(4))
        with pytest.raises(ValueError, match=r"has the shape \[5, 2\]"):
            loader.gather(batch, dim=0)
        with pytest.raises(TypeError, match="whole number as dim"):
            loader.gather(batch, dim="rows")


@on_shared_ranks()
def test_the_result_of_a_square_batch_needs_its_dim(rank, world):
    loader = time_major(4, 2, 2)
    for batch in loader:
        same(loader.gather(batch), [[0, 1, 2, 3]] * 2)
        with pytest.raises(ValueError, match="Pass dim=1 or dim=0"):
            loader.gather(batch.cpu() + 1)
        same(loader.gather(batch.cpu() + 1, dim=1), [[1, 2, 3, 4]] * 2)
