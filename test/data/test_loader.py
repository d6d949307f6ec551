"""How ShardedDeviceLoader runs: workers, prefetching, steps, errors and start-up."""

import collections
import datetime
import multiprocessing
import os
import random
import threading

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    TensorDataset,
    get_worker_info,
)
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import compiles, on_ranks, on_shared_ranks, run_ranks, same
from loader_helpers import (
    Computed,
    Numbers,
    epoch,
    eventually,
    seed,
    sharded,
)


@on_ranks()  # Its persistent workers outlive it.
def test_workers_and_collate_fn_are_kept(rank, world):
    def item(index):
        return index, get_worker_info().id, os.getpid(), os.environ["STARTED"], random.random()

    def collate(items):
        return {"ids": torch.tensor([each[0] for each in items]), "notes": [e[1:] for e in items]}

    seed(0)
    for persistent in (False, True):
        plain = DataLoader(
            Computed(11, item),
            2,
            num_workers=2,
            collate_fn=collate,
            persistent_workers=persistent,
            worker_init_fn=lambda _: os.environ.update(STARTED="yes"),
        )
        loader = ShardedDeviceLoader(plain, "xla", sharded=False)
        next(iter(loader))
        pids = set()
        for _ in range(2):
            steps = [loader.gather(batch) for batch in loader]
            assert [i for step in steps for i in step["ids"].tolist()] == list(range(11))
            worker, pid, started, draws = zip(*(n for s in steps for n in s["notes"]), strict=True)
            assert (set(worker), set(started), len(set(draws))) == ({0, 1}, {"yes"}, 11)
            pids |= set(pid)
        assert len(pids) == (4 if persistent else 8)
        if not persistent:
            eventually(lambda: not multiprocessing.active_children())


@on_ranks()
def test_prefetch_runs_ahead_and_ends_with_the_loop(rank, world):
    def threads():
        running = {thread.name.partition("_")[0] for thread in threading.enumerate()}
        return running & {"xlax-prefetch", "xlax-upload"}

    read = []
    data = DataLoader(Computed(1000, lambda i: read.append(i) or i))
    loader = ShardedDeviceLoader(
        data,
        torch_xla.device(),
        loader_prefetch_size=3,
        device_prefetch_size=2,
        host_to_device_transfer_threads=2,
    )
    read.clear()
    for step, batch in enumerate(loader):
        assert batch.item() == 2 * step + rank
        eventually(lambda: len(read) >= step + 6)  # noqa: B023
        assert len(read) == step + 6
        assert threads() == {"xlax-prefetch", "xlax-upload"}
        if step == 4:
            break
    eventually(lambda: not threads())


@on_shared_ranks()
def test_a_new_loop_ends_the_one_before(rank, world):
    loader = sharded(range(1000), 1)
    outer = iter(loader)
    next(outer), next(iter(loader))
    with pytest.raises(RuntimeError, match="another one began"):
        next(outer)


@pytest.mark.parametrize(("every", "expected"), [(1, [0, 1, 2, 3, 4]), (2, [0, 0, 2, 2, 4])])
@on_shared_ranks()
def test_steps_are_launched(rank, world, every, expected):
    for data in (range(20), Numbers(range(20))):  # The loop's own thread reads the stream.
        loader = ShardedDeviceLoader(DataLoader(data, 2), "xla", batches_per_execution=every)
        ended, seen = [], []
        for _ in loader:
            seen.append(len(ended))
            xm.add_step_closure(ended.append, (None,))
        assert (seen, len(ended)) == (expected, 5)


@on_shared_ranks()
def test_later_epochs_compile_nothing(rank, world):
    loader, counts = sharded(range(19), shuffle=True), []
    for _ in range(3):
        assert sum(loader.gather(batch * 2).cpu().sum() for batch in loader) == 19 * 18
        counts.append(compiles())
    assert counts[1] == counts[2]


@on_shared_ranks()
def test_training_equals_one_process_with_the_whole_batch(rank, world):
    seed(0)
    data = TensorDataset(torch.randn(14, 3), torch.randn(14, 1))

    def train(device, loader, wrap):
        seed(1)
        model = wrap(torch.nn.Linear(3, 1).to(device))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return [parameter.detach().cpu() for parameter in model.parameters()]

    actual = train("xla", sharded(data, shuffle=True), torch.nn.parallel.DistributedDataParallel)
    torch.testing.assert_close(actual, train("cpu", DataLoader(data, 4, True), lambda m: m))


def fails_on_rank_1():
    return pytest.raises(OSError if dist.get_rank() == 1 else CollectiveError, match="bad file")


def draw_a_number():
    """Unlike `random.random`, this pickles without a copy of the generator."""
    return random.random()


def read_item(index):
    if (dist.get_rank(), index) == (1, 6):
        raise OSError("bad file")
    return index


class Lines(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        self.draw()
        return map(read_item, range(12))


@pytest.mark.parametrize(
    ("data", "workers"),
    [
        (Computed(12, read_item), 0),
        (Computed(12, read_item), 1),
        (Lines(int), 0),
        (Lines(draw_a_number), 0),
    ],
    ids=["indexed", "in a worker", "stream", "random stream"],
)
@on_shared_ranks()
def test_an_error_in_the_data_reaches_every_rank(rank, world, data, workers):
    steps = iter(sharded(data, num_workers=workers))
    next(steps)
    with fails_on_rank_1() as caught:
        next(steps)
    assert rank == 1 or caught.value.culprits == [1]


@on_shared_ranks()
def test_an_error_in_the_sampler_reaches_every_rank(rank, world):
    with fails_on_rank_1():
        plain = DataLoader(range(12), 2, sampler=map(read_item, range(12)))
        list(ShardedDeviceLoader(plain, "xla", sharded=False))


def test_bad_arguments():
    data = DataLoader(range(4))
    for arguments, settings, error, text in (
        ((TensorDataset(torch.zeros(2)), "xla"), {}, TypeError, "wrap a data set"),
        ((MpDeviceLoader(data, "xla"), "xla"), {}, TypeError, "that it wraps"),
        ((data, "cpu"), {}, ValueError, "an XLA device"),
        ((data, "xla"), {"device_prefetch_size": 0}, ValueError, "at least 1"),
        ((data, "xla"), {"input_sharding": {}}, ValueError, "use_spmd"),
    ):
        with pytest.raises(error, match=text):
            ShardedDeviceLoader(*arguments, **settings)


@pytest.mark.parametrize("backend", [None, "gloo", "xla"])
def test_without_a_default_xlax_group(backend):
    def main(rank, world):
        if backend:
            import torch_xla.distributed.xla_backend  # noqa: F401

            method = "xla://" if backend == "xla" else None
            dist.init_process_group(backend, method, timeout=datetime.timedelta(seconds=77))
        loader = sharded(range(7))
        assert loader._group.process_group.engine.guard.timeout == (77 if backend else 1800)
        steps = [loader.gather((batch, batch.tolist())) for batch in loader]
        assert [(a.tolist(), b) for a, b in steps] == [([0, 1, 2, 3],) * 2, ([4, 5, 6],) * 2]
        assert xr.world_size() == 2
        same(xm.all_reduce("sum", torch.ones(1, device="xla")), [2])
        if not backend:
            dist.init_process_group("xlax")
            assert epoch(loader)[1] == list(range(7))

    run_ranks(main, backend=None)


@pytest.mark.parametrize("world", [1, 2])
def test_without_the_variables_of_torchrun(world):
    def main(rank, world):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
            del os.environ[name]
        if world > 1:  # As torch_xla.launch does.
            torch_xla._internal.pjrt.initialize_multiprocess(rank, world)
        loader = sharded(range(7))
        return [(len(batch), loader.gather(batch).tolist()) for batch in loader]

    alone = [(2, [0, 1]), (2, [2, 3]), (2, [4, 5]), (1, [6])]
    expected = alone if world == 1 else [(2, [0, 1, 2, 3]), (2, [4, 5, 6])]
    assert run_ranks(main, world, backend=None) == [expected] * world


class MovesItself(collections.namedtuple("MovesItself", "values thread")):
    def to(self, device):
        return MovesItself(self.values.to(device), threading.current_thread())


@on_shared_ranks()
def test_a_batch_that_moves_itself_does_so_on_the_tracing_thread(rank, world):
    """On another thread its `to` would race with the loop's sync, and now and then give zeros."""
    [batch] = sharded(range(4), collate_fn=lambda items: MovesItself(torch.tensor(items), None))
    assert batch.values.is_xla and batch.thread is threading.current_thread()
