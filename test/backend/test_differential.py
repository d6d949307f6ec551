"""Random programs give the same results with XLA tensors on xlax as with CPU tensors on Gloo."""

import functools
import random

import pytest
import torch
import torch.distributed as dist
import torch_xla

from torch_xla_ext import fused
from torch_xla_ext._compat import torch_2_8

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
    "uneven",
    "shift",
]


def _data(values, like):
    """On the device as data. A constant would make the ranks' graphs differ."""
    return torch.tensor(values).to(like.device)


def _call(name, x, ranks, root, op, group):
    """Apply one call to this rank's state `x`, and give the new state, of the same shape."""
    size, me, is_root = len(ranks), ranks.index(dist.get_rank()), dist.get_rank() == root
    parts = [x + i for i in range(size)]
    if name == "all_reduce":
        dist.all_reduce(x, op, group)
    elif name == "reduce":
        dist.reduce(parts[0], root, op, group)
        return torch.where(_data([is_root, is_root], x)[0], parts[0], x)
    elif name == "broadcast":
        dist.broadcast(x, root, group)
    elif name == "scatter":
        dist.scatter(x, parts if is_root else None, root, group)
    elif name == "reduce_scatter":
        if x.is_cpu and torch_2_8.INSTALLED:  # Its Gloo sums here, whatever the operator.
            dist.all_reduce(whole := torch.stack(parts), op, group)
            return whole[me]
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
    elif name == "uneven":  # One or two rows from each rank, as the root decides.
        rows = [1 + (r + root) % 2 for r in ranks]
        out = x.new_zeros((sum(rows), *x.shape[1:]))
        dist.all_to_all_single(
            out, torch.cat([x[: rows[me]]] * size), rows, [rows[me]] * size, group
        )
        return x + out[0] + out[-1]
    elif name == "all_gather":
        dist.all_gather(parts, x, group)
    elif name == "gather":
        dist.gather(x, parts if is_root else None, root, group)
    return (
        sum(part * (i + 1) for i, part in enumerate(parts))
        if "gather" in name or name == "all_to_all"
        else x
    )


def _in_fused(block):
    with fused():
        block()


def _in_backward(block):
    leaf = torch.ones(1).to("xla").requires_grad_()
    leaf.register_hook(lambda _: block())
    (leaf * 2).sum().backward()


# How a block of calls is run, and whether the user vouches there that the ranks trace alike.
MODES = [
    (lambda block: block(), False),
    (_in_backward, False),
    (_in_fused, True),
    (lambda block: torch_xla.compile(block)(), True),
]


def _program(seed, device, strict):
    """Each state feeds later calls. Values stay small, so every dtype is exact in any order.

    Each block of calls runs three times, with other roots, groups and splits. Where the user
    vouches for the graph, a program for the strict device keeps to one group.
    """
    shared, rank = random.Random(seed), dist.get_rank()
    own = random.Random(f"{seed}/{rank}")
    groups = [dist.new_group(ranks) for ranks in GROUPS]
    states = []
    for _ in range(3):
        shape = [shared.randint(1, 3) for _ in range(shared.randint(0, 3))]
        generator = torch.Generator().manual_seed(own.getrandbits(32))
        values = torch.randint(4, [2, *shape], generator=generator)
        states.append(values.to(shared.choice(DTYPES)).to(device))

    def block(calls):
        for name, slot, op, which, root in calls:
            if rank in GROUPS[which]:
                result = _call(name, states[slot], GROUPS[which], root, op, groups[which])
                states[slot] = (result + _data([rank] * 2, result)[0].to(result.dtype)) % 5

    seen = []
    for run, vouched in shared.sample(MODES, len(MODES)):
        names = shared.choices(CALLS, k=3) if shared.random() < 0.7 else ["broadcast"] * 3
        slots = [shared.randrange(3) for _ in names]
        bitwise = [["BXOR", "BAND"] * (not states[slot].is_floating_point()) for slot in slots]
        ops = [getattr(dist.ReduceOp, shared.choice(["SUM", "MIN", "MAX", *b])) for b in bitwise]
        for repeat in range(3):
            if repeat != 1:
                where = [shared.randrange(len(GROUPS)) for _ in names]
                where = where[:1] * 3 if strict and vouched else where
            roots = [shared.choice(GROUPS[which]) for which in where]
            calls = functools.partial(
                block, list(zip(names, slots, ops, where, roots, strict=True))
            )
            run(calls) if device == "xla" else calls()
            if own.random() < 0.4:  # Only some ranks read, or end a step.
                seen.append(own.choice(states).cpu().clone())
            if own.random() < 0.3 and device == "xla":
                torch_xla.sync()
    return seen + [state.cpu() for state in states]


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(s, marks=pytest.mark.slow) for s in range(2, 24))]
)
@pytest.mark.parametrize("cores", [1, 2])
def test_random_programs(seed, cores):
    strict = seed % 2
    expected = run_ranks(lambda *_: _program(seed, "cpu", strict), WORLD, backend="gloo")
    env = {"MULTICPU_STRICT": strict}
    actual = run_ranks(lambda *_: _program(seed, "xla", strict), WORLD, env=env, cores=cores)
    for ours, theirs in zip(actual, expected, strict=True):
        for got, want in zip(ours, theirs, strict=True):
            assert got.dtype == want.dtype
            same(got, want)
