"""Steps end by themselves: a loop without `sync()` costs and draws what it does with one."""

import functools
import inspect
import threading

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.utils.data import DataLoader
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext import Options, ShardedDeviceLoader, fused
from torch_xla_ext._compat import xla
from torch_xla_ext.device import bound

from harness import compiles, executions, on_ranks, on_shared_ranks, run_ranks, same

DATA = torch.randn(6, 4, 3, generator=torch.Generator().manual_seed(0))


def network():
    return nn.Sequential(nn.Linear(3, 3), nn.Dropout(0.5)).to("xla")


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1)


def loader():
    return DataLoader(DATA, batch_size=None)


def backward(model, batch):
    (loss := model(batch.to("xla")).square().mean()).backward()
    return loss.detach()


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()


# Each loop yields where it would call `sync()`.


def plain(model, batches=DATA, make=sgd):
    optimizer = make(model)
    for batch in batches:
        backward(model, batch)
        update(optimizer)
        yield


def reading(model):
    optimizer = sgd(model)
    for batch in DATA:
        loss = backward(model, batch)
        update(optimizer)
        yield
        loss.item()


def averaging(model):
    optimizer, average = sgd(model), torch.zeros(3, 3).to("xla")
    for batch in DATA:
        backward(model, batch)
        update(optimizer)
        average.lerp_(model[0].weight.detach(), 0.5)
        yield


def adversarial(model):
    critic = network()
    first, second = sgd(critic), sgd(model)
    for batch in DATA:
        backward(critic, batch)
        update(first)
        backward(nn.Sequential(model, critic), batch)
        update(second)
        first.zero_grad()
        yield


def noisy(model):
    optimizer = sgd(model)
    for batch in DATA:
        backward(model, torch.randn(4, 3, device="xla") + batch.to("xla"))
        update(optimizer)
        yield


def functional(model):
    optimizer = sgd(model)
    for batch in DATA:
        (batch.to("xla") @ model[0].weight).square().mean().backward()
        update(optimizer)
        yield


def accumulating(model):
    optimizer = sgd(model)
    for index, batch in enumerate(loader()):
        backward(model, batch)
        if index % 2:
            update(optimizer)
        yield


def evaluating(model):
    yield from plain(model, loader())
    total = torch.zeros(3).to("xla")
    with torch.no_grad():
        for one, other in zip(loader(), loader(), strict=True):
            total += model((one + other).to("xla")).sum(0)
            yield
        model[0].bias.copy_(total)


def seeding(model):
    for index, _ in enumerate(plain(model)):
        yield
        torch.manual_seed(index)


def skipping(model):
    optimizer, scaler = sgd(model), torch.amp.GradScaler("xla")
    for index, batch in enumerate(DATA):
        batch = batch * (torch.inf if index == 2 else 1)
        scaler.scale(model(batch.to("xla")).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield


def fusing(model):
    optimizer = sgd(model)
    for batch in DATA:
        with fused():
            dist.all_reduce(backward(model, batch))
            update(optimizer)
            model(batch.to("xla"))
        yield


def sharded(model):
    def zero(model):
        return ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)

    return plain(nn.parallel.DistributedDataParallel(model), make=zero)


def costs(loop, syncs, rank, world):
    torch.manual_seed(0)
    model = network()
    for _ in (steps := loop(model)):
        _alive = inspect.getgeneratorlocals(steps)  # As if the loop stood here.
        if syncs:
            torch_xla.sync()
    weights = [x.tolist() for x in model.parameters()]
    draws = nn.Dropout()(torch.ones(32).to("xla")).tolist()
    return [weights, draws], compiles(), executions()


ALONE = [plain, reading, averaging, adversarial, accumulating, evaluating, seeding, skipping]
ALONE += [noisy, functional]


@pytest.mark.parametrize("loop", [*ALONE, fusing, sharded])
def test_a_loop_costs_and_draws_the_same_with_and_without_sync(loop):
    world = 1 if loop in ALONE else 2
    by_hand, both, automatic = (
        run_ranks(functools.partial(costs, loop, syncs), world, options=Options(auto_sync=auto))
        for syncs, auto in [(True, False), (True, True), (False, True)]
    )
    for expected, *found in zip(by_hand, both, automatic, strict=True):
        for values, compiled, executed in found:
            assert values == expected[0]
            # `randn` has made its empty tensor when the step ends, which the last step then lacks.
            assert compiled <= expected[1] + (loop is noisy) and executed <= expected[2]


def executions_in_each(steps):
    counts = [executions() for _ in steps]
    return torch.tensor(counts).diff().tolist()


@on_ranks(1, options=Options(auto_sync=False))
def test_the_option_turns_it_off(rank, world):
    assert executions_in_each(plain(network(), loader())) == [0] * 5


@on_ranks(1)
def test_a_loop_that_calls_no_module_stops_compiling(rank, world):
    weight = torch.ones(3).to("xla").requires_grad_()
    optimizer, counts = torch.optim.SGD([weight], 0.25), []
    for _ in range(6):
        weight.square().sum().backward()
        update(optimizer)
        counts.append(compiles())
    assert 0 < counts[3] == counts[-1]
    same(weight, [0.5**6] * 3)


@on_ranks(1)
def test_a_loop_with_its_own_sync_is_left_alone(rank, world):
    def steps(model):
        optimizer = sgd(model)
        for index, batch in enumerate(DataLoader(DATA.repeat(2, 1, 1), batch_size=None)):
            backward(model, batch)
            if index % 2:
                update(optimizer)
                kept = model(batch.to("xla"))
                torch_xla.sync()
                yield kept

    assert executions_in_each(steps(network()))[-3:] == [1] * 3


@on_ranks(1)
def test_a_device_loader_keeps_its_batches_per_execution(rank, world):
    for kind, expected in {
        MpDeviceLoader: [0, 1, 0, 0, 1],
        ShardedDeviceLoader: [0, 0, 1, 0, 0],
    }.items():
        batches = kind(loader(), torch_xla.device(), batches_per_execution=3)
        assert executions_in_each(plain(network(), batches)) == expected


@on_ranks(1)
def test_a_saved_random_state_resumes_the_loop(rank, world):
    def draws(batches):
        model, found = network(), []
        optimizer = sgd(model)
        for batch in DataLoader(batches, batch_size=None):
            noise = torch.rand(2, device="xla")
            backward(model, batch)
            update(optimizer)
            found.append((noise, torch.xla.get_rng_state()))
        return found

    whole = draws(DATA[:3])
    torch.xla.set_rng_state(whole[0][1])
    same(draws(DATA[1:3])[-1][0], whole[-1][0])


@pytest.mark.parametrize("syncs", range(4))
@on_shared_ranks(2)
def test_a_seed_gives_the_same_draw_after_any_step(rank, world, syncs):
    def draw():
        torch.manual_seed(5)
        return torch.rand(3, device="xla").tolist()

    steps = plain(network())
    for _ in range(syncs):
        torch_xla.sync()
        next(steps)
    assert draw() == draw()


@on_shared_ranks(2)
def test_a_seed_outlasts_the_fetch_of_a_batch(rank, world):
    batches, draws = iter(loader()), set()
    for _ in range(3):
        torch.manual_seed(5)
        draws.add(torch.rand_like(next(batches).to("xla")).sum().item())
    assert len(draws) == 1


@on_ranks(1)
def test_optimizers_that_step_in_the_backward_pass(rank, world):
    def steps(model, batches):
        for batch in batches:
            backward(model, batch)
            yield

    model = network()
    for weight in model.parameters():
        optimizer = torch.optim.SGD([weight], 0.1)
        weight.register_post_accumulate_grad_hook(lambda _, each=optimizer: update(each))
    for batches in loader(), DATA:
        assert executions_in_each(steps(model, batches))[-3:] == [1] * 3


@on_ranks(1)
def test_the_main_thread_ends_steps_once_the_training_thread_is_gone(rank, world):
    model = network()
    (thread := threading.Thread(target=list, args=[plain(model)])).start()
    thread.join()
    total = torch.zeros(4, 3).to("xla")
    assert executions_in_each(total.add_(batch.to("xla")) for batch in loader()) == [1] * 5


@on_shared_ranks(2)
def test_an_optimizer_need_not_be_hashable(rank, world):
    class Comparable(torch.optim.SGD):
        def __eq__(self, other):
            return self.defaults == other.defaults

    for device in "cpu", "xla":
        weight = torch.ones(1).to(device).requires_grad_()
        optimizer = Comparable([weight], 0.25)
        for _ in range(2):
            weight.square().sum().backward()
            update(optimizer)
        assert weight.item() == 0.25


@on_shared_ranks(2)
def test_one_rank_alone_iterates_a_loader(rank, world):
    model = nn.parallel.DistributedDataParallel(network())
    for _ in plain(model, DATA[:3] + rank):
        if rank == 0:
            with torch.no_grad():
                assert len([model.module(batch.to("xla")) for batch in loader()]) == len(DATA)
    dist.all_gather_object(weights := [None] * world, model.module[0].weight.tolist())
    assert weights[0] == weights[1]


@on_shared_ranks(2)
def test_no_step_ends_inside_a_block_that_is_one_graph(rank, world):
    def count():
        assert executions_in_each(plain(network(), loader())) == [0] * 5

    for block in fused, torch_xla.compile:
        with block():
            count()
    torch_xla.compile(count)()
    decorated = torch_xla.compile(full_graph=True)(count)
    decorated()
    decorated()


@on_shared_ranks(2)
def test_host_work_and_other_threads_end_no_step(rank, world):
    def load(model):
        for batch in loader():
            model(batch).to("xla")

    torch_xla.sync()
    pending, model = torch.ones(2).to("xla") * 2, nn.Linear(3, 3)
    optimizer = sgd(model)
    for batch in loader():
        model(batch).sum().backward()
        update(optimizer)
    next(plain(network()))
    (thread := threading.Thread(target=load, args=[model])).start()
    thread.join()
    assert xla.is_pending(pending)
    assert (
        len(list(DataLoader(DATA, collate_fn=lambda x: model(x[0]).detach(), num_workers=1))) == 6
    )


@on_shared_ranks(2)
def test_step_closures_run(rank, world):
    for batches in loader(), DATA:
        seen = torch.zeros(len(DATA)).to("xla")
        for index, _ in enumerate(plain(network(), batches)):
            xm.add_step_closure(lambda i=index, seen=seen: seen[i].add_(i))
        same(seen[:-1], range(len(DATA) - 1))
        torch_xla.sync()


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 2})
def test_steps_end_under_spmd(rank, world):
    xr.use_spmd()
    dist.init_process_group("xlax")
    mesh = xs.Mesh([0, 1], (2,))
    model = network()
    batches = (xs.mark_sharding(x.to("xla"), mesh, (0, None)).global_tensor for x in loader())
    list(plain(model, batches))
    xm.wait_device_ops()
    assert xla.metric("ExecuteReplicatedTime")[0] == len(DATA)


def lower_the_bound():
    bound.LOOK, bound.CUT, bound.LIMIT = 300, 400, 500
    torch_xla.sync()


@on_ranks(1)
def test_the_bound_cuts_a_loop_into_equal_graphs_and_changes_no_draw(rank, world):
    model = nn.Sequential(*(network() for _ in range(3))).requires_grad_(False)

    def run(turns):
        torch_xla.sync()
        torch.manual_seed(0)
        x, counts = DATA[0].to("xla"), []
        for _ in range(turns):
            x = model(x)
            counts.append((compiles(), executions()))
        return x.cpu(), counts

    whole, counts = run(32)
    assert counts[0] == counts[-1]
    lower_the_bound()
    cut, counts = run(32)
    assert counts[0] != counts[-1]
    torch.testing.assert_close(cut, whole)
    _, counts = run(250)
    assert counts[125][0] == counts[-1][0] and counts[125][1] + 3 < counts[-1][1]


@on_ranks(2)
def test_ranks_reach_the_bound_at_different_points(rank, world):
    lower_the_bound()
    x, one, before = torch.zeros(1).to("xla"), torch.ones(1).to("xla"), executions()
    for _ in range(600 + 400 * rank):
        x += one  # It makes one tensor.
    assert executions() == before + 1 + rank
    with fused():
        before = executions()
        for _ in range(2):
            dist.all_reduce(x)
            for _ in range(300):
                x += one
        assert executions() == before
    same(x, [4100])
