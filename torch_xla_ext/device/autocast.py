"""Autocast for the operators that need one dtype, and that torch_xla's own list leaves out."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.kernels import autocast_kernel
from torch_xla_ext.patching.registry import patch


def _is_eligible(value: Any) -> bool:
    """Autocast leaves float64 alone on every device."""
    is_float = isinstance(value, torch.Tensor) and value.is_floating_point()
    return is_float and xla.holds(value) and value.dtype != torch.float64


def _run_in(dtype: torch.dtype, operator: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    args, kwargs = tree_map(lambda x: x.to(dtype) if _is_eligible(x) else x, (args, kwargs))
    torch.set_autocast_enabled("xla", False)
    try:
        return operator(*args, **kwargs)
    finally:
        torch.set_autocast_enabled("xla", True)


def _in_lower_precision(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return _run_in(torch.get_autocast_dtype("xla"), operator, args, kwargs)


def _in_widest_dtype(operator: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    dtypes = [x.dtype for x in tree_leaves((args, kwargs)) if _is_eligible(x)]
    widest = functools.reduce(torch.promote_types, dtypes or [torch.float32])
    return _run_in(widest, operator, args, kwargs)


_LOWER = "Under autocast, runs in the lower precision as on GPUs, where mixed dtypes would fail"
_WIDEST = "Under autocast, runs in the widest dtype of its inputs as on GPUs"
for _name, _parameters, _why, _policy in [
    ("scaled_dot_product_attention", "query key value attn_mask", _LOWER, _in_lower_precision),
    ("mv", "self vec", _LOWER, _in_lower_precision),
    ("addmv", "self mat vec", _LOWER, _in_lower_precision),
    ("linalg_multi_dot", "tensors", _LOWER, _in_lower_precision),
    ("linalg_vecdot", "x y", _LOWER, _in_lower_precision),
    ("bilinear", "input1 input2 weight", _WIDEST, _in_widest_dtype),
    ("cross", "self other", _WIDEST, _in_widest_dtype),
    ("dot", "self tensor", _WIDEST, _in_widest_dtype),
    ("index_put", "self indices values", _WIDEST, _in_widest_dtype),
    ("scatter_add", "self dim index src", _WIDEST, _in_widest_dtype),
    ("tensordot", "self other", _WIDEST, _in_widest_dtype),
]:
    _target = f"torch:ops.aten.{_name}.default"
    _kernel = functools.partial(_policy, getattr(torch.ops.aten, _name).default)
    patch(_target, when.IMPORT_TORCH_XLA, _why, _parameters, how=autocast_kernel)(_kernel)
