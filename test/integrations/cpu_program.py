"""A program on CPU tensors and Gloo that passes by every patch. test_patches.py runs it.

`cpu_program.py FOLDER` never imports this package, and imports torch_xla only for its last probes.
`cpu_program.py FOLDER patched` installs all patches first, and notes those that the probes reach.
"""

import datetime
import functools
import importlib
import inspect
import io
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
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

FOLDER, PATCHED = Path(sys.argv[1]), sys.argv[2:] == ["patched"]
PROBES, LAST_PROBES = [], []  # Each takes the rank. The last ones need torch_xla.
reached = set()


def outcome(call):
    try:
        return call()
    except Exception as error:
        return type(error), str(error).splitlines()[0]


@PROBES.append
def tensor_calls(rank):
    x, parts, got = torch.arange(2.0) + rank, [torch.zeros(2), torch.zeros(2)], torch.zeros(2)
    dist.all_gather(parts, x)
    dist.scatter(share := torch.zeros(2), parts if rank == 1 else None, src=1)
    messages = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, got, 1 - rank)]
    for work in dist.batch_isend_irecv(messages):
        work.wait()
    dist.all_reduce(x)
    return [y.tolist() for y in (x, *parts, share, got)]


@PROBES.append
def object_calls(rank):
    everyone, on_root, shared, mine = [None] * 2, [None] * 2, [rank], [None]
    dist.all_gather_object(everyone, rank)
    dist.gather_object(rank, on_root if rank == 0 else None)
    dist.broadcast_object_list(shared, 1)
    dist.scatter_object_list(mine, ["a", "b"])
    return everyone, on_root, shared, mine


@PROBES.append
def group_calls(rank):
    group = dist.new_group([0, 1], datetime.timedelta(seconds=50))
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=60), group)
    dist.monitored_barrier(group)
    timeout = group._get_backend(torch.device("cpu")).options._timeout
    mesh = init_device_mesh("cpu", (2,))
    return type(group), dist.get_backend(group), timeout, mesh.get_coordinate()


@PROBES.append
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


@LAST_PROBES.append
def copies(rank):
    import torch_xla
    import torch_xla.core.xla_model as xm

    x = torch.arange(3.0)
    made = [x.double(), torch.empty(3).copy_(x), *torch.ops.aten._to_cpu([x])]
    torch_xla.sync()
    xm.save(x, saved := io.BytesIO(), master_only=False)
    made.append(torch.load(io.BytesIO(saved.getvalue())))
    made += [*torch_xla._XLAC._xla_get_cpu_tensors([x]), xm._maybe_convert_to_cpu(x)]
    return [(y.dtype, y.tolist()) for y in made]


@LAST_PROBES.append
def xm_on_cpu_tensors(rank):
    import torch_xla

    return outcome(lambda: torch_xla._XLAC._xla_all_reduce("sum", torch.ones(1), 1.0, [], True))


@PROBES.append
def random_numbers(rank):
    torch.manual_seed(1)
    with torch.random.fork_rng():
        torch.manual_seed(3)
        inside = torch.rand(2)
    with torch.random.fork_rng(enabled=False):
        torch.rand(2)
    return inside.tolist(), torch.rand(2).tolist()


@PROBES.append
def training_loop(rank):
    weight, scaler = torch.ones(2, requires_grad=True), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD([weight], 0.5)
    for batch in torch.utils.data.DataLoader(torch.arange(4.0), 2):
        scaler.scale(weight @ batch).backward()
        scaler.step(optimizer)
        scaler.update()
    dist.barrier()
    return weight.tolist()


@PROBES.append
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


@PROBES.append
def devices(rank):
    found = torch._utils._get_available_device_type(), torch.get_device_module().__name__
    torch.manual_seed(0)
    made = [torch.full((2,), 3), torch.linspace(0, 1, 3), torch.randperm(3), torch.zeros(1)]
    made += dist.utils._recursive_to(made[0], torch.device("cpu"), True)
    return found, [(x.device, x.tolist()) for x in made]


@PROBES.append
def accelerator_calls(rank):
    api = torch.accelerator
    dist.distributed_c10d._update_default_pg(dist.group.WORLD)
    names = "current_accelerator current_device_index current_stream synchronize empty_cache"
    names += " memory_stats reset_peak_memory_stats reset_accumulated_memory_stats"
    seen = [outcome(getattr(api, name)) for name in names.split() if hasattr(api, name)]
    seen += [outcome(lambda: api.set_device_index(0)), outcome(lambda: api.set_stream(None))]
    with api.device_index(None):
        seen += [outcome(torch.Stream), outcome(lambda: torch.device(0)), torch.Event("cpu").device]
    # CUDA words its errors otherwise in a fork of a process that has imported torch_xla.
    return [x[0] if type(x) is tuple else x for x in seen], torch._C._get_accelerator()


@PROBES.append
def calls_for_gpus(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(torch.nn.Linear(1, 1), device_id=torch.device("cpu"))
    slope = torch.func.grad(torch.square)(torch.tensor(3.0))
    return model, slope, outcome(lambda: dist.split_group(split_ranks=[[0], [1]]))


@PROBES.append
def ddp_gradient(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    model(torch.tensor([rank + 1.0])).sum().backward()
    return model.module.weight.grad.tolist()


@PROBES.append
def compiled(rank):
    torch._dynamo.reset()
    view = torch.compile(lambda x: x.t())(torch.ones(1, 2))  # Inductor needs no C++ for this.
    return view, torch.compile(lambda x: x * 2, backend="eager")(torch.ones(2)).tolist()


@PROBES.append
def zero_state(rank):
    weights = [torch.nn.Parameter(torch.ones(2)) for _ in range(2)]
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.SGD, lr=0.5, momentum=0.9)
    sum(weights).sum().backward()
    optimizer.step()
    optimizer.consolidate_state_dict()
    return repr(optimizer.state_dict()) if rank == 0 else None


@PROBES.append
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


@PROBES.append
def dtensor_extensions(rank):
    from torch.distributed.tensor._ops.utils import register_prop_rule
    from torch.distributed.tensor._random import OffsetBasedRNGTracker
    from torch.distributed.tensor.experimental import register_sharding

    mesh = init_device_mesh("cpu", (2,))
    x = distribute_tensor(torch.ones(2, 2), mesh, [Shard(0)])
    register_sharding(torch.ops.aten.hardswish.default)(lambda _: [([Shard(1)], [Shard(1)])])
    register_prop_rule(torch.ops.aten.mish.default)(rule := lambda schema: None)
    return [
        torch.nn.functional.hardswish(x).placements,
        x._op_dispatcher.sharding_propagator.op_to_rules[torch.ops.aten.mish.default] is rule,
        outcome(lambda: x.new([1.0])),
        outcome(lambda: OffsetBasedRNGTracker(mesh)),
    ]


@PROBES.append
def sequence_parts(rank):
    from torch.distributed.tensor.experimental import context_parallel

    tokens = torch.arange(8)
    with context_parallel(init_device_mesh("cpu", (2,)), buffers=[tokens], buffer_seq_dims=[0]):
        return tokens.tolist()


@PROBES.append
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


@PROBES.append
def sharded_training(rank):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Linear(3, 3))
    for module in (*model, model):
        fully_shard(module)
    model(torch.full((2, 3), rank + 1.0)).sum().backward()
    torch.nn.utils.clip_grad.clip_grad_norm_(model.parameters(), 0.5)
    dcp.async_save(model.state_dict(), checkpoint_id=FOLDER / "saved").result()
    writer = dcp.FileSystemWriter(FOLDER / "saved")
    dcp.async_save(model.state_dict(), storage_writer=writer).result()
    dcp.load(state := model.state_dict(), checkpoint_id=FOLDER / "saved")
    return [x.to_local().tolist() for x in (*state.values(), model[0].weight.grad)]


@PROBES.append
def resharded_over_fewer_ranks(rank):
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("replicate", "shard"))
    layer = fully_shard(torch.nn.Linear(2, 2), mesh=mesh, reshard_after_forward=True)
    layer.unshard()  # With `reshard_after_forward=2`, four ranks would take the next step.
    layer._get_fsdp_state()._fsdp_param_group.fsdp_params[0].to_sharded_post_forward()
    return layer.weight.to_local().tolist()


@PROBES.append
def training_tools(rank):
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    seen = []

    def hook(state, bucket):
        seen.extend(gradient.tolist() for gradient in bucket.gradients())
        return default_hooks.allreduce_hook(state, bucket)

    model.register_comm_hook(None, hook)
    model(torch.ones(2)).sum().backward()
    seen.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
    seen.append(outcome(lambda: torch.nn.SyncBatchNorm(2)(torch.ones(2, 2))))
    stage = PipelineStage(model.module, rank, 2, torch.device("cpu"))
    return seen, len(stage._get_init_p2p_neighbors_ops())


@LAST_PROBES.append
def spmd_calls(rank):
    import torch_xla.runtime as xr
    from torch_xla.experimental.distributed_checkpoint import SPMDSavePlanner

    return SPMDSavePlanner().create_global_plan([SavePlan([], planner_data={})])[0], xr.is_spmd()


@LAST_PROBES.append
def autocast_operators(rank):
    x = torch.arange(4.0).view(1, 1, 2, 2)
    with torch.autocast("xla", dtype=torch.bfloat16):
        made = [torch.nn.functional.scaled_dot_product_attention(x, x, x), x[0, 0].mv(x[0, 0, 1])]
    return [(y.dtype, y.tolist()) for y in made]


@PROBES.append
def safetensors_files(rank):
    import safetensors.torch as st

    model, path = torch.nn.Linear(1, 1), FOLDER / f"weights{rank}"
    model.bias = model.weight = torch.nn.Parameter(torch.ones(1))
    st.save_model(model, path)
    return st.load_model(model, path), st.save(st.load_file(path))


@LAST_PROBES.append
def pretrained_model(rank):
    from transformers import KernelConfig, PretrainedConfig, PreTrainedModel

    model = PreTrainedModel(PretrainedConfig())
    model.weight = torch.nn.Parameter(torch.ones(1))
    model.set_use_kernels(True, KernelConfig(kernel_mapping={}, inherit_mapping=False))
    model.save_pretrained(folder := FOLDER / f"pretrained{rank}")
    return model.eval().use_kernels, sorted(path.name for path in folder.glob("*"))


@LAST_PROBES.append
def generated_tokens(rank):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
    outputs = model.generate(torch.tensor([[1, 2]]), max_new_tokens=3, return_dict_in_generate=True)
    return outputs.sequences.tolist(), [type(value) for value in outputs.values()]


@PROBES.append
def moved_modules(rank):
    torch.manual_seed(0)
    model = torch.nn.GRU(2, 2)
    weight = model.weight_ih_l0
    model.double()
    weight.data = weight.data * 2
    series = torch.nn.utils.rnn.pack_padded_sequence(torch.ones(2, 2, 2).double(), [2, 1])
    return type(model), model.weight_ih_l0 is weight, model(series)[1].tolist()


@PROBES.append
def generators(rank):
    generator = torch.Generator().manual_seed(3)
    torch.save(generator, saved := io.BytesIO())

    def load():
        with torch.serialization.safe_globals([torch.Generator]):
            return torch.load(io.BytesIO(saved.getvalue())).initial_seed()

    torch._dynamo.reset()
    draw = torch.compile(lambda x, g: x + torch.rand(2, generator=g), backend="eager")
    kinds = isinstance(generator, torch.Generator), issubclass(type(generator), torch.Generator)
    return kinds, outcome(load), draw(torch.ones(2), generator).tolist()


@PROBES.append
def saved_files(rank):
    path, loaded = FOLDER / f"tensor{rank}.pt", []
    for is_zip in (True, False):
        torch.save(torch.arange(2), path, _use_new_zipfile_serialization=is_zip)
        loaded.append(torch.load(path, map_location="cpu"))
    return loaded


@PROBES.append
def habits(rank):
    weight = torch.nn.Parameter(torch.rand(2, generator=torch.Generator().manual_seed(0)))
    for name in ("Adagrad", "Adam", "SGD", "Adamax", "NAdam", "RAdam"):
        options = {"fused": True} if name in ("Adagrad", "Adam", "SGD") else {}
        weight.square().sum().backward()
        torch.nn.utils.clip_grad_value_(weight, 1.0, foreach=True)
        getattr(torch.optim, name)([weight], **options).step()
    torch.save(torch.ones(1, dtype=torch.uint16), file := io.BytesIO())
    streamed = outcome(lambda: weight.record_stream(None))
    with torch.inference_mode():
        return (weight * 2).tolist(), streamed, torch.load(io.BytesIO(file.getvalue()))


@PROBES.append
def precision_flags(rank):
    torch.set_float32_matmul_precision("high")
    seen = [torch.get_float32_matmul_precision()]
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    seen += [torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32]
    if hasattr(torch.backends, "fp32_precision"):
        torch.backends.fp32_precision = "none"
    return seen


def noting(slot, replacement):
    @functools.wraps(replacement)
    def noted(*args, **kwargs):
        reached.add(slot)
        return replacement(*args, **kwargs)

    return noted


def install_patches():
    from torch_xla_ext import register
    from torch_xla_ext.patching import registry

    def install(patches, _module=None, original=registry._install):
        for patch in patches:
            if inspect.isfunction(patch.replacement):
                patch.replacement = noting(" ".join(patch.slot), patch.replacement)
        original(patches)

    registry._install = install
    register()
    importlib.import_module("torch_xla")


def use_the_device():
    from torch_xla_ext import fused

    group = dist.new_group(backend="xlax")
    with fused():
        dist.all_reduce(torch.ones(1).to("xla"), group=group)


def main(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    dist.init_process_group("gloo")
    if PATCHED:
        by_gloo = set(reached)
        use_the_device()
        reached.intersection_update(by_gloo)
    results = {probe.__name__: repr(probe(rank)) for probe in PROBES}
    assert PATCHED or "torch_xla" not in sys.modules
    results |= {probe.__name__: repr(probe(rank)) for probe in LAST_PROBES}
    report = {"results": results}
    if PATCHED:
        from torch_xla_ext.device.when import THREADS
        from torch_xla_ext.patching.registry import PATCHES

        replacing = [patch for patch in PATCHES if patch.needed and patch.replacement]
        replacing = [patch for patch in replacing if patch.when is not THREADS]  # It has none.
        report["missed"] = [p.slot for p in replacing if " ".join(p.slot) not in reached]
    (FOLDER / f"report{rank}.json").write_text(json.dumps(report))
    dist.barrier()


if __name__ == "__main__":
    if PATCHED:
        install_patches()
    torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
