"""Keeps the usual calls of a corrected operator out of Python. See csrc/device/shortcuts.h."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext._compat import _executor, autograd
from torch_xla_ext._compat.autograd import DispatchKey
from torch_xla_ext.patching.kernels import Installer, for_key, register

# The kinds of arguments, to be joined with `|`. The first seven are tensors on XLA.
FLOAT32_ARRAY, _FLOAT32_SCALAR, _OTHER_FLOAT_ARRAY, _OTHER_FLOAT_SCALAR = 1, 2, 4, 8
BOOLS, LONGS, _OTHER_TENSOR = 16, 32, 64
NUMBER = 128  # A float that float32 can hold. In a tensor's place, any int or float.
NONE, FLOAT32_DTYPE, _OTHER_NATURAL, NEGATIVE = 256, 512, 1024, 2048
DIMS = 4096  # A list of ints that is not empty.
ANY = 16383
NATURAL = FLOAT32_DTYPE | _OTHER_NATURAL  # An int that is not negative.
FLOAT32 = FLOAT32_ARRAY | _FLOAT32_SCALAR
FLOAT_ARRAY = FLOAT32_ARRAY | _OTHER_FLOAT_ARRAY
FLOATS = FLOAT32 | _OTHER_FLOAT_ARRAY | _OTHER_FLOAT_SCALAR
TENSOR = FLOATS | BOOLS | LONGS | _OTHER_TENSOR
Usual = tuple[int, ...]


def _number(key: str) -> int:
    return int(getattr(DispatchKey, key))


def _install(operator: Any, usual: Usual, key: str, put_kernel: Callable[[], None]) -> None:
    name, _, overload = operator.name().partition(".")
    stock = _executor.find_kernel(
        name, overload, _number("Autograd" if "Autograd" in key else "XLA")
    )
    put_kernel()
    rest = [ANY] * (len(autograd.arguments(operator)) - len(usual))
    _executor.add_shortcut(name, overload, _number(key), stock, [*usual, *rest])


@functools.cache
def _prove_layouts() -> torch.library.Library:
    """Tries a shortcut on an operator of our own, which needs no runtime."""
    library = torch.library.Library("xlax_probe", "DEF")
    library.define("is_usual(Tensor number, Scalar? bound, int[] dims) -> bool")
    operator = torch.ops.xlax_probe.is_usual.default
    register(operator, lambda *_: True, "XLA")
    put_kernel = functools.partial(register, operator, lambda *_: False, "XLA")
    _install(operator, (NUMBER, NONE | NATURAL | NUMBER, DIMS), "XLA", put_kernel)
    one, ones = torch.ones((), dtype=torch.int64, device="cpu"), torch.ones(1, device="cpu")
    usual = [(one, None, [0]), (one, 0, [0]), (one, 0.5, [0])]
    others = [(ones, 0, [0]), (one, -1, [0]), (one, 1e39, [0]), (one, 0, [])]
    is_usual = functools.partial(operator.redispatch, torch.DispatchKeySet(DispatchKey.XLA))
    if not all(is_usual(*each) for each in usual) or any(is_usual(*each) for each in others):
        raise ImportError(
            f"torch_xla_ext cannot read an operator's arguments in torch {torch.__version__}. "
            "Install the released wheels of a supported version."
        )
    return library


def with_shortcut(how: Installer, usual: Usual) -> Installer:
    """Like `how`, but a call whose first arguments have the `usual` kinds stays torch_xla's.

    If `how` goes ahead of autograd, such a call reaches `autograd.recording_kernel`.
    """
    key = how.dispatch_key  # type: ignore[attr-defined]

    @for_key(key)
    def install(target: str, replacement: Callable[..., Any]) -> None:
        _prove_layouts()
        put_kernel = functools.partial(how, target, replacement)
        _install(pkgutil.resolve_name(target), usual, key, put_kernel)

    return install if usual else how
