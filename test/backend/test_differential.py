"""Random programs give the same results with XLA tensors on xlax as with CPU tensors on Gloo."""

import contextlib
import random

import pytest
import torch
import torch.distributed as dist
import torch_xla

from torch_xla_ext import fused

from harness import run_ranks, same

WORLD = 4
GROUPS = [[0, 1, 2, 3], [0, 1], [2, 3], [1, 3], [0, 1, 3], [2]]
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.int32, torch.uint8]
CALLS = [
    "all_reduce",
    "reduce",
    "broadcast",
    "gather",
    "all_gather",
    "scatter",
    "reduce_scatter",
    "all_to_all",
    "shift",
]


def _call(name, x, ranks, root, op, group):
    """Apply one call to this rank's state `x`, and give the new state, of the same shape."""
    size, me, is_root = len(ranks), ranks.index(dist.get_rank()), dist.get_rank() == root
    parts = [x + i for i in range(size)]
    if name == "all_reduce":
        dist.all_reduce(x, op, group)
    elif name == "reduce":
        dist.reduce(parts[0], root, op, group)
        return parts[0] if is_root else x
    elif name == "broadcast":
        dist.broadcast(x, root, group)
    elif name == "scatter":
        dist.scatter(x, parts if is_root else None, root, group)
    elif name == "reduce_scatter":
        out = torch.zeros_like(x[None])
        dist.reduce_scatter_tensor(out, torch.stack(parts), op, group)
        return out[0]
    elif name == "shift" and size > 1:
        work = dist.isend(parts[0], ranks[(me + 1) % size], group)
        dist.recv(x, ranks[me - 1], group)
        work.wait()
    elif name == "all_to_all":
        out = torch.stack(parts)
        dist.all_to_all_single(out, torch.stack(parts), group=group)
        parts = list(out)
    elif name == "all_gather":
        dist.all_gather(parts, x, group)
    elif name == "gather":
        dist.gather(x, parts if is_root else None, root, group)
    return (
        sum(part * (i + 1) for i, part in enumerate(parts))
        if "gather" in name or name == "all_to_all"
        else x
    )


def _program(seed, device):
    """Each state feeds later calls. Values stay small, so every dtype is exact in any order."""
    shared, rank = random.Random(seed), dist.get_rank()
    own = random.Random(f"{seed}/{rank}")
    groups = [dist.new_group(ranks) for ranks in GROUPS]
    states = []
    for _ in range(3):
        shape = [shared.randint(1, 3) for _ in range(shared.randint(0, 3))]
        values = torch.randint(
            4, shape, generator=torch.Generator().manual_seed(own.getrandbits(32))
        )
        states.append(values.to(shared.choice(DTYPES)).to(device))
    seen = []
    for _ in range(10):
        with fused() if shared.random() < 0.4 and device == "xla" else contextlib.nullcontext():
            for _ in range(3):
                name, slot, which = (
                    shared.choice(CALLS),
                    shared.randrange(3),
                    shared.randrange(len(GROUPS)),
                )
                ops = ["SUM", "MIN", "MAX"] + ["BXOR", "BAND"] * (
                    not states[slot].is_floating_point()
                )
                op, root = getattr(dist.ReduceOp, shared.choice(ops)), shared.choice(GROUPS[which])
                if rank in GROUPS[which]:
                    result = _call(name, states[slot], GROUPS[which], root, op, groups[which])
                    states[slot] = (result + rank) % 5
        if own.random() < 0.4:  # Only some ranks read, or end a step.
            seen.append(own.choice(states).cpu().clone())
        if own.random() < 0.3 and device == "xla":
            torch_xla.sync()
    return seen + [state.cpu() for state in states]


@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(s, marks=pytest.mark.slow) for s in range(3, 20))]
)
def test_random_programs(seed):
    expected = run_ranks(lambda *_: _program(seed, "cpu"), WORLD, backend="gloo")
    actual = run_ranks(lambda *_: _program(seed, "xla"), WORLD)
    for ours, theirs in zip(actual, expected, strict=True):
        for got, want in zip(ours, theirs, strict=True):
            assert got.dtype == want.dtype
            same(got, want)
