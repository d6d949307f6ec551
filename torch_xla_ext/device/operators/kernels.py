"""How to declare a kernel that takes the place of torch_xla's, and the parts to build it from.

Such a kernel runs below autocast, autograd, tensor subclasses and functionalization. So it also
serves the operator's in-place and `out=` forms, and `torch.compile`, and CPU tensors never pass it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext._compat.autograd import DispatchKey
from torch_xla_ext.device import when
from torch_xla_ext.patching.kernels import autograd_kernel, xla_kernel
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.patching.shortcuts import Usual, with_shortcut

F = TypeVar("F", bound=Callable[..., Any])


def aten_overload(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _target(name: str) -> str:
    return f"torch:ops.aten.{name if '.' in name else name + '.default'}"


def _declare(name: str, why: str, kernel: Callable[..., Any], usual: Usual = ()) -> None:
    def replacement(_previous: Any, *args: Any, **kwargs: Any) -> Any:
        with autograd.set_excluded(autograd.AUTOCAST_XLA, True):
            return kernel(*args, **kwargs)

    how = with_shortcut(xla_kernel, usual)
    patch(_target(name), when.IMPORT_TORCH_XLA, why, how=how, taker=kernel)(replacement)


def correct(names: str, why: str, usual: Usual = ()) -> Callable[[F], F]:
    """Make the function the kernel of aten's overloads `names`, such as "amax max.dim".

    It is called without the trailing arguments that have their defaults. Unless it is
    `functionalized`, it must make no view and write to no tensor. It is not called if the first
    arguments have the `usual` kinds, for which torch_xla's own kernel must be right.
    """

    def declare(kernel: F) -> F:
        for name in names.split():
            _declare(name, why, kernel, usual)
        return kernel

    return declare


def correct_each(names: str, why: str, usual: Usual = ()) -> Callable[[F], F]:
    """The same for a function that gets the overload before its arguments."""

    def declare(kernel: F) -> F:
        for name in names.split():
            _declare(name, why, functools.partial(kernel, aten_overload(name)), usual)
        return kernel

    return declare


def correct_with_gradient(
    name: str, why: str, parameters: str, usual: Usual = ()
) -> Callable[[F], F]:
    """The function gets XLA tensors before autograd does, also DTensors and `torch.compile`'s."""
    how = with_shortcut(autograd_kernel, usual)
    return patch(_target(name), when.IMPORT_TORCH_XLA, why, parameters, how=how)


def _wrapped(tensor: torch.Tensor) -> torch.Tensor:
    is_bare = xla.holds(tensor) and not autograd.is_functional(tensor)
    return autograd.to_functional(tensor) if is_bare else tensor


def functionalized(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let a kernel make views, and write to the tensors that it has made."""

    @functools.wraps(function)
    def kernel(*args: Any, **kwargs: Any) -> Any:
        if not autograd.is_excluded(DispatchKey.Functionalize):  # XLA_DISABLE_FUNCTIONALIZATION=1
            return function(*args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, _wrapped, (args, kwargs))
        with autograd.set_excluded(DispatchKey.Functionalize, False):
            results = function(*args, **kwargs)
            return tree_map_only(torch.Tensor, autograd.from_functional, results)

    return kernel


@functionalized
def decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch's own decomposition of the overload."""
    return autograd.decomposition(operator)(*args, **kwargs)


def decompose(names: str, why: str) -> None:
    correct_each(names, why)(decomposed)


@functools.cache
def _out_form(operator: Any) -> tuple[Any, list[str]]:
    """The overload that takes the same arguments and then the outputs, and their names."""
    wanted = autograd.arguments(operator)
    for name in (packet := operator.overloadpacket).overloads():
        form = getattr(packet, name)
        if (outputs := autograd.outputs(form)) and autograd.arguments(form) == wanted:
            return form, outputs
    raise LookupError(f"{operator} has no out= form")


def lowered(operator: Any, dtypes: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch_xla's own kernel of a corrected overload. `dtypes` are those of its results.

    torch 2.8 cannot call a kernel that has been replaced, but torch_xla's kernel of the `out=` form
    calls it directly. Not for use inside a `functionalized` kernel.
    """
    form, names = _out_form(operator)
    dtypes = [dtypes] if isinstance(dtypes, torch.dtype) else dtypes
    device = next(x.device for x in args if isinstance(x, torch.Tensor) and xla.holds(x))
    outputs = [torch.empty((), dtype=dtype, device=device) for dtype in dtypes]
    return form(*args, **kwargs, **dict(zip(names, outputs, strict=True)))


def generic(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Run torch's kernel for any device, of an overload for which torch_xla has none."""
    return autograd.generic_kernel(operator)(*args, **kwargs)


_twins = torch.library.Library("xlax_cpu", "DEF")


def run_on_cpu(names: str, why: str) -> None:
    """Make the overloads fall back to the CPU, as those do that torch_xla has no kernel for.

    A kernel cannot be removed, so each gets a twin that has only a CPU kernel. If we made the
    copies ourselves, `torch.compile` would take the result for a constant.
    """
    for name in names.split():
        operator, twin = aten_overload(name), name.replace(".", "_")
        _twins.define(twin + autograd.signature(operator))
        _twins.impl(twin, operator, "CPU")
        _declare(name, why, getattr(torch.ops.xlax_cpu, twin).default)
