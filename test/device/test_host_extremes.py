"""`MIN` and `MAX` of floats on the host route."""

import math

import pytest
import torch
import torch.distributed as dist

from torch_xla_ext import Options

from harness import on_shared_ranks, same, to_xla

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
FLOATS += [torch.float8_e4m3fn, torch.float8_e5m2]
NAN = math.nan
# A row for each rank. Each column is reduced.
VALUES = [
    [NAN, 1.0, 2.0, -NAN, -3.0, -0.5, 0.0, 4.0, -8.0],
    [1.0, NAN, 1.0, -2.0, -1.0, 0.25, -1.0, -NAN, -16.0],
    [2.0, 2.0, NAN, -1.0, -2.0, -4.0, 1.0, NAN, -0.125],
]


@pytest.mark.parametrize("op", ["MIN", "MAX"])
@on_shared_ranks(3, options=Options(subgroups_on_device=False))
def test_a_nan_on_any_rank_wins(rank, world, op):
    pair = dist.new_group([0, 1])
    cases = [(None, 3, torch.clone), (pair, 2, to_xla)][: 2 if rank < 2 else 1]
    for group, size, place in cases:
        for dtype in FLOATS:
            rows = torch.tensor(VALUES)[:size, : 9 - 9 % size]
            if dtype != torch.float8_e4m3fn:  # It has no infinity.
                rows[0, 4] = -math.inf
            expected = rows.amin(0) if op == "MIN" else rows.amax(0)
            mine, options = rows[rank].to(dtype), {"op": getattr(dist.ReduceOp, op), "group": group}
            dist.all_reduce(total := place(mine), **options)
            same(total.float(), expected)
            dist.reduce(total := place(mine), 1, **options)
            same(total.float(), expected if rank == 1 else rows[rank])
            part = place(mine.chunk(size)[0])
            dist.reduce_scatter_tensor(part, source := place(mine), **options)
            same(part.float(), expected.chunk(size)[rank])
            same(source.float(), rows[rank])
