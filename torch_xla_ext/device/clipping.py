"""Gradient clipping with `foreach=True`."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch

_Original = Callable[..., Any]
_FOREACH = "Takes `foreach=True` as a hint, where torch would raise. XLA fuses the loop by itself"


def _listed(tensors: Any, foreach: bool | None) -> tuple[list[torch.Tensor], bool | None]:
    tensors = [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)
    return tensors, None if any(each.device.type == "xla" for each in tensors) else foreach


@patch(
    "torch.nn.utils.clip_grad:_get_total_norm",
    when.IMPORT_TORCH_XLA,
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
    when.IMPORT_TORCH_XLA,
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


@patch(
    "torch.nn.utils.clip_grad:clip_grad_value_",
    when.IMPORT_TORCH_XLA,
    _FOREACH,
    "parameters clip_value foreach",
)
def _clamp(
    original: _Original, parameters: Any, clip_value: float, foreach: bool | None = None
) -> None:
    parameters, foreach = _listed(parameters, foreach)
    original(parameters, clip_value, foreach)
