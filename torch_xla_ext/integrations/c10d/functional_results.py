"""Makes the results of functional collectives ordinary XLA tensors, with gradients."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext._compat.autograd import is_real
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import wrap
from torch_xla_ext.patching.kernels import autograd_kernel
from torch_xla_ext.patching.registry import patch

_OPS = torch.ops._c10d_functional


@patch(
    "torch.distributed:_functional_collectives._maybe_wrap_tensor",
    when.FIRST_GROUP,
    "Returns an XLA result as it is. It is lazy already, and has no views inside torch's wrapper",
    "self",
    "AsyncCollectiveTensor",
    how=wrap,
)
def _wrap(original: Callable[..., Any], tensor: torch.Tensor) -> Any:
    if not torch.compiler.is_compiling() and xla.holds(tensor) and is_real(tensor):
        return tensor
    return original(tensor)


def _add_wait(_target: str, getter: Callable[..., Any]) -> None:
    torch.Tensor.wait = property(getter)  # type: ignore[attr-defined]


@patch(
    "torch:Tensor",
    when.FIRST_GROUP,
    "Gives an XLA tensor the `wait()` of that wrapper, which returns the tensor",
    how=_add_wait,
)
def _wait(tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    if not xla.holds(tensor):
        raise AttributeError(f"'{type(tensor).__name__}' object has no attribute 'wait'")
    return lambda: tensor


def _all_to_all(x: torch.Tensor, receive: Any, send: Any, group: str) -> Any:
    return _OPS.all_to_all_single(x, receive, send, group), (_all_to_all, send, receive, group)


def _all_gather(x: torch.Tensor, size: int, group: str) -> Any:
    return _OPS.all_gather_into_tensor(x, size, group), (_reduce_scatter, "sum", size, group)


def _reduce_scatter(x: torch.Tensor, op: str, size: int, group: str) -> Any:
    if op != "sum":
        raise ValueError(f'Only a reduce_scatter by "sum" has a gradient, got "{op}".')
    return _OPS.reduce_scatter_tensor(x, op, size, group), (_all_gather, size, group)


class _Differentiable(torch.autograd.Function):
    """`collective` gives its result, and the call that takes the gradient back."""

    @staticmethod
    def forward(ctx: Any, collective: Callable[..., Any], x: torch.Tensor, *settings: Any) -> Any:
        result, ctx.reverse = collective(x, *settings)
        ctx.settings = len(settings)
        return _OPS.wait_tensor(result)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        collective, *settings = ctx.reverse
        return None, _Differentiable.apply(collective, gradient, *settings), *[None] * ctx.settings


for _name, _parameters, _collective in [
    ("all_to_all_single", "input output_split_sizes input_split_sizes group_name", _all_to_all),
    ("all_gather_into_tensor", "input group_size group_name", _all_gather),
    ("reduce_scatter_tensor", "input reduce_op group_size group_name", _reduce_scatter),
]:
    patch(
        f"torch:ops._c10d_functional_autograd.{_name}.default",
        when.IMPORT_TORCH_XLA,
        "torch's own calls the collective by a C++ signature that torch_xla has changed",
        _parameters,
        how=autograd_kernel,
    )(functools.partial(_Differentiable.apply, _collective))
