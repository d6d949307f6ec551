"""When collectives run: isolated by default, fused in regions, and never twice."""

import inspect
import io
import time
import unittest.mock
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch_xla
import torch_xla.core.xla_model as xm

import torch_xla_ext
from torch_xla_ext import fused
from torch_xla_ext._compat import xla as compat

from harness import (
    compiles,
    executions,
    on_ranks,
    on_shared_ranks,
    python,
    run_ranks,
    same,
    shared_dir,
)


def xla(*values):
    return torch.tensor(values, dtype=torch.float32).to("xla")


@on_ranks(4)
def test_ranks_that_trace_different_graphs(rank, world):
    x = torch.full((4, 1), float(rank)).to("xla")
    x *= rank  # 0 and 1 are folded into the graph.
    if rank == 2:
        x = x.t().sin().t() * 0 + 4
    out = torch.zeros(4, 1).to("xla")
    dist.all_to_all_single(out, x)
    same(out.flatten(), [0, 1, 4, 9])


@pytest.mark.quick
@on_ranks(2)
def test_one_rank_logs(rank, world):
    total = xla(0)
    for i in range(3):
        loss = xla(rank + i) * 2
        dist.all_reduce(loss)
        if rank == 0:
            assert loss.item() == 2 + 4 * i
        total += loss
        torch_xla.sync()
    same(total, [18])


@on_ranks(2)
def test_a_pending_xm_collective_runs_once(rank, world):
    for call in (dist.all_reduce, lambda _: dist.barrier()):
        upstream = xm.all_reduce("sum", xla(rank + 1), pin_layout=False)
        x = upstream + 1
        call(x)
        if rank == 0:  # Running it again here would hang.
            same(upstream, [3])
        same(xm.all_reduce("sum", xla(1), pin_layout=False), [2])
        torch_xla.sync()


@on_ranks(2)
def test_a_flush_is_not_a_step(rank, world):
    fired = []
    xm.add_step_closure(lambda: fired.append(True))
    draws = []
    for with_collective in (False, True):
        torch_xla.manual_seed(7)
        first = torch.rand(3, device="xla")
        if with_collective:
            dist.all_reduce(xla(1))
        draws.append(torch.cat([first, torch.rand(3, device="xla")]).cpu())
    same(*draws)
    assert not fired

    counts = []
    for _ in range(5):
        dist.all_reduce(torch.rand(3, device="xla"))
        counts.append(compiles())
    assert counts[1] == counts[-1]


@on_ranks(2)
def test_a_source_survives_donation(rank, world):
    x = xla(1, 2)
    torch_xla.sync()
    x += rank
    out = torch.zeros(4).to("xla")
    dist.all_gather_into_tensor(out, x)
    dist.all_reduce(x)
    kept = x.clone()
    x *= 10
    torch_xla.sync()
    same(torch.cat([out, kept, x]), [1, 2, 2, 3, 3, 5, 30, 50])


@on_ranks(2)
def test_barrier_waits_for_peers_and_their_devices(rank, world):
    done = shared_dir() / "done"
    if rank == 0:
        x = torch.ones(600, 600).to("xla")
        for _ in range(30):
            x = (x @ x).tanh()
        torch_xla.sync()
        torch_xla._XLAC._on_ready_callback(x, done.touch)
        pending = x + 1
    dist.barrier()
    assert done.exists()
    if rank == 0:
        assert not torch_xla._XLAC._check_tensor_need_materialization([pending])[0]


def step(x):
    total = x * 2
    dist.all_reduce(total)
    out = torch.zeros(2, device="xla")
    dist.all_gather_into_tensor(out, total + x)
    dist.broadcast(out, 1)
    return out + 1


def in_fused(x):
    with fused():
        with fused():
            y = step(x)
        return y + 0


@pytest.mark.quick
@pytest.mark.parametrize("region", [in_fused, torch_xla.compile(step)], ids=["fused", "compiled"])
@on_ranks(2)
def test_a_region_is_one_execution_and_compiles_once(rank, world, region):
    counts = []
    for i in range(4):
        x, before = xla(rank + 10 * i + 2), executions()
        out = region(x)
        assert executions() == before + 1
        if rank == 0:
            same(out, [13 + 50 * i, 14 + 50 * i])
        counts.append(compiles())
    assert counts[0] == counts[-1]


@pytest.mark.quick
@on_ranks(2)
def test_in_a_backward_pass_only_all_reduces_join_the_graph(rank, world):
    def hook(gradient):
        x = gradient + rank
        dist.all_reduce(x)
        dist.broadcast(x, 1)
        counts.append(executions())
        dist.all_gather_into_tensor(out, x)
        counts.append(executions())

    leaf, out, counts = xla(2).requires_grad_(), xla(0, 0), []
    leaf.register_hook(hook)
    (leaf * 3).sum().backward()
    assert counts == [0, 2]
    same(out, [7, 7])


@on_ranks(2, options=torch_xla_ext.Options(fuse=False))
def test_fusing_can_be_turned_off(rank, world):
    x = xla(1)
    with fused():
        dist.all_reduce(x)
        assert executions() == 1
    y = funcol.all_reduce(x, "sum", dist.group.WORLD)
    assert executions() > 1
    same(torch.cat([x, y]), [2, 4])


@on_ranks(2)
def test_fused_collectives_keep_their_order_when_graphs_differ(rank, world):
    for _ in range(3):
        with fused():
            a, b = torch.ones(64, 64).to("xla"), torch.full((64, 64), 100.0).to("xla")
            for _ in range(4):  # On each rank, another operand is ready first.
                a, b = (a @ a / 64, b) if rank else (a, b @ b / 6400)
            dist.all_reduce(a)
            dist.all_reduce(b)
        same(torch.stack([a.mean(), b.mean()]), [2, 200])


READS = [
    lambda x: x.item(),
    lambda x: x.cpu(),
    lambda x: (x + 1).to("cpu"),
    lambda x: x[:1].tolist(),
    lambda x: bool(x > 0),
    lambda x: torch.empty(1).copy_(x),
    lambda x: torch.zeros(()).add_(x.sum()),
    lambda x: torch.add(x, 1, out=torch.empty(1)),
    lambda x: torch.ops.aten._copy_from_and_resize(x, torch.empty(1)),
    lambda x: torch.ones(9)[x.long()],
    lambda x: torch.save(x, io.BytesIO()),
    lambda x: x.nonzero(),
    repr,
    lambda x: xm.save(x, io.BytesIO(), master_only=False),
]


@on_ranks(2)
def test_one_rank_reads_inside_a_region(rank, world):
    for i, read in enumerate(READS):
        with fused():
            x = xla(rank + 1)
            dist.all_reduce(x)
            if rank == 0:
                read(x)
            if i == 0:  # The reader now waits for a rank that is waiting to agree with it.
                dist.all_reduce(x)
        same(x, [3 if i else 6])


@on_ranks(2)
def test_nothing_but_a_waiting_peer_cuts_a_region(rank, world):
    def late(x):
        dist.all_reduce(x)
        time.sleep(1.5 * rank)
        dist.all_reduce(x)
        return x

    x, old, before = xla(rank + 2), xla(2, 4), executions()
    with fused():
        late(x)
        with ThreadPoolExecutor() as logger:
            assert logger.submit(lambda: old.mean().item()).result() == 3
        assert executions() == before + 1
    assert executions() == before + 2
    same(torch_xla.compile(late, full_graph=True)(x), [40])


def test_ranks_with_the_same_code_trace_the_same_graph():
    def graph(rank, world):
        x = xla(rank + 2)
        with fused():
            dist.broadcast(x, 0)
            dist.all_reduce(x)
            return torch_xla._XLAC._get_graph_hash([x + 3])

    assert len(set(run_ranks(graph))) == 1


@on_ranks(2)
def test_only_one_rank_is_in_a_region(rank, world):
    x = xla(rank + 1)
    with fused() if rank else torch.no_grad():
        dist.all_reduce(x)
        dist.all_reduce(x)
    same(x, [6])


@on_ranks(2)
def test_a_region_that_raises_still_launches(rank, world):
    x = xla(1)
    with pytest.raises(KeyError), fused():
        dist.all_reduce(x)
        raise KeyError
    if rank == 0:
        same(x, [2])


@on_ranks(2)
def test_a_rank_that_waits_elsewhere_launches_what_its_peer_reads(rank, world):
    def message():
        dist.recv_object_list([None], 0) if rank else dist.send_object_list([1], 1)

    for wait in [
        lambda: dist.all_reduce(torch.ones(1)),
        lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
        message,
        dist.destroy_process_group,
    ]:
        with fused():
            x = funcol.all_reduce(xla(rank + 2), "sum", dist.group.WORLD) * 2
            if rank == 0:
                same(x, [10])
            wait()


def reduced_in_backward(x):
    results, leaf = [], xla(1).requires_grad_()
    leaf.register_hook(lambda _: results.append(funcol.all_reduce(x, "sum", dist.group.WORLD)))
    (leaf * 2).sum().backward()
    return results[0]


@pytest.mark.quick
@on_ranks(2)
def test_a_rank_reads_while_its_peer_waits_outside_xlax(rank, world):
    gloo = dist.new_group(backend="gloo")
    for reduce in [
        lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD),
        lambda x: funcol.all_reduce_coalesced([x, x + 1], "sum", dist.group.WORLD)[0],
        reduced_in_backward,
    ]:
        total = reduce(xla(rank + 2))
        if rank == 0:
            same(total * 2, [10])
        dist.barrier(gloo)


@on_ranks(2)
def test_a_launch_that_no_hook_expects_is_refused_and_loses_nothing(rank, world):
    x = xla(rank + 1)
    with fused():
        dist.all_reduce(x)
        if rank == 0:
            with pytest.raises(RuntimeError, match="would run a fused xlax collective on its own"):
                inspect.unwrap(torch_xla._XLAC._xla_get_cpu_tensors)([x])
        dist.all_reduce(x)
    same(x, [6])


@on_ranks(2)
def test_a_functional_collective_keeps_its_turn_beside_dynamo_and_in_eager_mode(rank, world):
    def total(x):
        return funcol.all_reduce(x, "sum", dist.group.WORLD) * 2

    compiled, big = torch.compile(total, backend="openxla"), xla(100 * rank + 100)
    same(compiled(big), [600])
    torch_xla.sync()
    small = total(xla(rank + 2))
    if rank == 0:
        small.cpu()
    same(torch.cat([compiled(big), small]), [600, 10])

    torch_xla.experimental.eager_mode(True)
    x = xla(rank + 2)
    before = executions()  # Eager operators have a count of their own.
    same(total(x), [10])
    assert executions() == before + 1


# A real PJRT client, whose threads torch_xla waits for with the GIL once 32 programs are in flight.
IN_FLIGHT = """
import torch, torch_xla
from torch_xla_ext import hlo
from torch_xla_ext.schedule import programs
from torch_xla_ext.schedule.completion import Read
from torch_xla_ext.schedule.rank import current_rank

program = hlo.Convert(hlo.Array("f32", (800, 800)), "s32")
y = x = torch.ones(800, 800).to("xla")
programs.run(program, [x])
for _ in range(30):
    y = (y @ x) / 800
torch_xla.sync()
for _ in range(100):
    current_rank().completion.submit(last := Read(programs.run(program, [y])[0]))
last.wait(60)
print(int(last.value.sum()))
"""


def test_many_programs_in_flight_do_not_deadlock():
    assert python("-c", IN_FLIGHT, env={"PJRT_DEVICE": "CPU"}).stdout == "640000\n"


@on_ranks(2)
def test_work_on_the_host_tells_the_truth(rank, world):
    go = shared_dir() / "go"
    while rank == 1 and not go.exists():
        time.sleep(0.01)
    x, y = torch.tensor([1.0]), torch.tensor([10.0])
    works = [dist.all_reduce(x, async_op=True), dist.barrier(async_op=True)]
    doubled = works[0].get_future().then(lambda done: done.value()[0] * 2)
    if rank == 0:
        time.sleep(0.3)
        assert not any(work.is_completed() for work in works) and not doubled.done()
        go.touch()
    dist.all_reduce(y)  # It follows the calls that are still running.
    assert all(work.is_completed() and work.wait() and work.is_success() for work in works)
    same(torch.cat([x, y, doubled.wait()]), [2, 20, 4])


@pytest.mark.quick
@on_ranks(2)
def test_work_on_the_device_tells_the_truth(rank, world):
    x = xla(1)
    dist.all_reduce(x)
    go = shared_dir() / "go"
    if rank == 1:  # A callback on the device's thread holds up all that follows.

        def hold():
            while not go.exists():
                time.sleep(0.01)

        slow = torch.ones(1500, 1500).to("xla")
        slow = slow @ slow @ slow
        torch_xla.sync()
        torch_xla._XLAC._on_ready_callback(slow, hold)
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        time.sleep(0.3)
        assert not work.is_completed()
        go.touch()
    assert work.wait() and work.is_completed()
    same(work.get_future().wait()[0], [4])


def message(device, value=0.0):
    return torch.full((2,), value).to(device)


@pytest.mark.quick
@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_shared_ranks(3)
def test_messages_match_by_tag_and_then_in_order(rank, world, device):
    if rank == 0:
        second, first, again = (message(device) for _ in range(3))
        works = [
            dist.irecv(second, 1, tag=2),
            dist.irecv(first, 1, tag=1),
            dist.irecv(again, 1, tag=1),
        ]
        assert not any(work.is_completed() for work in works)
    dist.barrier()
    if rank == 0:
        same(works[0].get_future().wait()[0], [20, 20])
        for work in reversed(works):
            work.wait()
        same(torch.stack([first, again, second])[:, 0], [10, 11, 20])
    if rank == 1:
        for value, tag in [(10.0, 1), (11.0, 1), (20.0, 2)]:
            dist.send(message(device, value), 0, tag=tag)


@pytest.mark.quick
@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_shared_ranks(3)
def test_a_receive_from_anyone_returns_the_sender(rank, world, device):
    if rank == 0:
        anyone = message(device)
        for _ in range(2):
            source = dist.recv(anyone, tag=5)
            same(anyone, [source] * 2)
    else:
        dist.send(message(device, float(rank)), 0, tag=5)


@pytest.mark.parametrize("device", ["xla", "cpu"])
@on_ranks(3)
def test_a_message_of_the_wrong_size_blames_both_ends(rank, world, device):
    if rank == 0:
        with pytest.raises(
            torch_xla_ext.CollectiveError, match=r"expected 2 .* rank 2 sent 3"
        ) as caught:
            dist.recv(message(device), 2)
        assert caught.value.culprits == [0, 2]
    if rank == 2:
        dist.send(torch.ones(3).to(device), 0)


def strided_pair(rank):
    return [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]


@on_shared_ranks(4)
def test_functional_collectives_honour_their_group(rank, world):
    pair = strided_pair(rank)
    first, me = rank % 2, rank // 2

    def everything(x):
        return [
            funcol.all_reduce(x, "avg", pair),
            funcol.broadcast(x, 1, pair),
            funcol.all_gather_tensor(x, 0, pair),
            funcol.reduce_scatter_tensor(x, "sum", 0, pair),
            funcol.all_to_all_single(x, None, None, pair),
            *funcol.all_reduce_coalesced([x, -x], "max", pair),
        ]

    for run in (everything, torch.compile(everything, backend="openxla", fullgraph=True)):
        for shift in (0, 100, 200):
            a, b = (torch.tensor([r + shift, r + shift + 10.0]) for r in (first, first + 2))
            expected = [
                a + 1,
                b,
                torch.cat([a, b]),
                (a + b)[me, None],
                torch.stack([a[me], b[me]]),
                b,
                -a,
            ]
            for got, want in zip(run([a, b][me].to("xla")), expected, strict=True):
                same(got + 0, want)


@on_shared_ranks(4)
def test_a_compiled_broadcast_counts_its_source_within_the_group(rank, world):
    pair, first = strided_pair(rank), rank % 2
    from_last = torch.compile(lambda x: funcol.broadcast(x, 1, pair) + 1, backend="openxla")
    same(from_last(xla(rank)), [first + 3])


@on_shared_ranks(4)
def test_a_functional_all_to_all_takes_uneven_splits(rank, world):
    pair, me = strided_pair(rank), rank // 2
    uneven = funcol.all_to_all_single(xla(1, 2, 3) + 10 * me, [1 + me] * 2, [1, 2], pair)
    same(uneven + 0, [[1, 11], [2, 3, 12, 13]][me])


@on_shared_ranks(4)
def test_a_functional_all_reduce_takes_complex_numbers(rank, world):
    with pytest.raises(ValueError, match="expected SUM or AVG"):
        funcol.all_reduce(torch.tensor([1j]).to("xla"), "max", dist.group.WORLD)
    pair = strided_pair(rank)
    same(funcol.all_reduce(torch.tensor([1 + 2j]).to("xla"), "sum", pair).wait(), [2 + 4j])


@on_shared_ranks(4)
def test_xm_collectives_span_the_world_after_a_functional_one_in_a_group(rank, world):
    same(funcol.all_reduce(xla(1), "sum", strided_pair(rank)) + 0, [2])
    same(xm.all_reduce("sum", xla(1)), [4])


@on_ranks(3)
def test_functional_collectives_on_the_host_route(rank, world):
    pair = dist.new_group([0, 1])
    if rank == 2:
        return

    def total(x):
        return funcol.all_reduce(x, "sum", pair) + 0

    same(total(xla(rank + 1)), [3])
    same(total(torch.ones(1)), [2])
    with pytest.raises(Exception, match="outside the compiled function"):
        torch.compile(total, backend="openxla")(xla(1))


@on_ranks(2)
def test_a_functional_all_reduce_runs_once_with_the_work_before_it(rank, world):
    before = executions()
    x = funcol.all_reduce(xla(rank + 1) * 2, "sum", dist.group.WORLD)
    assert executions() == before + 1
    if rank == 0:
        same(x, [6])
    torch_xla.sync()
    assert executions() == before + 1
    with fused():
        for _ in range(3):
            x = funcol.all_reduce(x, "sum", dist.group.WORLD) + 1
    same(x, [55])
    assert executions() == before + 2


@on_ranks(2)
def test_dynamo_does_not_trace_into_xlax(rank, world, recwarn):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).to("xla")
    ddp = torch.compile(torch.nn.parallel.DistributedDataParallel(model), backend="openxla")

    @torch.compile(backend="openxla")
    def step(x):
        ddp(x).square().sum().backward()
        dist.all_gather_object(ranks := [None] * world, rank)
        dist.barrier()
        return (x + sum(ranks)).cpu()

    for _ in range(2):
        same(step(torch.eye(2).to("xla") * rank), torch.eye(2) * rank + 1)
    compiled = [
        code().co_filename for code in torch._dynamo.convert_frame.input_codes.seen if code()
    ]
    # That file has the first line of every function that is patched in place.
    assert {Path(name).name for name in compiled if "torch_xla_ext" in name} == {"installers.py"}
    assert not [str(w.message) for w in recwarn if "Dynamo" in str(w.message)]


@on_shared_ranks(2)
def test_a_call_with_nothing_to_launch_visits_no_live_tensors(rank, world):
    x, visits = xla(1), []
    dist.all_reduce(x)
    with unittest.mock.patch.object(compat, "sync_live_tensors", lambda *args: visits.append(args)):
        for _ in range(3):
            dist.all_reduce(x)
    same(x, [16])
    assert not visits
