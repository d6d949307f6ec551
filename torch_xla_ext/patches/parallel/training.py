"""Small repairs to gradient clipping, pipelines and DDP's communication hooks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import xla
from torch_xla_ext.backend import NAME
from torch_xla_ext.patching.registry import When, patch, wrap

_Original = Callable[..., Any]

_FOREACH = "Takes `foreach=True` as a hint, where torch would raise. XLA fuses the loop by itself"


def _listed(tensors: Any, foreach: bool | None) -> tuple[list[torch.Tensor], bool | None]:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    return tensors, None if any(each.device.type == "xla" for each in tensors) else foreach


@patch(
    "torch.nn.utils.clip_grad:_get_total_norm",
    When.FIRST_GROUP,
    _FOREACH,
    "tensors norm_type error_if_nonfinite foreach",
)
def _total_norm(
    original: _Original,
    tensors: Any,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Any:
    tensors, foreach = _listed(tensors, foreach)
    return original(tensors, norm_type, error_if_nonfinite, foreach)


@patch(
    "torch.nn.utils.clip_grad:_clip_grads_with_norm_",
    When.FIRST_GROUP,
    _FOREACH,
    "parameters max_norm total_norm foreach",
)
def _scale(
    original: _Original,
    parameters: Any,
    max_norm: float,
    total_norm: torch.Tensor,
    foreach: bool | None = None,
) -> None:
    parameters, foreach = _listed(parameters, foreach)
    original(parameters, max_norm, total_norm, foreach)


_WARM_UP = "torch.distributed.pipelining.stage:_PipelineStageBase._get_init_p2p_neighbors_ops"


@patch(
    _WARM_UP,
    When.FIRST_GROUP,
    "Skips a warm-up for NCCL, which sends an int64 into a float32",
    "self",
    "P2POp group",
    on_import=True,
    feature=_WARM_UP,  # torch 2.8 has no such warm-up.
)
def _warm_up(original: _Original, stage: Any) -> Any:
    return [] if dist.get_backend(stage.group) == NAME else original(stage)


@patch(
    "torch.distributed:GradBucket.gradients",
    When.FIRST_GROUP,
    "Takes the shapes from the parameters. torch keeps pointers to them, which an XLA step frees",
    how=wrap,
)
def _bucket_gradients(original: _Original, bucket: dist.GradBucket) -> Any:
    if not xla.holds(buffer := bucket.buffer()):
        return original(bucket)
    gradients, start = [], 0
    for parameter in bucket.parameters():
        gradients.append(buffer.narrow(0, start, parameter.numel()).view(parameter.shape))
        start += parameter.numel()
    return gradients
