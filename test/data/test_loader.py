"""ShardedDeviceLoader on real ranks."""

import collections
import dataclasses
import datetime
import itertools
import multiprocessing
import os
import random
import re
import threading
import time
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
    get_worker_info,
)
from torch_xla.distributed.parallel_loader import MpDeviceLoader

from torch_xla_ext import CollectiveError, ShardedDeviceLoader

from harness import compiles, on_ranks, run_ranks, same

pytestmark = pytest.mark.filterwarnings("error:The ranks hold different data")


def sharded(data, batch_size=2, **settings):
    return ShardedDeviceLoader(DataLoader(data, batch_size, **settings), "xla")


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def epoch(loader):
    """This rank's batches and the gathered samples. All ranks must have seen the same shapes."""
    mine, gathered = [], []
    for batch in loader:
        assert batch.is_xla
        mine.append(batch.tolist())
        gathered += loader.gather(batch.cpu()).tolist()
    summary = [len(batch) for batch in mine], gathered
    assert everyones(summary) == [summary] * dist.get_world_size()
    return mine, gathered


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def seed(value):
    torch.manual_seed(value)
    random.seed(value)
    np.random.seed(value)


class Numbers(IterableDataset):
    """`shuffle(n)` picks the next of the n items that are left."""

    def __init__(self, items, shuffle=None):
        self.items, self.shuffle = list(items), shuffle

    def __iter__(self):
        items = list(self.items)
        while items:  # It draws at every item, not only at the start.
            yield items.pop(self.shuffle(len(items)) if self.shuffle else 0)


class SizedNumbers(Numbers):
    def __len__(self):
        return len(self.items)


def split_over_workers(worker):
    info = get_worker_info()
    info.dataset.items = info.dataset.items[worker :: info.num_workers]
    seed(int(os.environ["RANK"]))


class Computed:
    def __init__(self, count, function):
        self.count, self.function = count, function

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.function(index)


@on_ranks(4)
def test_each_rank_gets_its_own_part(rank, world):
    loader = sharded(range(12))
    assert epoch(loader) == ([[2 * rank, 2 * rank + 1], [8 + rank]], list(range(12)))
    assert len(loader) == 2
    for count in (0, 1, 3, 9, 17):
        for data in (range(count), SizedNumbers(range(count))):
            loader = sharded(data)
            mine, gathered = epoch(loader)
            assert (len(mine), gathered) == (len(loader), list(range(count)))
            loader = sharded(data, drop_last=True)
            assert epoch(loader)[1] == list(range(count // 8 * 8))
            assert len(loader) == count // 8

    read = []
    loader = sharded(Computed(16, lambda i: read.append(i) or i))
    read.clear()
    list(loader)
    assert read == [2 * rank, 2 * rank + 1, 8 + 2 * rank, 9 + 2 * rank]


@on_ranks()
def test_all_ranks_shuffle_alike_and_anew(rank, world):
    seed(0)
    alone = DataLoader(range(21), 4, shuffle=True)
    expected = [torch.cat(list(alone)).tolist() for _ in range(2)]
    assert expected[0] != expected[1]
    seed(rank)
    loader = sharded(range(21), shuffle=True)
    assert [epoch(loader)[1] for _ in range(2)] == expected

    def with_generator(seed):
        return DataLoader(range(9), 2, True, generator=torch.Generator().manual_seed(seed))

    own = ShardedDeviceLoader(with_generator(5 + rank), "xla")
    assert epoch(own)[1] == torch.cat(list(with_generator(5))).tolist()

    class PythonSampler:
        def __iter__(self):
            return iter(torch.tensor(random.sample(range(11), 11)))

    for sampler in (PythonSampler(), WeightedRandomSampler([1] * 11, 11, replacement=False)):
        assert sorted(epoch(sharded(range(11), sampler=sampler))[1]) == list(range(11))

    seed(3)  # Ranks that are seeded alike stay so.
    epoch(loader)
    assert len(set(everyones(torch.rand(()).item()))) == 1


@on_ranks()
def test_samplers_of_other_kinds(rank, world):
    batches = [[0, 1, 2], [3], [4, 5], [6, 7], [8, 9]]
    loader = ShardedDeviceLoader(DataLoader(range(10), batch_sampler=batches), "xla")
    mine = [[[0, 1, 2], [4, 5], [8, 9]], [[3, 3, 3], [6, 7], [8, 9]]][rank]
    assert epoch(loader) == (mine, list(range(10)))

    ready = [torch.tensor(batch) for batch in batches]

    class Doubling(DataLoader):
        def __iter__(self):
            return (batch * 2 for batch in super().__iter__())

    for given in (ready, iter(ready), DataLoader(ready, None), DataLoader(Numbers(ready), None)):
        assert epoch(ShardedDeviceLoader(given, "xla")) == (mine, list(range(10)))
    seed(rank)
    doubled = epoch(ShardedDeviceLoader(Doubling(range(9), 2, shuffle=True), "xla"))[1]
    assert sorted(doubled) == list(range(0, 18, 2))

    endless = sharded(Computed(0, int), 1, sampler=itertools.count())
    first = [batch.item() for batch in itertools.islice(endless, 150)]
    assert first == list(range(rank, 300, 2))


@on_ranks(3)
def test_a_sharded_loader_is_left_alone(rank, world):
    sampler = DistributedSampler(range(10))
    plain = DataLoader(range(10), 3, sampler=sampler)
    loader = ShardedDeviceLoader(plain, "xla")
    for number in range(2):
        sampler.set_epoch(number)
        order = torch.randperm(10, generator=torch.Generator().manual_seed(number)).tolist()
        assert epoch(loader) == ([batch.tolist() for batch in plain], order)
    assert len(loader) == 2

    part = range(rank, 12, world)
    for data, sampler in (
        (list(part), None),
        (Subset(Computed(12, int), part), None),
        (range(12), SubsetRandomSampler(part)),
    ):
        with pytest.warns(UserWarning, match="hold different data"):
            loader = sharded(data, sampler=sampler)
        mine, gathered = epoch(loader)
        assert (sorted(itertools.chain(*mine)), sorted(gathered)) == (list(part), list(range(12)))


@on_ranks(3)
def test_uneven_shards_take_the_same_steps(rank, world):
    part = [[0, 1, 2, 3, 4], [5, 6, 7], []][rank]
    expected = [[[0, 1], [2, 3], [4]], [[5, 6], [7, 7], [4]], [[0, 1], [2, 3], [4]]][rank]
    declared = Numbers(part)
    declared.rank, declared.world_size = rank, world
    assert epoch(sharded(declared)) == (expected, [0, 1, 5, 6, 2, 3, 7, 4])

    warnings.filterwarnings("ignore", "The ranks hold different data")
    for data, workers in ((part, 0), (Numbers(part), 0), (Numbers(part), 1)):
        loader = sharded(data, num_workers=workers)
        for _ in range(2):
            assert epoch(loader) == (expected, [0, 1, 5, 6, 2, 3, 7, 4])
    assert len(sharded(part)) == 3
    loader = sharded(range(2 * rank + 3), drop_last=True)
    assert (len(loader), epoch(loader)[0]) == (1, [[0, 1]])


@on_ranks()
def test_a_stream_shuffles_alike_and_anew(rank, world):
    def drawing_collate(items):
        for _ in range(rank + 1):
            random.random(), np.random.rand(), torch.rand(())
        return torch.tensor(items)

    seed(rank)
    workers = {"num_workers": 2, "worker_init_fn": split_over_workers}
    for draw, settings in (
        (random.randrange, {}),
        (np.random.randint, {}),
        (lambda n: int(torch.randint(n, ())), {}),
        (random.randrange, workers),
        (np.random.randint, workers | {"persistent_workers": True}),
    ):
        loader = sharded(Numbers(range(23), draw), collate_fn=drawing_collate, **settings)
        next(iter(loader))
        first, second = epoch(loader)[1], epoch(loader)[1]
        assert first != second
        assert sorted(first) == sorted(second) == list(range(23))
    with pytest.raises(TypeError, match="len"):
        len(loader)


@on_ranks()
def test_workers_and_collate_fn_are_kept(rank, world):
    def item(index):
        return index, get_worker_info().id, os.getpid(), os.environ["STARTED"], random.random()

    def collate(items):
        return {"ids": torch.tensor([each[0] for each in items]), "notes": [e[1:] for e in items]}

    seed(0)
    for persistent in (False, True):
        loader = sharded(
            Computed(11, item),
            num_workers=2,
            collate_fn=collate,
            persistent_workers=persistent,
            worker_init_fn=lambda _: os.environ.update(STARTED="yes"),
        )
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
        if step == 4:
            break
    eventually(lambda: not [t for t in threading.enumerate() if "loader" in t.name])

    outer = iter(loader)
    next(outer), next(iter(loader))
    with pytest.raises(RuntimeError, match="another one began"):
        next(outer)


@on_ranks()
def test_steps_are_launched_and_compile_once(rank, world):
    for every, expected in ((1, [0, 1, 2, 3, 4]), (2, [0, 0, 2, 2, 4])):
        loader = ShardedDeviceLoader(DataLoader(range(20), 2), "xla", batches_per_execution=every)
        ended, seen = [], []
        for _ in loader:
            seen.append(len(ended))
            xm.add_step_closure(ended.append, (None,))
        assert (seen, len(ended)) == (expected, 5)

    loader, counts = sharded(range(19), shuffle=True), []
    for _ in range(3):
        assert sum(loader.gather(batch * 2).cpu().sum() for batch in loader) == 19 * 18
        counts.append(compiles())
    assert counts[1] == counts[2]


@on_ranks()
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


Pair = collections.namedtuple("Pair", "double texts")


@dataclasses.dataclass
class Result:
    pair: Pair
    missing: None = None


class Custom:
    def __init__(self, items):
        self.ids = torch.tensor(items)


@on_ranks()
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
        rows = [torch.arange(2 + i // 2) for i in batch.tolist()]
        ragged, both = loader.gather({"rows": rows, "both": (batch, batch)}).values()
        assert [column.tolist() for column in both] == [ids.tolist()] * 2
        assert [len(row) for row in ragged] == [2 + i // 2 for i in ids.tolist()]

    loader = sharded(range(3), collate_fn=Custom)
    assert [(b.ids.is_xla, loader.gather(b.ids).tolist()) for b in loader] == [(True, [0, 1, 2])]

    table = torch.arange(15).view(3, 5)
    time_major = DataLoader(table.T, 2, collate_fn=lambda items: torch.stack(items, 1))
    loader = ShardedDeviceLoader(time_major, "xla", batchdim=1)
    same(torch.cat([loader.gather(batch).cpu() for batch in loader], 1), table)


@on_ranks()
def test_errors_reach_every_rank(rank, world):
    def fails_on_rank_1(error, text):
        return pytest.raises(error if rank == 1 else CollectiveError, match=text)

    def item(index):
        if (rank, index) == (1, 6):
            raise OSError("bad file")
        return index

    class Lines(IterableDataset):
        def __init__(self, draw):
            self.draw = draw

        def __iter__(self):
            self.draw()
            return map(item, range(12))

    for data, settings in (
        (Computed(12, item), {}),
        (Computed(12, item), {"num_workers": 1}),
        (Lines(int), {}),
        (Lines(random.random), {}),
    ):
        steps = iter(sharded(data, **settings))
        next(steps)
        with fails_on_rank_1(OSError, "bad file") as caught:
            next(steps)
        assert rank == 1 or caught.value.culprits == [1]
    with fails_on_rank_1(OSError, "bad file"):
        list(sharded(range(12), sampler=map(item, range(12))))

    loader = sharded(range(4))
    for batch in loader:
        with fails_on_rank_1(ValueError, r"x\['loss'\] has the shape \[\]"):
            loader.gather({"loss": batch.sum() if rank else batch})
        with pytest.raises(CollectiveError, match=r"rank 1: x: float32\[rows, 4\]"):
            loader.gather(torch.zeros(2, 3 + rank))
        same(loader.gather(batch), range(4))
    with pytest.raises(RuntimeError, match="inside the loop"):
        loader.gather(batch)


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
        assert loader._team.group.engine.guard.timeout == (77 if backend else 1800)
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
