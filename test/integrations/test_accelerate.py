"""accelerate under `import torch_xla_ext.accelerate`, which only ranks may run."""

import collections
import copy
import dataclasses
import datetime
import importlib
import os
import random
import sys
import threading
import time
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from accelerate import Accelerator, DataLoaderConfiguration, InitProcessGroupKwargs, PartialState
from accelerate.test_utils.scripts import test_ops, test_script, test_sync
from accelerate.utils import (
    broadcast,
    broadcast_object_list,
    gather,
    gather_object,
    reduce,
    synchronize_rng_states,
)
from accelerate.utils.operations import DistributedOperationException
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import DataLoader, IterableDataset

from torch_xla_ext import CollectiveError

from harness import compiles, on_ranks, run_ranks, same, shared_dir

# test_accelerate_launch.py runs this file again with an earlier release first on the path.
assert accelerate.__version__ == os.environ.get("EXPECTED_ACCELERATE", "1.16.0")


def patch():
    importlib.import_module("torch_xla_ext.accelerate")


def start(**options):
    patch()
    return Accelerator(**options)


def configured(**options):
    return start(dataloader_config=DataLoaderConfiguration(**options))


def gathered(accelerator, loader):
    return [x for batch in loader for x in accelerator.gather_for_metrics(batch).tolist()]


def prefetching():
    return any(thread.name == "xlax-prefetch" for thread in threading.enumerate())


@dataclasses.dataclass
class Config:
    path: Path


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


@on_ranks(3, backend=None)
def test_operations(rank, world):
    patch()
    assert not dist.is_initialized() and not torch_xla._XLAC._xla_runtime_is_initialized()
    accelerator = Accelerator()
    device = accelerator.device
    assert dist.get_backend() == "xlax"
    assert accelerator.distributed_type == accelerate.DistributedType.XLA
    assert (accelerator.process_index, accelerator.local_process_index) == (rank, rank)
    assert accelerator.num_processes == xr.world_size() == world

    assert gather_object([str(rank)] * rank) == ["1", "2", "2"]
    items = [Config(Path(f"run{rank}")), {rank}]
    assert broadcast_object_list(items, from_process=2) is items
    assert items == [Config(Path("run2")), {2}]

    for source in range(world):
        mine = torch.tensor([rank, float("inf")], device=device)
        out = broadcast({"a": [mine], "b": (torch.tensor(rank, device=device),)}, source)
        same(out["a"][0], [source, float("inf")])
        same(out["b"][0], source)
        same(mine, [source, float("inf")])
        assert out["a"][0].device == out["b"][0].device == device

    nested = gather({"n": torch.tensor(rank, device=device), "cpu": torch.tensor([[rank == 1]])})
    same(nested["n"], [0, 1, 2])
    same(nested["cpu"], [[False], [True], [False]])
    assert nested["n"].device == device and nested["cpu"].is_cpu
    same(gather(torch.arange(2.0, device=device).expand(2, 2).t()), [[0, 0], [1, 1]] * 3)

    value = torch.tensor([rank + 1.0], device=device, requires_grad=True)
    same(reduce(value, "sum", scale=0.5), [3])
    same(reduce([value])[0], [2])
    same(reduce(value, "max"), [3])
    same(value, [rank + 1])

    with accelerator.split_between_processes(list("abcd")) as share:
        assert gather_object([share]) == [["a", "b"], ["c"], ["d"]]
    with accelerator.split_between_processes(torch.arange(4), apply_padding=True) as share:
        same(gather(share), [0, 1, 2, 3, 3, 3])

    generator = torch.Generator().manual_seed(rank)
    torch.manual_seed(rank + 10)
    xm.set_rng_state(rank + 20)
    synchronize_rng_states(["generator", "torch", "xla"], generator)
    assert (generator.initial_seed(), torch.initial_seed(), xm.get_rng_state()) == (0, 10, 20)

    accelerator.end_training()
    assert not dist.is_initialized()
    assert gather_object([rank]) == [0, 1, 2]


@on_ranks(backend=None, env={"ACCELERATE_DEBUG_MODE": "1"})
def test_debug_mode(rank, world):
    accelerator = configured(dispatch_batches=True)
    assert gathered(accelerator, accelerator.prepare(DataLoader(range(5), 2))) == list(range(5))
    for operation in (gather, broadcast, reduce):
        with pytest.raises(DistributedOperationException, match=r"Process 1: \[2\]"):
            operation(torch.zeros(rank + 1, device=accelerator.device))


@on_ranks(backend=None)
def test_wait_for_everyone_times_out_and_names_the_rank(rank, world):
    handler = InitProcessGroupKwargs(backend="xlax", timeout=datetime.timedelta(seconds=5))
    accelerator = start(kwargs_handlers=[handler])
    if rank == 1:
        time.sleep(0.3)
        (shared_dir() / "arrived").touch()
    accelerator.wait_for_everyone()
    assert (shared_dir() / "arrived").exists()
    if rank == 0:
        with pytest.raises(CollectiveError, match="barrier") as caught:
            accelerator.wait_for_everyone()
        assert caught.value.culprits == [1]


@pytest.mark.parametrize("backend", ["xlax", "gloo", "xla"])
def test_a_group_that_the_script_made_is_kept(backend):
    def check(rank, world):
        dist.init_process_group(backend, init_method="xla://" if backend == "xla" else None)
        made, accelerator = dist.group.WORLD, start()
        assert dist.group.WORLD is made
        assert gather_object([rank]) == [0, 1]
        same(gather(torch.tensor([rank], device=accelerator.device)), [0, 1])

    run_ranks(check, backend=None)


@pytest.mark.parametrize("spmd", [False, True])
def test_one_process_with_several_devices(spmd):
    def check(rank, world):
        for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"):
            del os.environ[name]
        if spmd:
            xr.use_spmd()
        patch()
        with pytest.raises(ValueError, match='must be "xlax" or left out'):
            PartialState(backend="gloo")
        accelerator = Accelerator()
        assert accelerator.num_processes == 1 and dist.is_initialized() != spmd
        assert gather_object(["a"]) == ["a"]
        assert gathered(accelerator, accelerator.prepare(DataLoader(range(5), 2))) == list(range(5))
        trained, expected = train(accelerator, 1), reference(1)
        torch.testing.assert_close(trained, expected)
        accelerator.wait_for_everyone()

    run_ranks(check, 1, backend=None, env={"CPU_NUM_DEVICES": 2})


@on_ranks(3, backend=None)
def test_every_sample_is_gathered_once(rank, world):
    for dispatch in (False, True):
        accelerator = configured(dispatch_batches=dispatch)
        for count in (7, 12, 67):
            loader = accelerator.prepare(DataLoader(range(count), batch_size=2))
            assert gathered(accelerator, loader) == list(range(count))
        seen = []
        for batch in accelerator.prepare(DataLoader(range(10), batch_size=2)):
            assert batch.device == accelerator.device
            seen += accelerator.gather_for_metrics([f"s{i}" for i in batch.tolist()])
        assert seen == [f"s{i}" for i in range(10)]
    accelerator = configured()
    rest = accelerator.skip_first_batches(accelerator.prepare(DataLoader(range(18), 2)), 1)
    assert gathered(accelerator, rest) == list(range(6, 18))
    assert gathered(accelerator, accelerator.prepare(DataLoader(Stream(11), 2))) == list(range(11))
    assert accelerator.gradient_state.active_dataloader is None and not prefetching()


@on_ranks(backend=None)
def test_loader_prefetches_and_cleans_up(rank, world):
    accelerator, loaded = start(), []
    ahead = threading.Event()

    def collate(items):
        loaded.append(threading.current_thread())
        if len(loaded) == 6:
            ahead.set()
        return torch.tensor(items)

    loader = accelerator.prepare(DataLoader(range(400), 2, collate_fn=collate))
    for _ in loader:
        assert ahead.wait(30) and not accelerator.gradient_state.end_of_dataloader
        break
    # The first two batches show whether loading draws random numbers.
    assert threading.current_thread() not in loaded[2:] and len(loaded) < 20 and not prefetching()
    assert loader.dataset == range(400) and len(loader) == 100

    def broken(items):
        if items[0] < 4 or items[0] > 150:
            raise OSError("unreadable sample")
        return torch.tensor(items)

    for start_at in (0, 100):
        with pytest.raises(OSError, match="unreadable sample"):
            list(accelerator.prepare(DataLoader(range(start_at, 200), 2, collate_fn=broken)))

    loader = accelerator.prepare(DataLoader(range(91), 4, num_workers=1, persistent_workers=True))
    unfinished = iter(loader)
    next(unfinished)
    assert gathered(accelerator, loader) == list(range(91))


Row = collections.namedtuple("Row", "x y")


@on_ranks(backend=None)
def test_loaders_give_what_they_give_on_other_devices(rank, world):
    accelerator = configured(dispatch_batches=False)

    def collate(items):
        x = torch.tensor(items)
        return collections.OrderedDict(
            row=Row(x, (x + 1, "name")),
            counts=collections.defaultdict(int, x=x),
            own=Config(collections.UserDict(x=[Row(x, None)])),
            packed=pack_sequence([x]),
        )

    for step, batch in enumerate(accelerator.prepare(DataLoader(range(8), collate_fn=collate))):
        row, counts, own, packed = batch.values()
        types = [type(part) for part in (batch, row, row.y, counts, own.path)]
        assert types == [
            collections.OrderedDict,
            Row,
            tuple,
            collections.defaultdict,
            collections.UserDict,
        ]
        assert counts["missing"] == 0 and row.y[1] == "name" and packed.batch_sizes.is_cpu
        for tensor in (row.x, row.y[0] - 1, counts["x"], own.path["x"][0].x, packed.data):
            assert tensor.device == accelerator.device
            same(tensor, [2 * step + rank])

    # accelerate cannot tell the padding of a stream that each rank reads.
    assert gathered(accelerator, accelerator.prepare(DataLoader(Stream(5), 2))) == [
        *range(5),
        *range(3),
    ]

    class LateShuffle(IterableDataset):
        def __iter__(self):
            yield from range(20)
            rest = list(range(20, 60))
            while rest:
                time.sleep(0.005 * rank)
                yield rest.pop(random.randrange(len(rest)))

    seen = []
    random.seed(0)
    for batch in accelerator.prepare(DataLoader(LateShuffle(), 2)):
        random.random()
        seen += accelerator.gather(batch).tolist()
    assert sorted(seen) == list(range(60))

    # accelerate reads one batch ahead, so batch n + 1 draws before step n does.
    loader = accelerator.prepare(DataLoader(range(24), collate_fn=lambda _: random.random()))
    random.seed(0)
    draws = [random.random() for _ in range(24)]
    random.seed(0)
    pairs = [(batch, random.random()) for batch in loader]
    assert pairs == list(zip([draws[0], *draws[1:22:2]], [*draws[2::2], draws[23]], strict=True))


@on_ranks(backend=None)
def test_shuffling_follows_the_users_generator(rank, world):
    def shuffled(seed, batch_size):
        generator = torch.Generator().manual_seed(seed)
        return DataLoader(range(12), batch_size, shuffle=True, generator=generator)

    accelerator, plain = start(), shuffled(7, 4)
    torch.manual_seed(rank)
    mine = shuffled(7 + rank, 2)
    generator, loader = mine.generator, accelerator.prepare(mine)
    assert mine.generator is generator
    for _ in range(3):
        assert gathered(accelerator, loader) == torch.cat(list(plain)).tolist()

    loader = accelerator.prepare(DataLoader(range(12), 2, shuffle=True))
    first, second = gathered(accelerator, loader), gathered(accelerator, loader)
    assert sorted(first) == sorted(second) == list(range(12)) and first != second


@on_ranks(backend=None)
def test_a_stateful_loader_resumes_after_the_batch_that_was_used(rank, world):
    sys.path.append(os.path.join(sys.prefix, "for-tests", "torchdata"))
    accelerator = configured(use_stateful_dataloader=True)
    loader = accelerator.prepare(DataLoader(range(40), 2))
    for step, _ in enumerate(loader):
        if step == 2:
            accelerator.save_state(shared_dir() / "state")
            break
    accelerator.wait_for_everyone()
    accelerator.load_state(shared_dir() / "state")
    rest = gathered(accelerator, loader)
    # accelerate 1.10 takes one step off the saved position, on any device.
    assert rest == list(range(8 if accelerate.__version__.startswith("1.10.") else 12, 40))


INPUTS = torch.linspace(-2, 3, 40).reshape(20, 2)


def new_model(seed):
    torch.manual_seed(seed)
    return torch.nn.Linear(2, 1)


def reference(window, clip=None):
    """Two epochs in one CPU process, in batches of 4."""
    model = new_model(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for rows in INPUTS.split(4 * window) * 2:
        for batch in rows.split(4):
            (model(batch).square().mean() / window).backward()
        if clip:
            getattr(torch.nn.utils, clip)(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train(accelerator, window, clip=None):
    accelerator.gradient_accumulation_steps = window
    model = new_model(accelerator.process_index)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5, fused=True)
    loader = DataLoader(INPUTS, 4 // accelerator.num_processes)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for epoch in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(batch).square().mean())
                if clip and accelerator.sync_gradients:
                    norm = getattr(accelerator, clip)(model.parameters(), 0.5)
                    if norm is not None and accelerator.is_main_process:
                        assert norm.item() > 0  # A read on one rank must not hang.
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 0:  # As from a checkpoint that another device wrote.
            saved = copy.deepcopy(optimizer.state_dict())
            saved["param_groups"][0]["fused"] = True
            optimizer.load_state_dict(saved)
    return {name: value.cpu() for name, value in model.state_dict().items()}


@on_ranks(backend=None)
def test_training_equals_one_process(rank, world):
    accelerator = start()
    # With 5 steps in an epoch, the last window of 2 or 3 is short.
    for window, clip in [(1, None), (3, None), (2, "clip_grad_norm_"), (2, "clip_grad_value_")]:
        torch.testing.assert_close(train(accelerator, window, clip), reference(window, clip))
    before = compiles()
    train(accelerator, 2, "clip_grad_value_")
    assert compiles() == before


@on_ranks(backend=None)
def test_gradients_are_averaged_once_for_each_window(rank, world):
    accelerator, calls = start(), []
    reduce_all = type(dist.group.WORLD).allreduce_coalesced
    type(dist.group.WORLD).allreduce_coalesced = lambda *a: calls.append(1) or reduce_all(*a)
    train(accelerator, 2, "clip_grad_norm_")
    assert len(calls) == 2 * 3

    # A gradient that grows after it was clipped is averaged again.
    model = new_model(0)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=0))
    model.bias.sum().backward()
    accelerator.clip_grad_norm_(model.parameters(), 100)
    (model.bias.sum() * rank).backward()
    optimizer.step()
    same(model.bias.grad, [1.5])


class NotXla:
    """A state on which accelerate's own tests do not return early."""

    distributed_type = accelerate.DistributedType.MULTI_GPU

    def __getattr__(self, name):
        return getattr(PartialState(), name)

    def __setattr__(self, name, value):
        setattr(PartialState(), name, value)


@on_ranks(backend=None)
def test_accelerates_own_tests_that_it_skips_on_xla(rank, world):
    start()
    test_ops.test_gather_object(NotXla())
    test_ops.test_op_checker(NotXla())
    test_sync.test_dataloader_break()
    test_script.central_dl_preparation_check()
    test_script.custom_sampler_check()
    test_script.check_seedable_sampler()
    test_script.check_seedable_sampler_with_data_seed()
    for split, dispatch, each in [(True, True, False), (False, True, True), (True, False, True)]:
        test_sync.test_gradient_accumulation_with_opt_and_scheduler(split, dispatch, each)


@pytest.mark.parametrize(
    "change, fault",
    [
        ("del operations._tpu_broadcast", "_tpu_broadcast is missing"),
        ("operations.reduce = lambda tensor, op: 0", r"reduce takes \(tensor, op\) where"),
        ("operations._tpu_gather = lambda tensor: 0", "_tpu_gather does not use all_gather, xm"),
    ],
)
def test_an_unknown_accelerate_is_refused_and_left_alone(change, fault):
    def check(rank, world):
        exec(change, {"operations": accelerate.utils.operations})
        code = PartialState.__init__.__code__
        with pytest.raises(ImportError, match=f"supports accelerate 1.10 to 1.16, but .*{fault}"):
            patch()
        assert PartialState.__init__.__code__ is code

    run_ranks(check, 1, backend=None)
