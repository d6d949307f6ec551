"""accelerate's collectives, on the xlax group. Each result is on the device of its input."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
from accelerate.utils import recursively_apply

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import alone, group
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank
from torch_xla_ext.schedule.scheduler import Tracing

_MODULE = "accelerate.utils.operations"
_WHY = "Runs in the xlax group, with the results that it has on GPUs"
# A gather that is made of a sum sends one copy for each rank, so only small tensors take that way.
_SMALL = 1024
_SUMMED = (torch.float32, torch.bfloat16, torch.int32, torch.int64)


def _declare(name: str, parameters: str, names: str) -> Callable[[Any], Any]:
    feature = f"{_MODULE}:{name.removeprefix('_tpu_')}"
    return patch(f"{_MODULE}:{name}", when.ACCELERATE, _WHY, parameters, names, feature=feature)


def _gathers_by_sum(part: torch.Tensor) -> bool:
    """In a region such as Trainer's step, an all-reduce joins the graph. A gather would cut it."""
    fits = xla.holds(part) and part.dtype in _SUMMED and 0 < part.numel() <= _SMALL
    return fits and current_rank().scheduler.tracing() is Tracing.BOUNDED


@_declare("_tpu_gather", "tensor", "xm all_gather")
def _gather_tensors(original: Original, tensor: Any) -> Any:
    def join(part: torch.Tensor) -> torch.Tensor:
        part = part.detach() if part.ndim else part.detach()[None]
        if alone():
            return part.clone()
        if _gathers_by_sum(part):
            parts = [torch.zeros_like(part)] * group().size()
            parts[group().rank()] = part
            dist.all_reduce(whole := torch.cat(parts), group=group())
            return whole
        whole = part.new_empty(group().size() * part.shape[0], *part.shape[1:])
        dist.all_gather_into_tensor(whole, part.contiguous(), group())
        return whole

    return recursively_apply(join, tensor, error_on_other_type=True)


@_declare("_tpu_broadcast", "tensor src name", "mesh_reduce")
def _broadcast(original: Original, tensor: Any, src: int = 0, name: str = "") -> Any:
    def broadcast(part: torch.Tensor) -> torch.Tensor:
        if not alone():
            dist.broadcast(part.detach(), src, group())
        return part

    return recursively_apply(broadcast, tensor, error_on_other_type=True)


@_declare("reduce", "tensor reduction scale", "XLA all_reduce")
def _reduce(original: Original, tensor: Any, reduction: str = "mean", scale: float = 1.0) -> Any:
    def reduce(part: torch.Tensor) -> torch.Tensor:
        total = part.clone()
        if not alone():
            op = dist.ReduceOp.MAX if reduction == "max" else dist.ReduceOp.SUM
            dist.all_reduce(total.detach(), op, group())
            if reduction == "mean":
                total = total / group().size()
        return total if scale == 1 else total * scale

    return recursively_apply(reduce, tensor, error_on_other_type=True)


@_declare("gather_object", "object", "XLA NotImplementedError")
def _gather_object(original: Original, object: Any) -> Any:
    if alone():
        return object
    shares: list[Any] = [None] * group().size()
    dist.all_gather_object(shares, object, group())
    return [item for share in shares for item in share]


@_declare("broadcast_object_list", "object_list from_process", "XLA mesh_reduce")
def _broadcast_object_list(original: Original, object_list: Any, from_process: int = 0) -> Any:
    if not alone():
        dist.broadcast_object_list(object_list, from_process, group())
    return object_list


@patch(
    "accelerate.utils.random:synchronize_rng_state",
    when.ACCELERATE,
    _WHY,
    "rng_type generator",
    "XLA collective_broadcast",
)
def _synchronize_rng_state(
    original: Original, rng_type: Any = None, generator: torch.Generator | None = None
) -> None:
    kind = getattr(rng_type, "value", rng_type)
    get: Callable[[], Any]
    put: Callable[[Any], Any]
    if kind == "torch":
        get, put = torch.get_rng_state, torch.set_rng_state
    elif kind == "xla":
        get, put = xm.get_rng_state, xm.set_rng_state
    elif kind == "generator" and generator is not None:
        get, put = generator.get_state, generator.set_state
    else:
        return original(rng_type, generator)
    put(_broadcast_object_list(original, [get()])[0])
