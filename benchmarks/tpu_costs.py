"""Print what the TPU compiler makes of each lowering, beside the stock `xla` backend's."""

import argparse
import collections
import json
import os
import re
import subprocess
import sys
from unittest import mock

os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1")

import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from torch_xla.distributed.xla_backend import ProcessGroupXla

from torch_xla_ext import hlo
from torch_xla_ext.cli.tpu.compiler import TpuCompiler
from torch_xla_ext.cli.tpu.lowerings import lowerings
from torch_xla_ext.hlo.lowering import LOWERINGS

BY_NAME = {lowering.name: lowering for lowering in LOWERINGS}
TOPOLOGIES = {"v5e:2x2": 4, "v6e:16x16": 256}
ELEMENTS = 1 << 20  # 4 MiB of float32 on the larger side of each call
LARGE = 1 << 25  # Too much for the memory on the chip, where temporary arrays do not count.
WIDTH = 512  # Tensors are matrices, for which the compiler has more to offer than for vectors.
ODD_WIDTH = 501
COLLECTIVE = re.compile(
    r"= (\(.*?\)|\S+) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)"
    r"(?:-start)?\("
)


def matrix(elements):
    width = WIDTH if elements % ODD_WIDTH else ODD_WIDTH
    return (elements // width, width)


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
    """The collectives that remain, the bytes that a rank receives in them, and temporary memory."""
    text, temporary = compiler.compile(module)
    ops = [(opcode, result_bytes(shape)) for shape, opcode in COLLECTIVE.findall(text)]
    assert ops, f"no collective found in:\n{text}"
    found = collections.Counter(f"{opcode} {amount(size)}" for opcode, size in ops)
    share = 1 - 1 / compiler.replicas
    on_a_ring = {"all-reduce": 2 * share, "reduce-scatter": compiler.replicas * share}
    return {
        "collectives": ", ".join(name if n == 1 else f"{n} x {name}" for name, n in found.items()),
        "received": sum(size * on_a_ring.get(opcode, share) for opcode, size in ops),
        "temporary": temporary,
    }


def stock(call, op, ranks, dtype, size):
    """The module that rank 0, the root, traces with the stock backend. Nothing is launched."""
    group = ProcessGroupXla(None, 0, ranks, None)

    def tensor(elements=size):
        dims = matrix(elements) if dtype.is_floating_point else elements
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


def rows(ranks, elements):
    """Each row's label, our program, and the arguments of `stock`."""
    world, part = (tuple(range(ranks)),), elements // ranks
    whole, one, each = (matrix(elements),), (matrix(part),), (matrix(part),) * ranks
    odd = ((part // WIDTH, ODD_WIDTH),)
    for call, kind, op, inputs, outputs, *narrow in [
        ("all_reduce", "all_reduce", "sum", whole, whole),
        ("all_reduce", "all_reduce", "max", whole, whole),
        ("all_reduce", "all_reduce", "max", whole, whole, "bf16"),
        ("broadcast", "broadcast", None, whole, whole),
        ("scatter", "scatter", None, each, one),
        ("scatter", "scatter", None, each, one, "bf16"),
        ("all_gather", "all_gather", None, one, each),
        ("all_gather_into_tensor", "all_gather", None, one, whole),
        ("reduce_scatter", "reduce_scatter", "sum", each, one),
        ("reduce_scatter", "reduce_scatter", "sum", odd * ranks, odd),
        ("reduce_scatter", "reduce_scatter", "max", each, one),
        ("reduce_scatter_tensor", "reduce_scatter", "sum", whole, one),
        ("all_to_all_single", "all_to_all", None, whole, whole),
    ]:
        size = elements if kind in ("all_reduce", "broadcast") else part
        size = torch.Size(*odd).numel() if outputs is odd else size
        type, dtype = ("bf16", torch.bfloat16) if narrow else ("f32", torch.float32)
        notes = [op and op.upper(), narrow and "bfloat16", outputs is odd and f"{ODD_WIDTH} wide"]
        yield (
            ", ".join(filter(None, [call, *notes])),
            hlo.Collective(BY_NAME[kind], type, inputs, outputs, world, op, shaped=True),
            (call, op or "sum", ranks, dtype, size),
        )
    peers = {"all_gather": "all_gather_into_tensor", "scatter": "reduce_scatter_tensor"}
    for name, _, program in lowerings(ranks):
        if name.startswith("objects") and elements == ELEMENTS:
            size = min(program.inputs[0][0], program.outputs[0][0])
            call = peers.get(program.lowering.name, program.lowering.name)
            yield name, program, (call, "sum", ranks, torch.uint8, size)


def costs(compiler, elements):
    """Ours and the stock backend's, for each row."""
    return {
        label: [cost(compiler, program.module()), cost(compiler, stock(*peer))]
        for label, program, peer in rows(compiler.replicas, elements)
    }


def print_table(title, header, lines):
    print(f"### {title}\n")
    rule = ["---" if "collectives" in name or name == "Call" else "--:" for name in header]
    for cells in [header, rule, *lines]:
        print(f"| {' | '.join(cells)} |")
    print(flush=True)


def in_own_process(topology, elements):
    """libtpu reads its flags once, and they differ between generations."""
    command = [sys.executable, __file__, "--json", topology, "--elements", str(elements)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="TOPOLOGY", help="print one topology's costs as JSON")
    parser.add_argument("--elements", type=int, default=ELEMENTS, help="the size for --json")
    if (args := parser.parse_args()).json:
        print(json.dumps(costs(TpuCompiler(args.json), args.elements)))
        return
    for topology, chips in TOPOLOGIES.items():
        print_table(
            f"{chips} chips (`{topology}`)",
            ["Call", "xlax: collectives", "Temporary", "Stock: collectives", "Temporary"],
            [
                [label, *(x for c in pair for x in (c["collectives"], amount(c["temporary"])))]
                for label, pair in in_own_process(topology, ELEMENTS).items()
            ],
        )
    small, large = (in_own_process(name, LARGE) for name in TOPOLOGIES)
    print_table(
        f"Temporary memory for {amount(4 * LARGE)}",
        ["Call", "xlax, 4 chips", "Stock, 4 chips", "xlax, 256 chips", "Stock, 256 chips"],
        [[name, *(amount(c["temporary"]) for c in small[name] + large[name])] for name in small],
    )


if __name__ == "__main__":
    main()
