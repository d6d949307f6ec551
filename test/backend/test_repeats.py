"""A repeated call replays its plan, and still gives the values and the errors of a first call."""

import gc
import random
import statistics
import sys
import weakref

import pytest
import torch
import torch.distributed as dist
import torch_xla

import torch_xla_ext as xlax

from harness import on_ranks, on_shared_ranks

OPS = {dist.ReduceOp.SUM: torch.sum, dist.ReduceOp.MAX: torch.amax, dist.ReduceOp.MIN: torch.amin}


@on_shared_ranks(2)
def test_a_repeated_call_runs_little_python(rank, world):
    x, counts = torch.zeros(2).to("xla"), []
    for _ in range(15):
        files = []
        sys.setprofile(lambda f, event, _, to=files: event == "call" and to.append(f.f_code))
        dist.all_reduce(x)
        sys.setprofile(None)
        counts.append(sum("torch_xla_ext" in code.co_filename for code in files))
    assert statistics.median(counts) <= 30


@on_shared_ranks(2)
def test_calls_that_differ_in_one_setting_do_not_share_a_plan(rank, world):
    draw = random.Random(0)
    for step in range(150):
        op, root = draw.choice(list(OPS)), draw.randrange(world)
        dtype, shape = draw.choice([torch.int32, torch.float32]), draw.choice([(2, 3), (3, 2)])
        everyones = torch.randint(99, (world, *shape), generator=torch.manual_seed(step)).to(dtype)
        base = everyones.clone().to(draw.choice(["xla", "xla", "cpu"]))
        x, expected = base[rank], everyones.clone()  # A view, whose base must see the result.
        with draw.choice([xlax.fused, torch.no_grad])():
            if (call := draw.choice(["all_reduce", "reduce", "broadcast"])) == "broadcast":
                dist.broadcast(x, root)
                expected[rank] = everyones[root]
            elif call == "all_reduce":
                dist.all_reduce(x, op, async_op=True).wait()
                expected[rank] = OPS[op](everyones, 0)
            else:
                dist.reduce(x, root, op)
                expected[rank] = OPS[op](everyones, 0) if rank == root else x.cpu()
        assert torch.equal(base.cpu(), expected), (step, call)


@on_shared_ranks(2)
def test_a_repeat_follows_what_the_other_ranks_send(rank, world):
    for theirs in (1, 3, 1, 2, 3):  # Rank 0's own arguments never change.
        counts = [[1, 1], [1, theirs]]
        sent = torch.arange(sum(counts[rank])) + 10 * rank
        got = torch.empty(sum(counts[rank]), dtype=torch.int64, device="xla")
        dist.all_to_all_single(got, sent.to("xla"), counts[rank], counts[rank])
        assert got.tolist() == ([0, 10] if rank == 0 else [1, *range(11, 11 + theirs)])


@on_shared_ranks(2)
def test_values_that_a_check_reads_are_read_each_time(rank, world):
    for factor in (2.0, 3.0):
        x = torch.ones(2).to("xla")
        dist.all_reduce(x, dist._make_nccl_premul_sum(factor))
        assert x.tolist() == [factor * world] * 2
    for splits in ([1, 2], [2, 1], [1, 2]):
        got = torch.empty(splits[rank] * world, device="xla")
        sizes = list(torch.tensor([splits[rank]] * world)), list(torch.tensor(splits))
        dist.all_to_all_single(got, torch.arange(3.0).to("xla"), *sizes)
        assert got.tolist() == torch.arange(3.0).split(splits)[rank].tolist() * world


@on_shared_ranks(2)
def test_a_plan_keeps_no_tensor_alive(rank, world):
    x = torch.ones(7, 3).to("xla")
    dist.all_reduce(x)
    torch_xla.sync(wait=True)
    gone = weakref.ref(x)
    del x
    gc.collect()
    assert gone() is None


@on_ranks(2)
def test_a_repeat_is_still_compared_and_names_its_own_line(rank, world):
    x, longer = torch.ones(2).to("xla"), torch.ones(3).to("xla")
    for tensor in (x, longer, x, longer):
        dist.all_reduce(tensor)
    with pytest.raises(xlax.CollectiveError, match=r"\[3\], SUM\) at test_repeats.py") as raised:
        dist.all_reduce(longer if rank else x)
    assert f"test_repeats.py:{raised.tb.tb_lineno}" in str(raised.value)
