"""Print what the TPU compiler makes of each lowering, beside the stock `xla` backend's."""

import collections
import os
import re
from unittest import mock

os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.distributed.xla_backend import ProcessGroupXla

from torch_xla_ext import hlo
from torch_xla_ext.cli import tpu_compiler

TOPOLOGIES = ["v5e:2x2", "v6e:16x16"]
ELEMENTS = 1 << 20  # 4 MiB of float32 on the larger side of each call
WIDTH = 512  # Tensors are matrices, for which the compiler has more to offer than for vectors.
COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)"
    r"(?:-start)?\("
)


def matrix(elements):
    return (elements // WIDTH, WIDTH)


def amount(size):
    for unit, shift in [("MiB", 20), ("KiB", 10)]:
        if size >> shift:
            return f"{size / (1 << shift):.4g} {unit}"
    return f"{size} B"


def result_bytes(shape):
    """Of the largest array in a result, which for an asynchronous form also lists the operand."""
    arrays = re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", shape)
    return max(
        int(bits) // 8 * torch.Size(map(int, filter(None, dims.split(",")))).numel()
        for bits, dims in arrays
    )


def cost(compiler, module):
    """The table's cells: the collectives that remain, and the temporary memory."""
    executable = compiler.compile(module)
    text = executable.hlo_modules()[0].to_string()
    found = collections.Counter(
        f"{opcode} {amount(result_bytes(shape))}" for shape, opcode in COLLECTIVE.findall(text)
    )
    assert found, f"no collective found in:\n{text}"
    listed = ", ".join(name if n == 1 else f"{n} x {name}" for name, n in found.items())
    return [listed, amount(executable.get_compiled_memory_stats().temp_size_in_bytes)]


def stock(call, op, ranks, dtype, size):
    """The module that rank 0, the root, traces with the stock backend. Nothing is launched."""
    group = ProcessGroupXla(None, 0, ranks, None)

    def tensor(elements=size):
        dims = matrix(elements) if dtype == torch.float32 else elements
        return torch.empty(dims, dtype=dtype).to("xla")

    def parts():
        return [tensor() for _ in range(ranks)]

    options = mock.Mock(rootRank=0, rootTensor=0, reduceOp=getattr(dist.ReduceOp, op.upper()))
    torch_xla._XLAC._set_all_reduce_token("xla:0", None)
    with (
        mock.patch.object(xr, "world_size", return_value=ranks),
        mock.patch.object(dist, "get_global_rank", return_value=0),
        mock.patch.object(torch_xla, "sync"),
    ):
        group._mesh = [list(range(ranks))]
        outputs = [tensor()]
        if call == "all_reduce":
            group.allreduce(outputs, options)
        elif call == "broadcast":
            group.broadcast(outputs, options)
        elif call == "scatter":
            group.scatter(outputs, [parts()], options)
        elif call == "all_gather":
            outputs = parts()
            group.allgather([outputs], [tensor()])
        elif call == "all_gather_into_tensor":
            outputs = [tensor(ranks * size)]
            group._allgather_base(outputs[0], tensor(), options)
        elif call == "reduce_scatter":
            group.reduce_scatter(outputs, [parts()], options)
        elif call == "reduce_scatter_tensor":
            group._reduce_scatter_base(outputs[0], tensor(ranks * size), options)
        else:
            assert call == "all_to_all_single"
            # The stock call, but with the groups listed, without which the compiler refuses it.
            outputs = [xm.all_to_all(tensor(ranks * size), 0, 0, ranks, group._mesh, False)]
        return torch_xla._XLAC._get_xla_tensors_hlo_proto(outputs)


def rows(ranks):
    """Each row's label, our program, and the arguments of `stock`."""
    world, part = (tuple(range(ranks)),), ELEMENTS // ranks
    whole, one, each = (matrix(ELEMENTS),), (matrix(part),), (matrix(part),) * ranks
    for call, kind, op, inputs, outputs in [
        ("all_reduce", "all_reduce", "sum", whole, whole),
        ("all_reduce", "all_reduce", "max", whole, whole),
        ("broadcast", "broadcast", None, whole, whole),
        ("scatter", "scatter", None, each, one),
        ("all_gather", "all_gather", None, one, each),
        ("all_gather_into_tensor", "all_gather", None, one, whole),
        ("reduce_scatter", "reduce_scatter", "sum", each, one),
        ("reduce_scatter_tensor", "reduce_scatter", "sum", whole, one),
        ("all_to_all_single", "all_to_all", None, whole, whole),
    ]:
        size = ELEMENTS if kind in ("all_reduce", "broadcast") else part
        yield (
            f"{call}, {op.upper()}" if op else call,
            hlo.Collective(kind, "f32", inputs, outputs, world, op),
            (call, op or "sum", ranks, torch.float32, size),
        )
    peers = {"all_gather": "all_gather_into_tensor", "scatter": "reduce_scatter_tensor"}
    for name, _, program in tpu_compiler.lowerings(ranks):
        if name.startswith("objects"):
            size = min(program.inputs[0][0], program.outputs[0][0])
            call = peers.get(program.kind, program.kind)
            yield name, program, (call, "sum", ranks, torch.uint8, size)


def main():
    for topology in TOPOLOGIES:
        compiler = tpu_compiler.TpuCompiler(topology)
        print(f"### {compiler.replicas} chips (`{topology}`)\n")
        print("| Call | xlax: collectives | Temporary | Stock: collectives | Temporary |")
        print("|---|---|--:|---|--:|")
        for label, program, peer in rows(compiler.replicas):
            cells = [label, *cost(compiler, program.module()), *cost(compiler, stock(*peer))]
            print(f"| {' | '.join(cells)} |", flush=True)
        print()


if __name__ == "__main__":
    main()
