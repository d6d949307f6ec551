"""Adds to a graph's key what torch_xla leaves out: some operators' arguments.

Two graphs with one key share a compiled program, and two nodes with one hash share a shape.
csrc/device/graph_key.h adds the graph's edges.
"""

import hashlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from torch_xla_ext._compat import _executor
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.kernels import around_xla_kernel
from torch_xla_ext.patching.registry import patch

_WHY = "Puts its arguments into the graph's key. Calls that differ in one would share a program"


def _digest(value: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(value).encode(), digest_size=8).digest())


def _form(value: Any) -> Any:
    return (value.dtype, value.shape) if isinstance(value, torch.Tensor) else value


def _hashing_arguments(previous: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    outer = _executor.swap_node_attributes(_digest(tree_map(_form, (args, kwargs))))
    try:
        return previous(*args, **kwargs)
    finally:
        _executor.swap_node_attributes(outer)


for _name, _parameters in [
    ("_amp_update_scale_.default", "self growth_tracker found_inf scale_growth_factor"),
    ("bernoulli_.Tensor", "self p"),
    ("celu_.default", "self alpha"),
]:
    _target = f"torch:ops.aten.{_name}"
    patch(_target, when.IMPORT_TORCH_XLA, _WHY, _parameters, how=around_xla_kernel)(
        _hashing_arguments
    )

for _name in ["custom_call", "tpu_custom_call", "quantize_tensor", "dequantize_tensor"]:
    _target = f"torch_xla:_XLAC._xla_{_name}"
    patch(_target, when.IMPORT_TORCH_XLA, _WHY, how=rebind)(_hashing_arguments)
