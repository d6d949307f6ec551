"""XLA kernels for torch's functional collectives. torch_xla's own ignore the group."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.group import ProcessGroupXlax


def _op(name: str) -> Any:
    return dist.ReduceOp(getattr(dist.ReduceOp, name.upper()))


def _rows(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.new_empty((rows, *tensor.shape[1:]))


def _all_reduce(engine: Engine, tensor: torch.Tensor, op: str) -> torch.Tensor:
    output = tensor.clone()
    engine.traced("all_reduce", lambda check: check.all_reduce([output], _op(op)))
    return output


def _broadcast(engine: Engine, tensor: torch.Tensor, root: int) -> torch.Tensor:
    output = tensor.clone()
    engine.traced("broadcast", lambda check: check.broadcast([output], root))
    return output


def _all_gather(engine: Engine, tensor: torch.Tensor, size: int) -> torch.Tensor:
    output = _rows(tensor, size * (len(tensor) if tensor.dim() else 1))
    engine.traced(
        "all_gather_into_tensor", lambda check: check.all_gather_into_tensor(output, tensor)
    )
    return output


def _reduce_scatter(engine: Engine, tensor: torch.Tensor, op: str, size: int) -> torch.Tensor:
    output = _rows(tensor, len(tensor) // size)
    engine.traced(
        "reduce_scatter_tensor", lambda check: check.reduce_scatter_tensor(output, tensor, _op(op))
    )
    return output


def _all_to_all(
    engine: Engine, tensor: torch.Tensor, receive: Sequence[int], send: Sequence[int]
) -> torch.Tensor:
    output = _rows(tensor, sum(receive) if receive else len(tensor))
    engine.traced(
        "all_to_all_single", lambda check: check.all_to_all_single(output, tensor, receive, send)
    )
    return output


def _kernel(lower: Callable[..., torch.Tensor], previous: Callable[..., Any], *args: Any) -> Any:
    tensors, *settings, name = args
    group = c10d.group_named(name)
    if not isinstance(group, ProcessGroupXlax):  # Such as "", which `xm.all_reduce` passes.
        return previous(*args)

    def run(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_complex():
            return lower(group.engine, tensor, *settings)
        # A kernel runs below functionalization, where writes do not pass through views.
        pairs = torch.view_as_real_copy(tensor if tensor.dim() else tensor.reshape(1))
        output = torch.view_as_complex_copy(lower(group.engine, pairs, *settings))
        return output if tensor.dim() or lower is _all_gather else output.reshape(())

    return run(tensors) if isinstance(tensors, torch.Tensor) else [run(t) for t in tensors]


def install() -> None:
    lowerings: dict[str, Callable[..., torch.Tensor]] = {
        "all_reduce": _all_reduce,
        "all_reduce_coalesced": _all_reduce,
        "broadcast": _broadcast,
        "all_gather_into_tensor": _all_gather,
        "all_gather_into_tensor_coalesced": _all_gather,
        "reduce_scatter_tensor": _reduce_scatter,
        "reduce_scatter_tensor_coalesced": _reduce_scatter,
        "all_to_all_single": _all_to_all,
    }
    for name, lower in lowerings.items():
        operator = f"{c10d.FUNCTIONAL_COLLECTIVES}::{name}"
        c10d.override_xla_kernel(operator, functools.partial(_kernel, lower))
