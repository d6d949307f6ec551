"""Every patch leaves CPU tensors and other backends alone."""

import datetime
import io
import re

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.checkpoint import SavePlan
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage
from torch.distributed.tensor import Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from torch_xla_ext import fused
from torch_xla_ext.cli import catalog
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import PATCHES

from harness import ROOT, on_ranks, python, shared_dir

pytestmark = pytest.mark.quick


def tensor_calls(rank):
    names = [name for name in catalog.CALLS if "uneven" not in name and name != "all_to_all"]
    samples = [catalog.CALLS[name](next(catalog.trials(name, on_xla=False))) for name in names]
    return [[got.view(torch.int32).tolist() for got, _ in sample.run()] for sample in samples]


def object_calls(rank):
    everyone, on_root, shared, mine = [None] * 2, [None] * 2, [rank], [None]
    dist.all_gather_object(everyone, rank)
    dist.gather_object(rank, on_root if rank == 0 else None)
    dist.broadcast_object_list(shared, 1)
    dist.scatter_object_list(mine, ["a", "b"])
    return everyone, on_root, shared, mine


def group_calls(rank):
    group = dist.new_group([0, 1], datetime.timedelta(seconds=50))
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=60), group)
    dist.monitored_barrier(group)
    timeout = group._get_backend(torch.device("cpu")).options._timeout
    mesh = init_device_mesh("cpu", (2,))
    return type(group), dist.get_backend(group), timeout, mesh.get_coordinate()


def functional_calls(rank):
    x, world = torch.arange(4.0) + rank, dist.group.WORLD
    results = [
        functional.all_reduce(x, "sum", world),
        functional.broadcast(x, 1, world),
        functional.all_gather_tensor(x, 0, world),
        functional.reduce_scatter_tensor(x, "sum", 0, world),
        functional.all_to_all_single(x, None, None, world),
        *functional.all_reduce_coalesced([x], "sum", world),
        *functional.all_gather_into_tensor_coalesced([x], world),
        *functional.reduce_scatter_tensor_coalesced([x], "sum", [0], world),
    ]
    return [result.tolist() for result in results]


def copies(rank):
    x = torch.arange(3.0)
    made = [x.double(), torch.empty(3).copy_(x), *torch.ops.aten._to_cpu([x])]
    torch_xla.sync()
    xm.save(x, saved := io.BytesIO(), master_only=False)
    made.append(torch.load(io.BytesIO(saved.getvalue())))
    made += [*torch_xla._XLAC._xla_get_cpu_tensors([x]), xm._maybe_convert_to_cpu(x)]
    return [(y.dtype, y.tolist()) for y in made]


def xm_on_cpu_tensors(rank):
    with pytest.raises(RuntimeError) as caught:
        torch_xla._XLAC._xla_all_reduce("sum", torch.ones(1), 1.0, [], True)
    return str(caught.value).splitlines()[0]


def random_numbers(rank):
    torch.manual_seed(1)
    torch_xla.manual_seed(2)
    with torch.random.fork_rng():
        torch.manual_seed(3)
    return torch.rand(2).tolist()


def recomputed(rank):
    torch.manual_seed(0)
    x, seen = torch.ones(8, requires_grad=True), []

    def block(y):
        seen.append(y.data_ptr() == x.data_ptr())
        return torch.nn.functional.dropout(y).square()

    for reentrant in (False, True):
        checkpoint(block, x, use_reentrant=reentrant).sum().backward()
    assert seen == [True] * 4
    traced = torch.compile(
        lambda y: checkpoint(torch.sin, y, use_reentrant=False), backend="eager", fullgraph=True
    )
    traced(x).sum().backward()
    return x.grad.tolist()


def devices(rank):
    assert torch._utils._get_available_device_type() is None
    assert torch.get_device_module() is torch.cpu
    torch.manual_seed(0)
    made = [torch.full((2,), 3), torch.linspace(0, 1, 3), torch.randperm(3), torch.zeros(1)]
    made += dist.utils._recursive_to(made[0], torch.device("cpu"), True)
    return [(x.device, x.tolist()) for x in made]


def ddp_gradient(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([rank + 1.0])).sum().backward()
    return model.module.weight.grad.tolist()


def compiled(rank):
    torch._dynamo.reset()
    return torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2)).tolist()


def zero_state(rank):
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.5, momentum=0.9)
    sum(weights).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict()
    return repr(optimizer.state_dict()) if rank == 0 else None


def dtensors(rank):
    torch.manual_seed(0)
    mesh, x = init_device_mesh("cpu", (2,)), torch.randn(2, 2, 4, 4)
    heads = distribute_tensor(x, mesh, [Shard(1)])
    copies = distribute_module(torch.nn.LayerNorm(4), mesh)(distribute_tensor(x, mesh))
    embedding = parallelize_module(
        torch.nn.Embedding(4, 2), mesh, RowwiseParallel(input_layouts=Replicate())
    )
    with sdpa_kernel(SDPBackend.MATH):
        attended = torch.nn.functional.scaled_dot_product_attention(copies, copies, copies)
    made = [
        heads.redistribute(mesh, [Shard(2)]) * torch.tensor(2.0),
        copies.redistribute(mesh, [Shard(0)]),
        attended,
        torch.rand_like(heads),
    ]
    made = [y.to_local() for y in made] + [embedding(torch.arange(4)), heads.new_tensor([1])]
    return [(type(y), y.tolist()) for y in made], repr(torch._C._dispatch_keys(heads))


def sequence_parts(rank):
    from torch.distributed.tensor.experimental import context_parallel

    tokens = torch.arange(8)
    with context_parallel(init_device_mesh("cpu", (2,)), buffers=[tokens], buffer_seq_dims=[0]):
        return tokens.tolist()


def differentiable_calls(rank):
    x, world = torch.arange(4.0).requires_grad_(), dist.group.WORLD
    y = functional.all_gather_tensor_autograd(x, 0, world)
    y = functional.reduce_scatter_tensor_autograd(y, "sum", 0, world)
    y.square().sum().backward()
    torch._dynamo.reset()
    total = torch.compile(
        lambda z: functional.all_reduce(z, "sum", world), backend="eager", fullgraph=True
    )
    return type(y), hasattr(x, "wait"), x.grad.tolist(), total(x.detach()).tolist()


def sharded_training(rank):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    for module in (*model, model):
        fully_shard(module)
    model(torch.full((2, 3), rank + 1.0)).sum().backward()
    torch.nn.utils.clip_grad.clip_grad_norm_(model.parameters(), 0.5)
    dcp.async_save(model.state_dict(), checkpoint_id=shared_dir() / "saved").result()
    writer = dcp.FileSystemWriter(shared_dir() / "saved")
    dcp.async_save(model.state_dict(), storage_writer=writer).result()
    dcp.load(state := model.state_dict(), checkpoint_id=shared_dir() / "saved")
    return [x.to_local().tolist() for x in (*state.values(), model[0].weight.grad)]


def training_tools(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    seen = []

    def hook(state, bucket):
        seen.extend(gradient.tolist() for gradient in bucket.gradients())
        return default_hooks.allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    model(torch.ones(2)).sum().backward()
    seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
    with pytest.raises(ValueError, match="SyncBatchNorm expected input tensor to be on GPU"):
        torch.nn.SyncBatchNorm(2)(torch.ones(2, 2))
    stage = PipelineStage(model.module, rank, 2, torch.device("cpu"))
    return seen, len(stage._get_init_p2p_neighbors_ops())


def spmd_calls(rank):
    from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

    return SPMDSavePlanner().create_global_plan([SavePlan([], planner_data={})])[0], xr.is_spmd()


def autocast_operators(rank):
    x = torch.arange(4.0).view(1, 1, 2, 2)
    with torch.autocast("xla", dtype=torch.bfloat16):
        made = [torch.nn.functional.scaled_dot_product_attention(x, x, x), x[0, 0].mv(x[0, 0, 1])]
    return [(y.dtype, y.tolist()) for y in made]


def safetensors_files(rank):
    import safetensors.torch as st

    model, path = torch.nn.Linear(1, 1), shared_dir() / f"weights{rank}"
    model.bias = model.weight = torch.nn.Parameter(torch.ones(1))
    st.save_model(model, path)
    return st.load_model(model, path), st.save(st.load_file(path))


def pretrained_model(rank):
    from transformers import PretrainedConfig, PreTrainedModel

    model, resets = PreTrainedModel(PretrainedConfig()), []
    model.weight, model._use_kernels = torch.nn.Parameter(torch.ones(1)), True
    model.reset_kernels = model.set_use_kernels = lambda *args, **kwargs: resets.append(args)
    model.save_pretrained(folder := shared_dir() / f"pretrained{rank}")
    return model.eval().training, resets, sorted(path.name for path in folder.glob("*"))


# For the targets that match each pattern, work on CPU tensors or a Gloo group that passes by them.
PROBES = {
    r"ops\.c10d\.": tensor_calls,
    r"c10d:\w+_object(_list)?$": object_calls,
    r"process_group|barrier|_set_pg_timeout|DeviceMesh": group_calls,
    r"_c10d_functional": functional_calls,
    r"aten\.|_xla_get_cpu_tensors|_xla_sync_multi|_xla_(step|wait)|xla_model:save": copies,
    r"_XLAC\._xla_(all|coll|reduce)_?": xm_on_cpu_tensors,
    r"seed|fork_rng": random_numbers,
    r"utils\.checkpoint": recomputed,
    r"device_module|device_type|_recursive_to|aten\.(\w*empty|full|linspace|randperm)": devices,
    r"aten\.(scaled_dot|mv|addmv|linalg|bilinear|cross|dot|index_put|scatter)": autocast_operators,
    r"PreTrainedModel": pretrained_model,
    r"^safetensors": safetensors_files,
    r"DistributedDataParallel": ddp_gradient,
    r"dynamo_bridge|_run_cached_graph": compiled,
    r"zero_redundancy_optimizer": zero_state,
    r"distributed\.tensor|_make_dtensor|aten\.(layer_norm|scaled_dot)": dtensors,
    r"context_parallel": sequence_parts,
    r"_c10d_functional_autograd|_maybe_wrap_tensor|torch:Tensor$": differentiable_calls,
    r"_fully_shard|StateDictStager|_create_cpu_state_dict|_save_state_dict": sharded_training,
    r"GradBucket|clip_grad|SyncBatchNorm|pipelining": training_tools,
    r"SPMDSavePlanner|use_spmd": spmd_calls,
}


@on_ranks(2, backend="gloo", env={"MULTICPU_STRICT": 0})
def test_patches_change_nothing_for_cpu_tensors_and_gloo(rank, world):
    before = {pattern: probe(rank) for pattern, probe in PROBES.items()}
    at_import = {when.IMPORT_TORCH, when.IMPORT_TORCH_XLA}
    assert {patch.when for patch in PATCHES if patch.installed} <= at_import
    group = dist.new_group(backend="xlax")
    with fused():
        dist.all_reduce(torch.ones(1).to("xla"), group=group)
    after = {pattern: probe(rank) for pattern, probe in PROBES.items()}
    for patch in PATCHES:
        if not (patch.needed and patch.replacement) or patch.when is when.LOCAL_RANK:
            continue
        assert patch.installed, patch.target
        if patch.when is when.IMPORT_TORCH_XLA:  # It came before the probes. See test/device.
            continue
        patterns = [pattern for pattern in PROBES if re.search(pattern, patch.target)]
        assert patterns, f"{patch.target} has no probe"
        assert all(after[pattern] == before[pattern] for pattern in patterns), patch.target


def test_accelerate_is_not_patched_where_it_does_not_run_on_xla():
    program = (
        "import torch_xla_ext.accelerate, accelerate\n"
        "from torch_xla_ext.patching.registry import PATCHES\n"
        "device = accelerate.Accelerator().device\n"
        "print(device, {p.when.description for p in PATCHES if p.installed})"
    )
    out = python("-c", program, env={"USE_TORCH_XLA": 0}).stdout
    assert out == "cpu {'On `import torch`'}\n"


def test_the_manual_lists_the_patches_as_they_are():
    listed = python(ROOT / "docs" / "list_patches.py").stdout
    assert listed == (ROOT / "docs" / "patches.md").read_text(), "run `make docs`"
