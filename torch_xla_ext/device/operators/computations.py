"""Turns a formula of many operators into one node of the graph, which calls an XLA computation.

The formula runs once for each signature, on stand-ins that write HLO. The compiler inlines the
call, so fusion and sharding see the same instructions as if each had been traced.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla.core.xla_builder as xb

from torch_xla_ext._compat import xla

_Formula = Callable[..., Sequence[Any]]
_CACHED = 2048  # As many as torch_xla keeps programs.


class _Value:
    """The part of a tensor's interface that a formula may use."""

    def __init__(self, op: xb.Op) -> None:
        self.op, self.shape = op, tuple(op.shape().sizes)
        self.dtype = xb.Op.to_torch_type(op.shape().dtype)

    def dim(self) -> int:
        return len(self.shape)

    def numel(self) -> int:
        return math.prod(self.shape)

    def to(self, dtype: torch.dtype) -> "_Value":
        return self if dtype == self.dtype else _Value(self.op.cast(xb.Op.from_torch_type(dtype)))

    def clone(self) -> "_Value":
        return self

    def rsqrt(self) -> "_Value":
        return _Value(self.op.rsqrt())

    def sum(self, dims: list[int]) -> "_Value":
        return _Value(self.op.reduce(self._constant(0).op, operator.add, dims))

    def mean(self, dims: list[int], *, keepdim: bool) -> "_Value":
        total = self.sum(dims)
        kept = [1 if dim in dims else size for dim, size in enumerate(self.shape)]
        return reshaped(total * (total.numel() / self.numel()), kept if keepdim else total.shape)

    def _constant(self, number: float) -> "_Value":
        return _Value(xb.Op.scalar(self.op.builder(), number, self.op.shape().dtype))

    def _combine(self, other: Any, function: Callable[[xb.Op, xb.Op], xb.Op]) -> "_Value":
        pair = self, other if isinstance(other, _Value) else self._constant(other)
        dtype, rank = torch.promote_types(*(x.dtype for x in pair)), max(x.dim() for x in pair)
        ops = (reshaped(x.to(dtype), (1,) * (rank - x.dim()) + x.shape).op for x in pair)
        return _Value(function(*ops))

    __add__ = functools.partialmethod(_combine, function=operator.add)
    __sub__ = functools.partialmethod(_combine, function=operator.sub)
    __mul__ = functools.partialmethod(_combine, function=operator.mul)


def reshaped(x: Any, shape: Sequence[int]) -> Any:
    """For a tensor or its stand-in."""
    if x.shape == tuple(shape):
        return x
    return _Value(x.op.reshape(shape)) if isinstance(x, _Value) else torch.view_copy(x, shape)


def _form(argument: Any) -> Any:
    """A float is an operand, so that one which changes compiles nothing."""
    if isinstance(argument, torch.Tensor):
        held = xla.holds(argument) and xla.held_as(argument, "")["type"]
        return torch.Tensor, argument.dtype, argument.shape, held
    if isinstance(argument, list):
        return list, *argument
    return (float,) if isinstance(argument, float) else (None, argument)


@functools.lru_cache(_CACHED)
def _build(formula: _Formula, *forms: Any) -> tuple[Any, torch.dtype, list[bool]] | None:
    """The computation, the dtype of its numbers, and which results are not None."""
    tensors = [form[1:] for form in forms if form[0] is torch.Tensor]
    if not all(dtype.is_floating_point and shape.numel() for dtype, shape, _ in tensors):
        return None
    of_numbers = functools.reduce(torch.promote_types, [each[0] for each in tensors], torch.float32)
    # XLA_USE_BF16 and some of torch_xla's operators give a tensor another type than its dtype says.
    types = [(of_numbers, xla.type_of(of_numbers)), *((dtype, held) for dtype, _, held in tensors)]
    if any(held != xb.Op.from_torch_type(dtype) for dtype, held in types):
        return None
    builder, operands = xb.create_builder(formula.__name__), itertools.count()

    def stand_in(kind: type | None, *rest: Any) -> Any:
        if kind is list or kind is None:
            return list(rest) if kind else rest[0]
        dtype, sizes = rest[:2] or (of_numbers, ())
        shape = xb.mkshape(xb.Op.from_torch_type(dtype), sizes)
        return _Value(xb.mkparam(builder, next(operands), shape))

    results = formula(*[stand_in(*form) for form in forms])
    root = xb.Op.tuple([each.op for each in results if each is not None], builder)
    return root.build(formula.__name__), of_numbers, [each is not None for each in results]


def one_node(formula: _Formula) -> _Formula:
    """For a pure function whose first argument is a tensor, and which returns tensors or None.

    It runs on the tensors themselves if one is empty, has a dynamic size, or holds no floats.
    """

    @functools.wraps(formula)
    def traced(*args: Any) -> Sequence[Any]:
        forms = tuple(map(_form, args))
        try:
            hash(forms)
        except TypeError:  # A dynamic size has no hash.
            return formula(*args)
        if not (built := _build(formula, *forms)):
            return formula(*args)
        computation, dtype, present = built
        operands = [
            torch.full((), x, dtype=dtype, device=args[0].device) if isinstance(x, float) else x
            for x in args
            if isinstance(x, (torch.Tensor, float))
        ]
        results = iter(xla.call(formula.__name__, computation, operands))
        return tuple(next(results) if is_present else None for is_present in present)

    return traced
