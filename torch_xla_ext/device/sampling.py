"""The random operators. All draw from the device's seed, unless they are given a generator.

torch_xla's generators of uniform, normal and whole numbers are sound in 32 bits, so the other
distributions are made from those. torch's factories and in-place forms arrive at these overloads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from torch_xla_ext._compat import autograd, torch_2_8
from torch_xla_ext._compat.autograd import DispatchKey
from torch_xla_ext.device import generators, when
from torch_xla_ext.device.operators.dtypes import HALVES
from torch_xla_ext.device.operators.kernels import (
    correct_each,
    correct_with_gradient,
    functionalized,
)
from torch_xla_ext.device.random import follower
from torch_xla_ext.patching.kernels import xla_kernel
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank

_Kernel = Callable[..., Any]
_SEEDED = "Follows the device's seed"


def _on_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    device = kwargs.get("device") or next(x.device for x in args if isinstance(x, Tensor))
    if "device" in kwargs:
        kwargs["device"] = "cpu"
    # `torch.compile` leaves an operator out of its graph if it sees torch_xla fall back in it.
    with autograd.below_autograd(), autograd.set_excluded(DispatchKey.Functionalize, True):
        torch.empty(0, device=device).geometric_(0.5)
    results = operator(*tree_map_only(Tensor, Tensor.cpu, args), **kwargs)
    return tree_map_only(Tensor, lambda result: result.to(device), results)


def _seeded_on_cpu(operator: Any, *args: Any, **kwargs: Any) -> Any:
    generator = torch.Generator().manual_seed(current_rank().seeds.draw())
    return _on_cpu(operator, *args, **kwargs, generator=generator)


def _draws(names: str, why: str) -> Callable[[_Kernel], _Kernel]:
    """Make the function, which gets no generator, the kernel of these overloads."""

    def declare(function: _Kernel) -> _Kernel:
        @correct_each(names, why)
        def kernel(operator: Any, *args: Any, **kwargs: Any) -> Any:
            if isinstance(args[-1], torch.Generator):
                args, kwargs["generator"] = args[:-1], args[-1]
            if (generator := kwargs.pop("generator", None)) is None:
                current_rank().steps.before_work()
                follower().before_use()
                return function(*args, **kwargs)
            if current_rank().scheduler.recording or not generators.is_on_device(generator):
                return _on_cpu(operator, *args, **kwargs, generator=generator)
            with generators.drawing_from(generator):
                return function(*args, **kwargs)

        return function

    return declare


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return dtype if dtype == torch.float64 or dtype.is_complex else torch.float32


def _blank(like: Tensor, shape: Any = None) -> Tensor:
    """A tensor to draw into, of at least 32 bits."""
    shape = like.shape if shape is None else shape
    return torch.empty(shape, dtype=_wide(like.dtype), device=like.device)


def _open_unit(like: Tensor, shape: Any = None) -> Tensor:
    """Uniform in (0, 1). The draws are multiples of eps, so half of that keeps them below 1."""
    unit = _blank(like, shape).uniform_()
    return unit + torch.finfo(unit.dtype).eps / 2


def _require_floats(name: str, x: Tensor) -> None:
    is_float = x.is_floating_point() or x.is_complex()
    _require(is_float, f"{name} expects a floating-point tensor, got {x.dtype}")


@_draws("uniform", f"{_SEEDED}, and never rounds up to its upper bound in 16 bits")
def _uniform(x: Tensor, low: float = 0.0, high: float = 1.0) -> Tensor:
    _require_floats("uniform_", x)
    _require(low <= high, f"uniform_ expects from <= to, got {low} and {high}")
    drawn = _blank(x).uniform_(low, high)
    if x.dtype not in HALVES:
        return drawn
    # Compared before it is rounded, since the compiler may leave out a rounding.
    top = torch.tensor(high, dtype=x.dtype, device="cpu")
    below = torch.nextafter(top, top.new_tensor(-math.inf)).item()
    return drawn.clamp(max=max(below, low)).to(x.dtype)


@_draws("normal_functional", _SEEDED)
def _normal(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    _require_floats("normal_", x)
    _require(std >= 0, f"normal expects std >= 0.0, got {std}")
    return _blank(x).normal_(mean, std).to(x.dtype)


@_draws(
    "normal.Tensor_float normal.float_Tensor normal.Tensor_Tensor",
    f"{_SEEDED}, and draws for each element of the broadcast shape",
)
def _normal_around(mean: Any, std: Any = 1.0) -> Tensor:
    given = [each for each in (mean, std) if isinstance(each, Tensor)]
    like = given[0]
    _require_floats("normal", like)
    if isinstance(std, Tensor):
        std = torch.where(std >= 0, std, math.nan)  # An error would need a read.
    else:
        _require(std >= 0, f"normal expects std >= 0.0, got {std}")
    unit = _blank(like, torch.broadcast_shapes(*(each.shape for each in given))).normal_()
    return (unit * std + mean).to(like.dtype)


@_draws("random random.from random.to", _SEEDED)
def _whole_numbers(x: Tensor, *bounds: int | None) -> Tensor:
    return torch.empty_like(x).random_(*bounds)


# Dropout's draw. For float32, torch_xla's one node makes the same draws as our several.
_lowered_bernoulli = torch_2_8.xla_kernel_of(torch.ops.aten.bernoulli.p)


@_draws(
    "bernoulli bernoulli.p bernoulli.Tensor",
    f"{_SEEDED}, and keeps the probability in 32 bits whatever the result's dtype",
)
def _bernoulli(x: Tensor, p: Any = None) -> Tensor:
    if isinstance(p := x if p is None else p, Tensor):
        p = p.to(x.device, _wide(p.dtype))
    else:
        _require(0 <= p <= 1, f"bernoulli_ expects p to be in [0, 1], got {p}")
        if _lowered_bernoulli and x.dtype == torch.float32:
            return _lowered_bernoulli(x, p)
        p = torch.full((), p, dtype=_wide(x.dtype), device=x.device)  # A number is slower.
    return (_blank(x).uniform_() < p).to(x.dtype)


def _unit_exponential(like: Tensor) -> Tensor:
    return -torch.log(_open_unit(like))


@_draws("exponential", f"{_SEEDED}, and does not cut off its tails")
def _exponential(x: Tensor, rate: float = 1.0) -> Tensor:
    _require_floats("exponential_", x)
    _require(rate > 0, f"exponential_ expects lambda > 0.0, got {rate}")
    return (_unit_exponential(x) / rate).to(x.dtype)


@_draws("cauchy", _SEEDED)
def _cauchy(x: Tensor, median: float = 0.0, sigma: float = 1.0) -> Tensor:
    _require_floats("cauchy_", x)
    _require(sigma > 0, f"cauchy_ expects sigma > 0.0, got {sigma}")
    return (torch.tan((_open_unit(x) - 0.5) * math.pi) * sigma + median).to(x.dtype)


@_draws("log_normal", _SEEDED)
def _log_normal(x: Tensor, mean: float = 1.0, std: float = 2.0) -> Tensor:
    _require_floats("log_normal_", x)
    _require(std > 0, f"log_normal_ expects std > 0.0, got {std}")
    return _blank(x).normal_(mean, std).exp().to(x.dtype)


@_draws("geometric", _SEEDED)
def _geometric(x: Tensor, p: float) -> Tensor:
    _require(0 < p < 1, f"geometric_ expects p to be in (0, 1), got {p}")
    return ((_unit_exponential(x) / -math.log1p(-p)).floor() + 1).to(x.dtype)


@_draws("randperm randperm.generator", _SEEDED)
def _permutation(n: int, *, device: torch.device, dtype: Any = None, **_options: Any) -> Tensor:
    dtype = dtype or torch.int64
    _require(n >= 0, f"randperm expects n >= 0, got {n}")
    exact = 2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max
    _require(n - 1 <= exact, f"randperm of {n} is too large for {dtype}")
    keys = torch.randint(2**62, (n,), device=device)  # Wide enough that no two are equal.
    return (keys.argsort() if n else keys).to(dtype)


@_draws("multinomial", f"{_SEEDED}, and sums the weights in 32 bits")
def _multinomial(weights: Tensor, count: int, replacement: bool = False) -> Tensor:
    _require(weights.is_floating_point(), f"multinomial expects floats, got {weights.dtype}")
    _require(weights.dim() in (1, 2), f"multinomial expects 1 or 2 dimensions, got {weights.dim()}")
    _require(count > 0, f"multinomial expects num_samples > 0, got {count}")
    if count > 1 and not replacement:
        return _seeded_on_cpu(torch.ops.aten.multinomial.default, weights, count)
    weights = weights.to(_wide(weights.dtype))
    if count == 1:
        chosen = (weights / _unit_exponential(weights)).argmax(-1, keepdim=True)
    else:
        sums = weights.cumsum(-1)
        marks = _open_unit(weights, (*weights.shape[:-1], count)) * sums.amax(-1, keepdim=True)
        chosen = (torch.unsqueeze_copy(sums, -2) < torch.unsqueeze_copy(marks, -1)).sum(-1)
    # An error would need a read, so weights that are no distribution give an index out of range.
    total = torch.where(weights >= 0, weights, math.nan).sum(-1, keepdim=True)
    return torch.where((total > 0) & (total < math.inf), chosen, weights.shape[-1])


@_draws("rrelu_with_noise_functional", f"{_SEEDED}, and draws a slope for each element")
def _rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> tuple[Tensor, Tensor]:
    if not training:
        return torch.nn.functional.leaky_relu(x, (lower + upper) / 2), noise.clone()
    noise = torch.where(x > 0, 1.0, _blank(x).uniform_(lower, upper)).to(x.dtype)
    return x * noise, noise


# These reject draws until one fits, which takes a loop of unknown length.
for _name in ("poisson", "binomial", "_standard_gamma", "_sample_dirichlet"):
    _operator = getattr(torch.ops.aten, _name).default
    _draws(_name, f"{_SEEDED}, though it runs on the CPU")(
        functools.partial(_seeded_on_cpu, _operator)
    )


def _like(generic: _Kernel, *args: Any, **kwargs: Any) -> Any:
    """Below functionalization, torch's kernel would call torch_xla's in-place ones directly."""
    return functionalized(generic)(*args, **kwargs)


for _name in [
    "rand_like.default",
    "randn_like.default",
    "randint_like.default",
    "randint_like.low_dtype",
    "randint_like.Tensor",
]:
    patch(f"torch:ops.aten.{_name}", when.IMPORT_TORCH_XLA, _SEEDED, how=xla_kernel)(_like)


def _fill(functional: _Kernel, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Functionalization would first try the call on the meta device, which takes no generator."""
    return x.copy_(functional(x, *args, **kwargs))


for _name in ("exponential", "cauchy", "log_normal", "geometric"):
    _kernel = functools.partial(_fill, getattr(torch.ops.aten, _name).default)
    correct_with_gradient(f"{_name}_", "Takes a `generator`", "self")(_kernel)
