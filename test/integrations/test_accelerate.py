"""accelerate's state and operations under `import torch_xla_ext.accelerate`."""

import datetime
import os
import time
from pathlib import Path

import accelerate
import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from accelerate import Accelerator, InitProcessGroupKwargs, PartialState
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
from torch.utils.data import DataLoader

from torch_xla_ext import CollectiveError

from accelerate_helpers import (
    Config,
    configured,
    gathered,
    patch,
    reference,
    start,
    train,
)
from harness import on_ranks, on_shared_ranks, run_ranks, same, shared_dir


@on_ranks(3, backend=None, by_ordinal=True)
def test_the_group_starts_with_the_accelerator(rank, world):
    patch()
    assert not dist.is_initialized() and not torch_xla._XLAC._xla_runtime_is_initialized()
    accelerator = Accelerator()
    assert dist.get_backend() == "xlax"
    assert accelerator.distributed_type == accelerate.DistributedType.XLA
    assert accelerator.process_index == xr.global_ordinal() == rank
    assert accelerator.local_process_index == int(os.environ["LOCAL_RANK"]) != rank
    assert accelerator.num_processes == xr.world_size() == world


@on_ranks(3, backend=None, by_ordinal=True)
def test_objects_are_gathered_after_end_training(rank, world):
    accelerator = start()
    accelerator.end_training()
    assert not dist.is_initialized()
    assert gather_object([rank]) == [0, 1, 2]


@pytest.mark.quick
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_gather_object(rank, world):
    start()
    assert gather_object([str(rank)] * rank) == ["1", "2", "2"]


@pytest.mark.quick
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_broadcast_object_list(rank, world):
    start()
    items = [Config(Path(f"run{rank}")), {rank}]
    assert broadcast_object_list(items, from_process=2) is items
    assert items == [Config(Path("run2")), {2}]


@pytest.mark.quick
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_broadcast(rank, world):
    device = start().device
    for source in range(world):
        mine = torch.tensor([rank, float("inf")], device=device)
        out = broadcast({"a": [mine], "b": (torch.tensor(rank, device=device),)}, source)
        same(out["a"][0], [source, float("inf")])
        same(out["b"][0], source)
        same(mine, [source, float("inf")])
        assert out["a"][0].device == out["b"][0].device == device


@pytest.mark.quick
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_gather(rank, world):
    device = start().device
    nested = gather({"n": torch.tensor(rank, device=device), "cpu": torch.tensor([[rank == 1]])})
    same(nested["n"], [0, 1, 2])
    same(nested["cpu"], [[False], [True], [False]])
    assert nested["n"].device == device and nested["cpu"].is_cpu
    same(gather(torch.arange(2.0, device=device).expand(2, 2).t()), [[0, 0], [1, 1]] * 3)


@pytest.mark.quick
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_reduce(rank, world):
    device = start().device
    value = torch.tensor([rank + 1.0], device=device, requires_grad=True)
    same(reduce(value, "sum", scale=0.5), [3])
    same(reduce([value])[0], [2])
    same(reduce(value, "max"), [3])
    same(value, [rank + 1])


@pytest.mark.quick
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_split_between_processes(rank, world):
    accelerator = start()
    with accelerator.split_between_processes(list("abcd")) as share:
        assert gather_object([share]) == [["a", "b"], ["c"], ["d"]]
    with accelerator.split_between_processes(torch.arange(4), apply_padding=True) as share:
        same(gather(share), [0, 1, 2, 3, 3, 3])


@pytest.mark.quick
@on_shared_ranks(3, backend=None, by_ordinal=True)
def test_synchronize_rng_states(rank, world):
    start()
    generator = torch.Generator().manual_seed(rank)
    torch.manual_seed(rank + 10)
    xm.set_rng_state(rank + 20)
    synchronize_rng_states(["generator", "torch", "xla"], generator)
    assert (generator.initial_seed(), torch.initial_seed(), xm.get_rng_state()) == (0, 10, 20)


@on_shared_ranks(backend=None, by_ordinal=True, env={"ACCELERATE_DEBUG_MODE": "1"})
def test_a_dispatching_loader_works_in_debug_mode(rank, world):
    accelerator = configured(dispatch_batches=True)
    assert gathered(accelerator, accelerator.prepare(DataLoader(range(5), 2))) == list(range(5))


@on_shared_ranks(backend=None, by_ordinal=True, env={"ACCELERATE_DEBUG_MODE": "1"})
def test_debug_mode_reports_shapes_that_differ(rank, world):
    accelerator = configured(dispatch_batches=True)
    for operation in (gather, broadcast, reduce):
        with pytest.raises(DistributedOperationException, match=r"Process 1: \[2\]"):
            operation(torch.zeros(rank + 1, device=accelerator.device))


@on_ranks(backend=None, by_ordinal=True)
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

    run_ranks(check, backend=None, by_ordinal=backend == "xla")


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

    run_ranks(check, 1, backend=None, by_ordinal=True, env={"CPU_NUM_DEVICES": 2})


class NotXla:
    """A state on which accelerate's own tests do not return early."""

    distributed_type = accelerate.DistributedType.MULTI_GPU

    def __getattr__(self, name):
        return getattr(PartialState(), name)

    def __setattr__(self, name, value):
        setattr(PartialState(), name, value)


@on_ranks(backend=None, by_ordinal=True)
def test_accelerates_own_tests_that_it_skips_on_xla(rank, world):
    start()
    test_ops.test_gather_object(NotXla())
    test_ops.test_op_checker(NotXla())
    test_sync.test_dataloader_break()
    test_sync.test_distributed_sync(Accelerator())
    test_sync.test_gradient_accumulation()
    test_script.central_dl_preparation_check()
    test_script.custom_sampler_check()
    test_script.check_seedable_sampler()
    test_script.check_seedable_sampler_with_data_seed()
    for split, dispatch, each in [(True, True, False), (False, True, True), (True, False, True)]:
        test_sync.test_gradient_accumulation_with_opt_and_scheduler(split, dispatch, each)


@on_ranks(backend=None, by_ordinal=True)
def test_a_function_of_an_unknown_form_fails_only_what_needs_it(rank, world):
    operations = accelerate.utils.operations
    del operations._tpu_broadcast
    operations.reduce = lambda tensor, op: 0
    operations._tpu_gather = lambda tensor: 0
    torch.testing.assert_close(train(start(), 1), reference(1))
    assert gather_object([rank]) == [0, 1]
    for name, fault in {
        "broadcast": "_tpu_broadcast is missing",
        "reduce": r"reduce takes \(tensor, op\) where",
        "gather": "_tpu_gather does not use all_gather, xm",
    }.items():
        words = f"^{name} cannot run on XLA.* supports accelerate 1.10 to 1.16, but .*{fault}"
        with pytest.raises(ImportError, match=words):
            getattr(operations, name)(torch.ones(1))
