"""The layout of TPU v2 and v3, in which each of a process's two threads is a rank."""

import contextlib
import datetime
import importlib
import json
import os
import signal
import sys
import threading
import time
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch_xla._internal import tpu
from torch_xla.experimental import plugins

import torch_xla_ext
from torch_xla_ext import CollectiveError
from torch_xla_ext.cli import catalog
from torch_xla_ext.device import bound, launching
from torch_xla_ext.multicpu.plugin import MultiCpuPlugin

from harness import hear, on_ranks, on_shared_ranks, own_output, python, same, shared_dir, tell

TWO_CORES = {"CPU_NUM_DEVICES": 4, "MULTICPU_DEVICES_PER_PROCESS": 2}
threads = on_shared_ranks(4, cores=2, deadline=120)
launcher = on_ranks(1, backend=None, deadline=200, env=TWO_CORES)


def ones():
    return torch.ones(4).to("xla")


def works(group=None):
    dist.all_reduce(x := ones(), group=group)
    same(x, [dist.get_world_size(group)] * 4)


def gather(item):
    dist.all_gather_object(items := [None] * dist.get_world_size(), item)
    return items


@contextlib.contextmanager
def in_turn(order):
    """The ranks run the block one after the other."""
    for _ in range(position := order.index(dist.get_rank())):
        dist.barrier()
    yield
    for _ in range(len(order) - position):
        dist.barrier()


@pytest.mark.quick
@threads
def test_each_thread_is_a_rank_with_its_own_device(rank, world):
    pids = gather(os.getpid())
    assert dist.get_rank() == rank and pids[0] == pids[1] != pids[2] == pids[3]
    assert dist.group.WORLD.engine.router.route.on_device
    own, local = torch.device("xla", rank % 2), xr.local_ordinal()
    torch.xla.set_device(local)
    for name in ("xla", own, f"xla:{local}"):
        assert torch.ones(1).to(name).device == own
    assert torch.ones(1, device="xla").device == torch.Generator("xla").device == own
    with pytest.raises(ValueError, match="Expected this thread's device"):
        torch.ones(1).to(f"xla:{1 - rank % 2}")

    seen = []
    (helper := threading.Thread(target=lambda: seen.append(dist.get_rank()))).start()
    helper.join()
    (leaf := ones().requires_grad_()).register_hook(lambda _: seen.append(dist.get_rank()))
    leaf.sum().backward()
    assert seen == [rank, rank]


@pytest.mark.parametrize("call", catalog.CALLS)
@threads
def test_tensor_collectives(rank, world, call):
    catalog.verify(call, dtype=torch.int32 if call in catalog.MOVES else torch.float32)
    catalog.verify(call, on_xla=False)


@threads
def test_objects_and_barriers(rank, world):
    notes = [{"rank": peer, "data": b"x" * 9000 * peer} for peer in range(world)]
    assert gather(notes[rank]) == notes
    dist.gather_object(notes[rank], found := [None] * world if rank == 1 else None, 1)
    assert found == (notes if rank == 1 else None)
    dist.broadcast_object_list(found := [notes[rank]], 3)
    assert found == [notes[3]]
    dist.scatter_object_list(found, notes if rank == 2 else None, 2)
    assert found == [notes[rank]]
    for barrier in (dist.barrier, dist.monitored_barrier):
        time.sleep(0.2 * (rank == 1))
        tell(f"{barrier.__name__}{rank}")
        barrier()
        assert (shared_dir() / f"{barrier.__name__}1").exists()


@pytest.mark.parametrize("parts", [[[0, 1], [2, 3]], [[0, 2], [1, 3]], [[1, 2, 3], [0]]], ids=str)
@threads
def test_subgroups(rank, world, parts):
    group, _ = dist.new_subgroups_by_enumeration(parts)
    members = next(part for part in parts if rank in part)
    for call in ("all_reduce", "all_gather", "broadcast"):
        catalog.verify(call, group=group)
    dist.all_gather_object(found := [None] * len(members), rank, group)
    assert found == members
    same(funcol.all_reduce(ones() * rank, "sum", group), [sum(members)] * 4)
    dist.barrier(group)
    dist.destroy_process_group(group)
    works()


def network():
    """Its weights come from no shared generator."""
    model = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3), nn.Tanh(), nn.Linear(3, 1))
    generator = torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(generator=generator)
    return model


ROWS = torch.randn(24, 2, generator=torch.Generator().manual_seed(1))


def fit(model, batches, optimizer=None, backward=torch.Tensor.backward):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    for batch in batches:
        optimizer.zero_grad()
        backward(model(batch).square().mean())
        optimizer.step()
    return [parameter.detach().cpu() for parameter in model.parameters()]


@threads
def test_ddp_trains_as_one_cpu_process(rank, world):
    model = nn.SyncBatchNorm.convert_sync_batchnorm(network()).to("xla")
    model[0].weight.data += rank  # DDP gives all ranks those of rank 0.
    model = DistributedDataParallel(model, device_ids=[xr.local_ordinal()])
    found = fit(model, [batch[rank::world] for batch in ROWS.split(8)])
    torch.testing.assert_close(found, fit(network(), ROWS.split(8)), atol=1e-4, rtol=1e-4)


WAITS = {
    "item": lambda x: x[0].item(),
    "cpu": lambda x: x.cpu(),
    "fallback": lambda x: x.unique(),
    "wait_device_ops": lambda x: xm.wait_device_ops(),
    "synchronize": lambda x: torch.xla.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
@threads
def test_a_thread_that_waits_for_its_device_does_not_hold_up_its_sibling(rank, world, wait):
    odd = dist.new_group([1, 3])
    torch_xla.sync()
    if rank % 2:
        hear(f"launched{rank - 1}")
        time.sleep(0.1)
        for each in WAITS.values():
            each(ones() + 1)
        dist.barrier(odd)
    total = xm.all_reduce("sum", ones())
    torch_xla.sync()
    tell(f"launched{rank}")
    WAITS[wait](total)
    same(total, [world] * 4)


@on_ranks(4, cores=2, deadline=60)
def test_a_thread_that_waits_for_its_devices_lock_does_not_hold_up_its_sibling(rank, world):
    """While a helper waits for the device, a launch keeps its lock. The next one waits for that."""
    even = dist.new_group([0, 2])
    if rank % 2:
        hear(f"waiting{rank - 1}")
    else:
        works(even)
    x, total = ones() * 3, xm.all_reduce("sum", ones())
    torch_xla.sync()
    if rank % 2 == 0:
        threading.Thread(target=xm.wait_device_ops).start()
        threading.Timer(1, tell, [f"waiting{rank}"]).start()
        time.sleep(0.3)
        for _ in range(3):
            dist.all_reduce(x, group=even)
        same(x, [24] * 4)
    same(total, [world] * 4)


@threads
def test_only_the_thread_in_a_compiled_step_is_taken_to_be_in_one(rank, world):
    """Or its all-reduce would join a graph that nothing launches, and its peer would wait."""
    odd = dist.new_group([1, 3])

    def step():
        tell(f"inside{rank}")
        hear("read")

    if rank % 2 == 0:
        return torch_xla.compile(step)()
    hear(f"inside{rank - 1}")
    dist.all_reduce(x := ones(), group=odd)
    if rank == 1:
        same(x, [2] * 4)
        tell("read")
    hear("read")


@threads
def test_a_device_follows_the_seed_of_its_own_thread(rank, world):
    def draws(order):
        with in_turn(order):
            torch.manual_seed(rank % 3)
        first = torch.rand(3, device="xla")
        with in_turn(order), torch.random.fork_rng():
            torch.manual_seed(99)
        torch_xla.sync()
        return first.tolist() + torch.rand(3, device="xla").tolist()

    everyones = gather(draws([0, 1, 2, 3]))
    assert everyones == gather(draws([3, 2, 1, 0]))
    assert everyones[0] == everyones[3] and len({*map(tuple, everyones)}) == 3
    assert torch.xla.initial_seed() == rank % 3


@on_ranks(2, cores=2, deadline=120)
def test_each_threads_graph_is_kept_small(rank, world):
    bound.LOOK, bound.CUT, bound.LIMIT = 300, 400, 500
    torch_xla.sync()
    x = ones()
    for _ in range(600):
        x = x + x.sign()
    assert torch_xla._XLAC._get_xla_tensors_text([x]).count("aten::add") <= 250
    same(x, [601] * 4)


def start(**options):
    importlib.import_module("torch_xla_ext.accelerate")
    from accelerate import Accelerator, DataLoaderConfiguration

    return Accelerator(dataloader_config=DataLoaderConfiguration(**options))


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(11))


@threads
def test_accelerate_gathers(rank, world):
    from accelerate.utils import broadcast_object_list, gather_object

    accelerator = start()
    assert (accelerator.process_index, accelerator.num_processes) == (rank, world)
    assert sorted(gather(accelerator.local_process_index)) == [0, 1, 2, 3]
    same(accelerator.gather(torch.tensor([rank, 7]).to("xla")), [0, 7, 1, 7, 2, 7, 3, 7])
    assert gather_object([f"rank {rank}"]) == [f"rank {peer}" for peer in range(world)]
    assert broadcast_object_list([rank], 3) == [3]
    for data in (range(11), Stream()):
        numbers, words = [], []
        for batch in accelerator.prepare(DataLoader(data, 2)):
            numbers += accelerator.gather_for_metrics(batch).tolist()
            words += accelerator.gather_for_metrics([*map(str, batch.tolist())])
        assert numbers == [*range(11)] and words == [*map(str, numbers)]


@threads
def test_accelerate_trains_and_resumes_as_one_cpu_process(rank, world):
    def plain():
        return nn.Sequential(*network()[::3])

    accelerator, model = start(), plain()
    model[0].weight.data += rank
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.5)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 2))
    fit(model, loader, optimizer, accelerator.backward)
    accelerator.save_state(folder := shared_dir() / "state")
    accelerator.wait_for_everyone()
    for _ in range(2):
        found = fit(model, loader, optimizer, accelerator.backward)
        torch.testing.assert_close(found, fit(plain(), ROWS.split(8) * 2), atol=1e-5, rtol=1e-4)
        accelerator.load_state(folder)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index + torch.rand(()) / 2


@pytest.mark.parametrize("option", ["even_batches", "dispatch_batches", "use_seedable_sampler"])
@threads
def test_a_shuffled_order_does_not_depend_on_which_thread_runs_first(rank, world, option):
    accelerator = start(**{option: True})
    data, workers = (Noisy(), 1) if option == "even_batches" else (range(16), 0)

    def epochs(order, seed):
        with in_turn(order):
            torch.manual_seed(seed)
        with in_turn(order):
            torch.rand(rank + order[0])
            loader = accelerator.prepare(DataLoader(data, 2, shuffle=True, num_workers=workers))
        return [[x for batch in loader for x in accelerator.gather(batch).tolist()] for _ in "ab"]

    first, second = epochs([0, 1, 2, 3], 5)
    assert sorted(map(int, first)) == sorted(map(int, second)) == [*range(16)] and first != second
    assert epochs([3, 2, 1, 0], 5) == [first, second] != epochs([0, 1, 2, 3], 6)


def _fully_shard():
    from torch.distributed.fsdp import fully_shard

    fully_shard(network().to("xla"))


def _xla_fsdp():
    from torch_xla.distributed.fsdp import XlaFullyShardedDataParallel

    XlaFullyShardedDataParallel(network().to("xla"))


def _lightning():
    importlib.import_module("torch_xla_ext.lightning")
    importlib.import_module("lightning").Fabric()


def _lm_eval():
    sys.path.append(f"{sys.prefix}/for-tests/lm_eval")  # `make test` installs it.
    importlib.import_module("lm_eval.evaluator").evaluate(None, {})


def _transformers(use):
    import transformers

    start()
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 2, "vocab_size": 4}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    if use == "generate":
        return model.to("xla").generate(torch.ones(1, 1, dtype=torch.long).to("xla"))
    return transformers.Trainer(model, transformers.TrainingArguments(str(shared_dir())))


class Backwards(torch.utils.data.Sampler):
    def __iter__(self):
        return reversed(range(8))


def _of(module):
    return importlib.import_module(f"torch.distributed.{module}")


REFUSED = {
    "DTensor": lambda: _of("device_mesh").init_device_mesh("xla", (2,)),
    "FSDP2": _fully_shard,
    "torch_xla's FSDP": _xla_fsdp,
    "torch.distributed.checkpoint": lambda: _of("checkpoint").save({}, checkpoint_id=shared_dir()),
    "pipeline": lambda: _of("pipelining").PipelineStage(network(), 0, 2, torch_xla.device()),
    "ZeRO": lambda: _of("optim").ZeroRedundancyOptimizer(network().parameters(), torch.optim.SGD),
    "eager mode": lambda: torch_xla.experimental.eager_mode(True),
    "ShardedDeviceLoader": lambda: torch_xla_ext.ShardedDeviceLoader(DataLoader(ROWS), "xla"),
    "stream": lambda: start(dispatch_batches=False).prepare(DataLoader(Stream())),
    "sampler": lambda: start().prepare(DataLoader(ROWS, sampler=Backwards())),
    "rng_types": lambda: type(start())(rng_types=["torch"]).prepare(DataLoader(ROWS)),
    "precision": lambda: torch_xla._XLAC._xla_set_mat_mul_precision("default"),
    "full_graph": lambda: torch_xla.compile(full_graph=True)(ones)(),
    "max_different_graphs": lambda: torch_xla.compile(max_different_graphs=1)(ones)(),
}
SLOW_TO_IMPORT = {
    "torch.compile": lambda: torch.compile(torch.sin)(ones()),
    "Lightning": _lightning,
    "Trainer": lambda: _transformers("Trainer"),
    "generate": lambda: _transformers("generate"),
    "lm_eval": _lm_eval,
}


@pytest.mark.parametrize(
    "name", [*REFUSED, *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW_TO_IMPORT)]
)
@on_shared_ranks(2, cores=2)
def test_all_else_is_refused_by_name(rank, world, name):
    # torch.compile wraps the error in one of its own, and on torch 2.8 FSDP2 asks for 2.9.
    text = rf"(?s){name}.* (needs a process for each rank, but here|needs? torch .*2\.9)"
    with pytest.raises((NotImplementedError, torch._dynamo.exc.BackendCompilerFailed), match=text):
        (REFUSED | SLOW_TO_IMPORT)[name]()
    works()


@on_ranks(2, cores=2, backend=None)
def test_settings_of_the_whole_process_must_suit_both_threads(rank, world):
    torch_xla.experimental.eager_mode(True)
    with pytest.raises(NotImplementedError, match="eager mode needs a process for each rank"):
        dist.init_process_group("xlax")
    tell(f"refused{rank}")
    hear(f"refused{1 - rank}")
    torch_xla.experimental.eager_mode(False)
    torch.set_float32_matmul_precision("high")
    dist.init_process_group("xlax")
    assert torch_xla._XLAC._xla_get_mat_mul_precision() == "high"
    dist.barrier()
    if rank == 0:
        with pytest.raises(NotImplementedError, match="Changing the matmul precision"):
            torch.set_float32_matmul_precision("medium")
    with pytest.raises(RuntimeError, match="SPMD cannot start"):
        xr.use_spmd()


@pytest.mark.slow
def test_xlax_run_is_refused(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import torch; torch.distributed.init_process_group('xlax')"
    )
    done = python("-m", "torch_xla_ext.cli", "run", "-n", 2, script, env=TWO_CORES, code=1)
    assert "drives 2 devices, as on TPU v2 and v3, and each needs a rank. `xlax run`" in done.stderr


@pytest.mark.parametrize("only", ["all_gather_object", pytest.param("", marks=pytest.mark.slow)])
def test_xlax_check(only):
    done = python("-m", "torch_xla_ext.cli", "check", "--json", "--only", only, env=TWO_CORES)
    report = json.loads(done.stdout)
    undone = [case["name"] for case in report["cases"] if case["status"] != "ok"]
    assert report["ranks"] == 4 and len(undone) == (0 if only else 2), undone


def fails(call, culprits, pattern):
    with pytest.raises(CollectiveError, match=pattern) as caught:
        call()
    assert caught.value.culprits == culprits, str(caught.value)


@on_ranks(4, cores=2, deadline=120)
def test_a_mismatch_and_a_late_thread_are_named(rank, world):
    x = torch.ones(7 if rank == 3 else 5).to("xla")
    fails(
        lambda: dist.all_reduce(x, group=dist.new_group()), [3], r"rank 3: +all_reduce\(float32\[7"
    )
    works()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3))

    def loads_its_data():
        hear("blamed")

    if rank == 1:
        return loads_its_data()
    fails(dist.barrier, [1], "(?s)rank 1 did not make this call.*in loads_its_data")
    if rank == 0:
        tell("blamed")


@on_ranks(4, cores=2, env={"MULTICPU_MEMORY_LIMIT": 4 << 20}, deadline=120)
def test_a_full_device_is_the_error_of_its_own_thread(rank, world):
    works()
    if rank == 0:
        lost = ones()[:1].expand(4 << 20) + 1
        torch_xla.sync()
        time.sleep(0.2)
        tell("refused")
        hear("unharmed")
        with pytest.raises(torch.OutOfMemoryError):
            lost.cpu()
        del lost
    elif rank == 1:
        hear("refused")
        y = ones() + 1
        torch_xla.sync()
        same(y + 1, [3] * 4)
        tell("unharmed")
    works()


def launch(function, start=None, grace=30.0):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    launching._GRACE_SECONDS = grace

    def main(*_):
        dist.init_process_group("xlax")
        works()
        function(dist.get_rank())

    start(main) if start else torch_xla.launch(main, start_method="fork")


@pytest.mark.quick
@launcher
def test_one_threads_exception_ends_the_job_and_the_others_can_save(rank, world):
    def main(rank):
        weights = ones() * 3
        torch_xla.sync()
        if rank == 3:
            raise KeyError("misspelt column")
        fails(works, [3], "rank 3 exited after it raised KeyError: 'misspelt column'")
        time.sleep(rank / 2)
        torch.save(weights.cpu(), shared_dir() / f"saved{rank}")

    with pytest.raises(KeyError, match="misspelt column") as caught:
        launch(main)
    assert caught.value.__notes__ == ["Raised by rank 3."]
    assert "rank 3 failed, so the job ends" in own_output()
    for peer in range(3):
        same(torch.load(shared_dir() / f"saved{peer}"), [3] * 4)


@pytest.mark.slow
@launcher
def test_a_thread_that_leaves_a_stuck_device_lets_its_sibling_save(rank, world):
    def main(rank):
        weights = ones() * 3
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=3))
        with torch_xla_ext.fused():
            dist.all_reduce(x := ones())
            if rank > 1:
                time.sleep(0.5)
                os.kill(os.getpid(), signal.SIGSTOP)
        try:
            x.cpu()
        finally:
            time.sleep(8 * rank)  # Longer than the watchdog waits for a process that is exiting.
            torch.save(weights.cpu(), shared_dir() / f"saved{rank}")

    launching._TERMINATE_SECONDS = 1.0
    with pytest.raises(CollectiveError, match="ranks 2, 3 "):
        launch(main, grace=20.0)
    for peer in range(2):
        same(torch.load(shared_dir() / f"saved{peer}"), [3] * 4)


@launcher
def test_a_process_that_dies_costs_both_its_ranks(rank, world):
    def main(rank):
        dist.barrier()
        if rank == 2:
            time.sleep(0.3)
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(60 * (rank == 3) + 1)
        with pytest.raises(CollectiveError, match=r"ranks? (2, 3|[23]) exited, was killed"):
            works()
        tell(f"told{rank}")

    with pytest.raises(RuntimeError, match=r"ranks 2, 3 \(pid \d+\) died of SIGKILL"):
        launch(main)
    assert len(list(shared_dir().glob("told*"))) == 2


@pytest.mark.slow
def test_spawned_processes_train_and_exit(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import os, torch, torch_xla, torch_xla_ext.accelerate, accelerate\n"
        "def main(index):\n"
        "    accelerator = accelerate.Accelerator()\n"
        "    model = accelerator.prepare(torch.nn.Linear(1, 1))\n"
        "    accelerator.backward(model(torch.full([1], index + 0.0).to('xla')).sum())\n"
        "    os.write(1, f'{index}:{model.weight.grad.item()} '.encode())\n"
        "if __name__ == '__main__':\n"
        "    torch_xla.launch(main)"
    )
    done = python(script, env=TWO_CORES)
    assert sorted(done.stdout.split()) == [f"{index}:1.5" for index in range(4)]
    assert "Traceback" not in done.stderr


@launcher
def test_ctrl_c_reaches_both_threads(rank, world):
    def main(rank):
        try:
            dist.barrier()
            tell(f"ready{rank}")
            if rank % 2:
                hear(f"ready{rank - 1}")
                os.kill(os.getpid(), signal.SIGINT)
            hear("never")
        finally:
            tell(f"saved{rank}")

    with pytest.raises(KeyboardInterrupt):
        launch(main)
    assert len(list(shared_dir().glob("saved*"))) == 4


@on_ranks(2, cores=2)
def test_accelerate_leaves_the_siblings_environment_and_safe_globals_alone(rank, world):
    from accelerate.utils import DistributedDataParallelKwargs, load

    start()
    sys.setswitchinterval(1e-5)
    torch.save(np.arange(3, dtype=np.uint32), path := shared_dir() / f"array{rank}")
    dist.barrier()
    for _ in range(200):
        settings = DistributedDataParallelKwargs(static_graph=True).to_kwargs()
        assert settings == {"static_graph": True} and "PJRT_DEVICE" in os.environ
        assert load(path).tolist() == [0, 1, 2]


@on_ranks(2, cores=2)
def test_siblings_do_not_fork_at_the_same_time(rank, world):
    events = []
    os.register_at_fork(
        before=lambda: (events.append("before"), time.sleep(0.2)),
        after_in_parent=lambda: events.append("after"),
    )
    dist.barrier()
    assert [batch.item() for batch in DataLoader([rank], num_workers=1)] == [rank]
    dist.barrier()
    assert events == ["before", "after"] * 2


class V3(MultiCpuPlugin):
    """torch_xla's own account of a host's chips, over MULTICPU's devices."""

    physical_chip_count = tpu.TpuPlugin.physical_chip_count
    configure_multiprocess = tpu.TpuPlugin.configure_multiprocess


@launcher
def test_a_notebook_on_a_tpu_v3_takes_this_path(rank, world):
    from accelerate import Accelerator, notebook_launcher
    from accelerate.utils import is_torch_xla_available

    tpu._get_metadata = None
    mock.patch.object(tpu, "num_available_chips", return_value=4).start()
    mock.patch("torch_xla_ext._compat.xla.found_libtpu", True).start()
    os.environ.update(TPU_ACCELERATOR_TYPE="v3-8", TPU_WORKER_ID="0", KAGGLE_URL_BASE="")
    os.environ.update(TPU_HOST_BOUNDS="1,1,1", CPU_NUM_DEVICES="8")
    plugins.register_plugin("TPU", V3())
    xr.set_device_type("TPU")
    is_torch_xla_available.cache_clear()
    importlib.import_module("torch_xla_ext.accelerate")
    torch.manual_seed(7)

    def cell(rank):
        accelerator = Accelerator(mixed_precision="bf16")
        assert tpu.num_available_devices() == accelerator.num_processes == 8
        assert sorted(gather(os.environ["TPU_VISIBLE_CHIPS"])) == [*"00112233"]
        assert torch.xla.initial_seed() == 7
        model = accelerator.prepare(nn.Linear(2, 2))
        assert len({str(weight) for weight in gather(model.weight.tolist())}) == 1
        with accelerator.autocast():
            assert (model.weight @ model.weight).dtype == torch.bfloat16
        assert "XLA_USE_BF16" not in os.environ
        tell(f"done{rank}")

    launch(cell, notebook_launcher)
    assert len(list(shared_dir().glob("done*"))) == 8
