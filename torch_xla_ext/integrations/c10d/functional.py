"""XLA kernels for torch's functional collectives. Each makes an output and submits a row's op."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.backend import ops
from torch_xla_ext.backend.arguments import ArgumentError
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.device import when
from torch_xla_ext.integrations.c10d.other_backends import check_group
from torch_xla_ext.patching.kernels import xla_kernel
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank


def _submit(engine: Engine, row: ops.Row, output: torch.Tensor, *args: Any) -> torch.Tensor:
    engine.run(row, (output, *args), {}, functional=True)
    return output


def _op(name: str) -> Any:
    return getattr(dist.ReduceOp, name.upper())


def _rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.new_empty((rows, *tensor.shape[1:]))


def _all_reduce(engine: Engine, tensor: torch.Tensor, op: str) -> torch.Tensor:
    return _submit(engine, ops.allreduce, tensor.clone(), _op(op))


def _broadcast(engine: Engine, tensor: torch.Tensor, root: int) -> torch.Tensor:
    return _submit(engine, ops.broadcast, tensor.clone(), root)


def _all_gather(engine: Engine, tensor: torch.Tensor, size: int) -> torch.Tensor:
    output = _rows(tensor, size * (len(tensor) if tensor.dim() else 1))
    return _submit(engine, ops._allgather_base, output, tensor)


def _reduce_scatter(engine: Engine, tensor: torch.Tensor, op: str, size: int) -> torch.Tensor:
    output = _rows(tensor, len(tensor) // size)
    return _submit(engine, ops._reduce_scatter_base, output, tensor, _op(op))


def _all_to_all(
    engine: Engine, tensor: torch.Tensor, receive: Sequence[int], send: Sequence[int]
) -> torch.Tensor:
    output = _rows(tensor, sum(receive) if receive else len(tensor))
    return _submit(engine, ops.alltoall_base, output, tensor, receive, send)


def _kernel(call: str, lower: Any, previous: Callable[..., Any], *args: Any) -> Any:
    tensors, *settings, name = args
    group = next((group for group, known in c10d.world.pg_names.items() if known == name), None)
    if not isinstance(group, ProcessGroupXlax):  # Such as "", which `xm.all_reduce` passes.
        check_group(call, name)
        current_rank().scheduler.before_xm_collective()
        return previous(*args)

    def run(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_complex():
            return lower(group.engine, tensor, *settings)
        if lower in (_all_reduce, _reduce_scatter) and settings[0].lower() not in ("sum", "avg"):
            reason = f"expected SUM or AVG for {tensor.dtype}, got {settings[0].upper()}"
            group.engine.refuse(call, ArgumentError(reason))
        # A kernel runs below functionalization, where writes do not pass through views.
        pairs = torch.view_as_real_copy(tensor if tensor.dim() else tensor.reshape(1))
        output = torch.view_as_complex_copy(lower(group.engine, pairs, *settings))
        return output if tensor.dim() or lower is _all_gather else output.reshape(())

    with group.engine.rank.scheduler.launching_after():
        return run(tensors) if isinstance(tensors, torch.Tensor) else [run(t) for t in tensors]


for _name, _parameters, _lower in [
    ("all_reduce", "input reduce_op group_name", _all_reduce),
    ("all_reduce_coalesced", "inputs reduce_op group_name", _all_reduce),
    ("broadcast", "input src group_name", _broadcast),
    ("all_gather_into_tensor", "input group_size group_name", _all_gather),
    ("all_gather_into_tensor_coalesced", "inputs group_size group_name", _all_gather),
    ("reduce_scatter_tensor", "input reduce_op group_size group_name", _reduce_scatter),
    ("reduce_scatter_tensor_coalesced", "inputs reduce_op group_size group_name", _reduce_scatter),
    ("all_to_all_single", "input output_split_sizes input_split_sizes group_name", _all_to_all),
]:
    patch(
        f"torch:ops._c10d_functional.{_name}.default",
        when.IMPORT_TORCH_XLA,
        "Runs it in its xlax group, and refuses a Gloo group. torch_xla's kernels ignore the group",
        _parameters,
        how=xla_kernel,
    )(functools.partial(_kernel, _name, _lower))
