"""Operators that work element by element."""

import functools
from typing import Any

import torch
import torch_xla.core.xla_op_registry as xor
from torch import Tensor

from torch_xla_ext._compat import torch_2_8
from torch_xla_ext.device import when
from torch_xla_ext.device.operators.dtypes import (
    as_tensor,
    as_tensors,
    cast,
    common,
    device_of,
    floating,
    is_integral,
    wide,
)
from torch_xla_ext.device.operators.kernels import correct, correct_each, lowered
from torch_xla_ext.patching.kernels import around_xla_kernel, xla_kernel
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.patching.shortcuts import (
    BOOLS,
    FLOAT32,
    FLOAT_ARRAY,
    FLOATS,
    LONGS,
    NATURAL,
    NEGATIVE,
    NUMBER,
    with_shortcut,
)

aten = torch.ops.aten
_PROMOTES = "Gives operands of different dtypes, and Python numbers, the dtype that the CPU does"
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")


def _compare(operator: Any, x: Any, y: Any) -> Tensor:
    return lowered(operator.overloadpacket.Tensor, torch.bool, *as_tensors(common(x, y), x, y))


for _name in _COMPARISONS:
    correct_each(f"{_name}.Tensor", _PROMOTES, (FLOAT32, FLOAT32))(_compare)
    correct_each(f"{_name}.Scalar", _PROMOTES, (LONGS, NATURAL | NEGATIVE))(_compare)


def _promotes_rightly(x: Tensor, y: Tensor) -> bool:
    """Beside a wider scalar tensor, torch_xla's result holds another type than its dtype says."""
    has_floats = x.is_floating_point() or y.is_floating_point()
    return x.dtype == y.dtype or (
        has_floats and common(x, y) == torch.promote_types(x.dtype, y.dtype)
    )


def _promoting(operator: Any, previous: Any, x: Any, y: Any, **options: Any) -> Tensor:
    is_usual = getattr(x, "is_xla", False)
    if is_usual and not isinstance(y, Tensor):
        return operator.Scalar(x, y, *options.values())
    if not (is_usual and _promotes_rightly(x, y)):
        x, y = as_tensors(common(x, y), x, y)
    if torch_2_8.CALLS_REPLACED_KERNELS:
        return previous(x, y, **options)
    return lowered(operator.Tensor, common(x, y), x, y, **options)


for _name in ("add", "sub", "rsub", "fmod"):
    _how = with_shortcut(xla_kernel, (FLOAT_ARRAY, FLOAT_ARRAY | NUMBER))
    patch(f"torch:ops.aten.{_name}.Tensor", when.IMPORT_TORCH_XLA, _PROMOTES, how=_how)(
        functools.partial(_promoting, getattr(aten, _name))
    )


@correct_each("maximum minimum bitwise_and.Tensor bitwise_or.Tensor bitwise_xor.Tensor", _PROMOTES)
@correct_each("bitwise_left_shift.Tensor bitwise_right_shift.Tensor", _PROMOTES)
def _in_common_dtype(operator: Any, x: Any, y: Any) -> Tensor:
    dtype = common(x, y)
    return lowered(operator, dtype, *as_tensors(dtype, x, y))


@correct_each("atan2 xlogy.Tensor", _PROMOTES)
def _in_floating_dtype(operator: Any, *operands: Any) -> Tensor:
    dtype = floating(common(*operands))
    return lowered(operator, dtype, *as_tensors(dtype, *operands))


_GIVES_FLOATS = "Gives floats for bool and for integers"


@correct_each(
    "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh", _GIVES_FLOATS, (FLOATS,)
)
@correct_each("erf erfc erfinv exp expm1 reciprocal rsqrt sqrt", _GIVES_FLOATS, (FLOATS,))
def _of_floats(operator: Any, x: Tensor) -> Tensor:
    dtype = floating(x.dtype)
    return lowered(operator, dtype, cast(x, dtype))


@correct("isnan", "Is false for bool, where torch_xla fails")
def _is_nan(x: Tensor) -> Tensor:
    return x != x


@correct("where.self", _PROMOTES, (BOOLS, FLOAT32, FLOAT32))
def _where(condition: Tensor, x: Any, y: Any) -> Tensor:
    dtype = common(x, y)
    device = device_of(condition, x, y)
    operands = [(condition, condition.dtype), (x, dtype), (y, dtype)]
    return lowered(aten.where.self, dtype, *[as_tensor(*each, device) for each in operands])


@correct_each(
    "addcmul addcdiv", "Computes in float32 for half precision, where it overflowed", (FLOAT32,) * 3
)
def _add_scaled(operator: Any, x: Tensor, y: Tensor, z: Tensor, *, value: Any = 1) -> Tensor:
    dtype = x.dtype if x.dtype == y.dtype == z.dtype else common(x, y, z)
    return cast(
        lowered(operator, wide(dtype), *as_tensors(wide(dtype), x, y, z), value=value), dtype
    )


_CLAMPS = "Keeps infinities, and gives a float for integers with a float bound"


@correct("clamp clamp.Tensor", _CLAMPS)
def _clamp(x: Tensor, low: Any = None, high: Any = None) -> Tensor:
    bounds = [(aten.maximum.default, low), (aten.minimum.default, high)]
    if not (bounds := [(limit, bound) for limit, bound in bounds if bound is not None]):
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    dtype = common(x, *[bound for _, bound in bounds])
    for limit, bound in bounds:
        if isinstance(bound, int) and is_integral(dtype) and dtype != torch.bool:
            bound = min(max(bound, torch.iinfo(dtype).min), torch.iinfo(dtype).max)
        x = lowered(limit, dtype, *as_tensors(dtype, x, bound))
    return x


correct("clamp_min clamp_min.Tensor", _CLAMPS)(lambda x, low: _clamp(x, low, None))
correct("clamp_max clamp_max.Tensor", _CLAMPS)(lambda x, high: _clamp(x, None, high))

_DIVIDES = "Divides integers exactly, and does not round a divisor to the other operand's dtype"


@correct("div.Tensor div.Scalar", _DIVIDES, (FLOAT32, FLOAT32 | NUMBER | NATURAL))
def _divide(x: Any, y: Any) -> Tensor:
    dtype = floating(common(x, y))
    return cast(lowered(aten.div.Tensor, wide(dtype), *as_tensors(wide(dtype), x, y)), dtype)


# torch_xla has no operator that divides integers without going through float32.
_quotient = xor.register("quotient", lambda x, y: x / y.cast(x.shape().dtype))


def _overshoots(rest: Tensor, divisor: Tensor) -> Tensor:
    """Where rounding a quotient down differs from rounding it toward zero."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


@correct("div.Tensor_mode", _DIVIDES)
def _divide_and_round(x: Any, y: Any, *, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _divide(x, y)
    if rounding_mode not in ("trunc", "floor"):
        raise RuntimeError(
            "div expected rounding_mode to be one of None, 'trunc', or 'floor' "
            f"but found '{rounding_mode}'"
        )
    dtype = common(x, y)
    if rounding_mode == "trunc" and not is_integral(dtype):
        return _divide(x, y).trunc()
    x, y = as_tensors(wide(dtype), x, y)
    rest = torch.fmod(x, y)
    if is_integral(dtype):
        operands = [aten.expand_copy(operand, rest.shape) for operand in (x, y)]
        quotient = cast(_quotient(*operands), dtype)
        return quotient if rounding_mode == "trunc" else quotient - _overshoots(rest, y).to(dtype)
    # As in Python, 1 // 0.1 is 9, though 1 / 0.1 is rounded to 10.
    quotient = ((x - rest) / y).round() - _overshoots(rest, y).to(x.dtype)
    return cast(torch.where(y == 0, x / y, quotient), dtype)


correct("floor_divide", _DIVIDES)(lambda x, y: _divide_and_round(x, y, rounding_mode="floor"))


@correct("remainder.Tensor remainder.Scalar", _PROMOTES)
def _remainder(x: Any, y: Any) -> Tensor:
    x, y = as_tensors(common(x, y), x, y)
    rest = torch.fmod(x, y)
    return torch.where(_overshoots(rest, y), rest + y, rest)


_SHIFTS = "Shifts bits, where torch_xla divides by a power of two and so rounds negatives up"
for _name, _shift in [("l", aten.bitwise_left_shift), ("r", aten.bitwise_right_shift)]:
    correct(f"__{_name}shift__.Tensor __{_name}shift__.Scalar", _SHIFTS)(_shift)


_POWERS = "Gives the CPU's integer powers for exponents below 0 and above 63"


@correct("pow.Tensor_Tensor pow.Scalar", _POWERS)
def _power(base: Any, exponent: Any) -> Tensor:
    dtype = common(base, exponent)
    base, exponent = as_tensors(dtype, base, exponent)
    power = functools.partial(lowered, aten.pow.Tensor_Tensor, dtype)
    if not is_integral(dtype):
        return power(base, exponent)
    # A negative power is 0, unless its base is 1 or -1.
    is_plain = exponent >= 0
    exponent = torch.where(is_plain, exponent, (exponent & 1) + 2)
    base = base * (is_plain | (base.abs() == 1))
    # XLA looks only at an exponent's lowest six bits, so it gets six at a time.
    result = power(base, exponent & 63)
    for _ in range(8 * dtype.itemsize // 6):
        base, exponent = base * power(base, torch.full_like(base, 63)), exponent >> 6
        result = result * power(base, exponent & 63)
    return result


@patch(
    "torch:ops.aten.pow.Tensor_Scalar",
    when.IMPORT_TORCH_XLA,
    _POWERS,
    how=with_shortcut(around_xla_kernel, (FLOATS,)),
)
def _power_by_number(previous: Any, base: Tensor, exponent: Any) -> Tensor:
    overflows = isinstance(exponent, int) and exponent > 63 and is_integral(base.dtype)
    return (_power if overflows else previous)(base, exponent)


@correct("log2", "Is exact for powers of two, so that rounding it gives their exponent")
def _log2(x: Tensor) -> Tensor:
    dtype = floating(x.dtype)
    x = cast(x, wide(dtype))
    estimate = lowered(aten.log2.default, x.dtype, x)
    if dtype.is_complex:
        return estimate
    nearest = estimate.round()
    return cast(torch.where(2**nearest == x, nearest, estimate), dtype)


@correct("logit", "Clamps to `eps` first, where torch_xla gives NaN outside of [0, 1]")
def _logit(x: Tensor, eps: float | None = None) -> Tensor:
    dtype = floating(x.dtype)
    x = cast(x, wide(dtype))
    if eps is not None and eps >= 0:
        x = torch.where(x < eps, eps, x.clamp(max=1 - eps))
    return cast((x / (1 - x)).log(), dtype)


@correct("nan_to_num", "Replaces the infinities of bfloat16")
def _nan_to_num(
    x: Tensor, nan: float | None = None, high: float | None = None, low: float | None = None
) -> Tensor:
    if is_integral(x.dtype):
        return x.clone()
    if x.is_complex():
        parts = _nan_to_num(aten.view_as_real_copy(x), nan, high, low)
        return aten.view_as_complex_copy(parts)
    largest = torch.finfo(x.dtype).max
    high, low = largest if high is None else high, -largest if low is None else low
    return lowered(aten.nan_to_num.default, x.dtype, x, nan, high, low)


@correct(
    "isneginf", "Is false for integers, where torch_xla takes the lowest one for -inf", (FLOAT32,)
)
def _is_minus_infinity(x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool) if is_integral(x.dtype) else x == -torch.inf


@correct("abs", "Gives a real dtype for complex numbers", (FLOATS,))
def _magnitude(x: Tensor) -> Tensor:
    return lowered(aten.abs.default, x.dtype.to_real(), x)
