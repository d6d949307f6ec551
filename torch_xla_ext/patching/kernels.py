"""Ways to install a patch on an operator of torch's dispatcher, for `Patch.how`."""

import functools
import pkgutil
import warnings
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import torch_2_8
from torch_xla_ext._compat.autograd import DispatchKey, generic_kernel
from torch_xla_ext._compat.dynamo import opaque

Installer = Callable[[str, Callable[..., Any]], None]
_libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.


def for_key(dispatch_key: str) -> Callable[[Installer], Installer]:
    """Say which of an operator's kernels an installer replaces."""

    def mark(installer: Installer) -> Installer:
        installer.dispatch_key = dispatch_key  # type: ignore[attr-defined]
        return installer

    return mark


def register(operator: Any, kernel: Callable[..., Any], key: str) -> None:
    _libraries.append(torch.library.Library(operator.namespace, "IMPL"))
    with warnings.catch_warnings(action="ignore"):  # "Overriding a previously registered kernel"
        _libraries[-1].impl(operator, kernel, key, with_keyset=True, allow_override=True)


@for_key("XLA")
def xla_kernel(target: str, replacement: Callable[..., Any]) -> None:
    """Make XLA tensors reach `replacement(previous kernel, ...)`."""
    operator = pkgutil.resolve_name(target)
    generic = generic_kernel(operator)
    # Without a kernel for XLA, the generic one ran. `call_boxed` would crash on its list results.
    had_kernel = operator.has_kernel_for_dispatch_key(DispatchKey.XLA)
    previous = torch_2_8.xla_kernel_of(operator) if had_kernel else None
    # torch 2.8 cannot call a kernel that has been replaced. The generic kernels of aten's copies do
    # what torch_xla's do. For a collective, ours goes ahead of torch_xla's and leaves it in place.
    if had_kernel and not previous and operator.namespace != "aten":
        return first_kernel(target, replacement)

    @opaque
    def kernel(_keys: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(previous or generic, *args, **kwargs)

    register(operator, kernel, "XLA")


@for_key("BackendSelect")
def first_kernel(target: str, replacement: Callable[..., Any]) -> None:
    """The same, ahead of torch_xla's kernel, which stays in place."""
    operator = pkgutil.resolve_name(target)

    @opaque
    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        keys = keys.remove(DispatchKey.BackendSelect)
        rest = functools.partial(operator.redispatch, keys)
        # A fake tensor of `torch.compile` has the XLA key too, behind that of the meta device.
        is_xla = keys.highestPriorityTypeId() == DispatchKey.XLA
        return replacement(rest, *args, **kwargs) if is_xla else rest(*args, **kwargs)

    register(operator, kernel, "BackendSelect")


# `xla_kernel` for an operator where no generic kernel can stand in for torch_xla's on torch 2.8.
around_xla_kernel = xla_kernel if torch_2_8.CALLS_REPLACED_KERNELS else first_kernel


def _plain_kernel(key: str, target: str, replacement: Callable[..., Any]) -> None:
    @opaque
    def kernel(_keys: Any, *args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs)

    register(pkgutil.resolve_name(target), kernel, key)


# Make XLA tensors reach `replacement(...)`, which must record its own gradient.
autograd_kernel = for_key("AutogradXLA")(functools.partial(_plain_kernel, "AutogradXLA"))
cpu_kernel = for_key("CPU")(functools.partial(_plain_kernel, "CPU"))
autocast_kernel = for_key("AutocastXLA")(functools.partial(_plain_kernel, "AutocastXLA"))
