"""Batch, instance, layer and group norms.

torch_xla builds all of them on XLA's batch norm. That takes the variance as the difference of two
moments, in the input's dtype, and so loses it where the mean is large. These kernels subtract the
mean first and keep their statistics in float32. Each is one node of the graph, since a model
traces dozens of norms in each step.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_ext._compat import autograd
from torch_xla_ext.device.layers.precision import wide
from torch_xla_ext.device.operators.computations import one_node, reshaped
from torch_xla_ext.device.operators.kernels import correct, correct_with_gradient
from torch_xla_ext.patching.shortcuts import ANY

aten = torch.ops.aten
_Tensor = torch.Tensor
_Optional = torch.Tensor | None
_Gradients = tuple[_Optional, _Optional, _Optional]

_WHY = "It lost the variance of values far from 0, and of half precision"


def _shaped(tensor: _Optional, shape: Sequence[int]) -> Any:
    return None if tensor is None else reshaped(wide(tensor), shape)


def _affine(normal: _Tensor, weight: _Optional, bias: _Optional) -> _Tensor:
    scaled = normal if weight is None else normal * weight
    return scaled if bias is None else scaled + bias


def _normalize(x: _Tensor, dims: list[int], eps: float) -> tuple[_Tensor, ...]:
    """The normalized values, and the mean, 1 / deviation and variance over `dims`."""
    mean = x.mean(dims, keepdim=True)
    centered = x - mean
    variance = (centered * centered).mean(dims, keepdim=True)
    scale = (variance + eps).rsqrt()
    return centered * scale, mean, scale, variance


def _through_statistics(gradient: _Tensor, normal: _Tensor, dims: list[int]) -> _Tensor:
    """The input's gradient times the deviation, from the gradient of the normalized values."""
    shift, slope = gradient.mean(dims, keepdim=True), (gradient * normal).mean(dims, keepdim=True)
    return gradient - shift - normal * slope


def _summed(tensor: _Tensor, dims: list[int], like: _Tensor) -> _Tensor:
    """A parameter's gradient."""
    return (tensor.sum(dims) if dims else tensor.clone()).to(like.dtype)


def _per_channel(x: _Tensor) -> tuple[list[int], list[int]]:
    """The dimensions that batch norm reduces, and the shape of what is left."""
    return [0, *range(2, x.dim())], [1, x.shape[1], *[1] * (x.dim() - 2)]


def _running(mean: _Optional, variance: _Optional, shape: list[int], eps: float) -> Any:
    if mean is None or variance is None:
        raise RuntimeError("Batch norm needs running_mean and running_var in evaluation mode.")
    return _shaped(mean, shape), (_shaped(variance, shape) + eps).rsqrt()


def _moved(running: _Optional, value: _Tensor, momentum: float) -> _Optional:
    if running is None:
        return None
    return (wide(running) + (value - wide(running)) * momentum).to(running.dtype)


@one_node
def _training_batch_norm(
    x: _Tensor,
    weight: _Optional,
    bias: _Optional,
    running_mean: _Optional,
    running_var: _Optional,
    momentum: float,
    eps: float,
) -> tuple[_Optional, ...]:
    """The three results of batch norm, and the next running statistics."""
    dims, shape = _per_channel(x)
    normal, *statistics = _normalize(wide(x), dims, eps)
    mean, scale, variance = (_shaped(each, shape[1:2]) for each in statistics)
    count = math.prod(x.shape[dim] for dim in dims)
    unbiased = variance * (count / (count - 1) if count > 1 else math.nan)
    result = _affine(normal, _shaped(weight, shape), _shaped(bias, shape)).to(x.dtype)
    moved = _moved(running_mean, mean, momentum), _moved(running_var, unbiased, momentum)
    return result, mean, scale, *moved


@one_node
def _frozen_batch_norm(
    x: _Tensor, weight: _Optional, bias: _Optional, *rest: Any
) -> tuple[_Tensor]:
    (running_mean, running_var, eps), (_, shape) = rest, _per_channel(x)
    mean, scale = _running(running_mean, running_var, shape, eps)
    normal = (wide(x) - mean) * scale
    return (_affine(normal, _shaped(weight, shape), _shaped(bias, shape)).to(x.dtype),)


_BIASED = f"{_WHY}. `running_var` was the biased variance"


@correct("_native_batch_norm_legit_functional", _BIASED)
def _pure_batch_norm(x: _Tensor, weight: _Optional, bias: _Optional, *rest: Any) -> Any:
    *running, training, momentum, eps = rest
    if training:
        return _training_batch_norm(x, weight, bias, *running, momentum, eps)
    [result] = _frozen_batch_norm(x, weight, bias, *running, eps)
    dtype = torch.promote_types(running[0].dtype, torch.float32)
    return result, *(x.new_zeros(0, dtype=dtype) for _ in range(2)), *map(torch.clone, running)


@correct("native_batch_norm _native_batch_norm_legit", _BIASED)
def _batch_norm(x: _Tensor, weight: _Optional, bias: _Optional, *rest: Any) -> tuple[_Tensor, ...]:
    *running, training, _, _ = rest
    result, mean, scale, *moved = _pure_batch_norm(x, weight, bias, *rest)
    for statistic, value in zip(running, moved, strict=True):
        if training and statistic is not None:
            statistic.copy_(value)
    return result, mean, scale


@correct("_native_batch_norm_legit.no_stats", _WHY)
def _untracked_batch_norm(x: _Tensor, weight: _Optional, bias: _Optional, *settings: Any) -> Any:
    return _batch_norm(x, weight, bias, None, None, *settings)


@correct("native_batch_norm_backward", "It failed in evaluation mode, and rounded half precision")
@one_node
def _batch_norm_backward(
    gradient: _Tensor,
    x: _Tensor,
    weight: _Optional,
    running_mean: _Optional,
    running_var: _Optional,
    mean: Any,
    scale: Any,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> _Gradients:
    dims, shape = _per_channel(x)
    if training:
        mean, scale = _shaped(mean, shape), _shaped(scale, shape)
    else:
        mean, scale = _running(running_mean, running_var, shape, eps)
    gradient, normal = wide(gradient), (wide(x) - mean) * scale
    of_weight, of_bias = (gradient * normal).sum(dims), gradient.sum(dims)
    of_input = None
    if wanted[0]:
        if training:  # The two sums are also what flows through the statistics.
            flowing = _shaped(of_bias, shape) + normal * _shaped(of_weight, shape)
            gradient = gradient - flowing * (x.shape[1] / x.numel())
        of_input = (gradient * _affine(scale, _shaped(weight, shape), None)).to(x.dtype)
    dtype = x.dtype if weight is None else weight.dtype
    return (
        of_input,
        of_weight.to(dtype) if wanted[1] else None,
        of_bias.to(dtype) if wanted[2] else None,
    )


@correct_with_gradient(
    "native_batch_norm",
    "Its schema hides that it writes the running statistics, so their aliases missed that",
    "input weight bias running_mean running_var training",
)
def _declare_writes(
    x: _Tensor, weight: _Optional, bias: _Optional, mean: _Optional, variance: _Optional, *rest: Any
) -> Any:
    if mean is None and variance is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, *rest)
    if mean is None or variance is None:
        return autograd.recording_kernel(aten.native_batch_norm.default)(
            x, weight, bias, mean, variance, *rest
        )
    training, momentum, eps = rest
    if training:
        return aten._native_batch_norm_legit.default(x, weight, bias, mean, variance, *rest)
    return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, variance, momentum, eps)


@correct_with_gradient(
    "_native_batch_norm_legit.out",
    "Functionalization mixed up its results with the running statistics",
    "input weight bias running_mean running_var",
)
def _batch_norm_into(*args: Any, out: _Tensor, save_mean: _Tensor, save_invstd: _Tensor) -> Any:
    pairs = zip((out, save_mean, save_invstd), aten._native_batch_norm_legit(*args), strict=True)
    return tuple(place.resize_(result.shape).copy_(result) for place, result in pairs)


@correct("native_layer_norm", _WHY)
@one_node
def _layer_norm(
    x: _Tensor, shape: list[int], weight: _Optional, bias: _Optional, eps: float
) -> tuple[_Tensor, ...]:
    shapes = [x.shape[-len(shape) :], *(each.shape for each in (weight, bias) if each is not None)]
    if not shape or any(each != tuple(shape) for each in shapes):
        raise RuntimeError(
            f"layer_norm expected normalized_shape={shape} as the input's last dimensions and as "
            f"the shape of weight and bias, got {', '.join(str(list(each)) for each in shapes)}."
        )
    normal, mean, scale, _ = _normalize(wide(x), [*range(x.dim() - len(shape), x.dim())], eps)
    return _affine(normal, wide(weight), wide(bias)).to(x.dtype), mean, scale


@correct("native_layer_norm_backward", _WHY)
@one_node
def _layer_norm_backward(
    gradient: _Tensor,
    x: _Tensor,
    shape: list[int],
    mean: _Tensor,
    scale: _Tensor,
    weight: _Optional,
    bias: _Optional,
    wanted: list[bool],
) -> _Gradients:
    outer, inner = [*range(x.dim() - len(shape))], [*range(x.dim() - len(shape), x.dim())]
    gradient, normal = wide(gradient), (wide(x) - mean) * scale
    of_normal = _affine(gradient, wide(weight), None)
    return (
        (_through_statistics(of_normal, normal, inner) * scale).to(x.dtype) if wanted[0] else None,
        _summed(gradient * normal, outer, weight) if wanted[1] and weight is not None else None,
        _summed(gradient, outer, bias) if wanted[2] and bias is not None else None,
    )


def _grouped(x: _Tensor, groups: int) -> tuple[list[int], list[int], list[int]]:
    """The input's shape with its channels in groups, that of a parameter, and a group's dims."""
    channels = [groups, x.shape[1] // groups]
    whole = [x.shape[0], *channels, *x.shape[2:]]
    return whole, [*channels, *[1] * (x.dim() - 2)], [*range(2, len(whole))]


@correct("native_group_norm", _WHY)
@one_node
def _group_norm(x: _Tensor, weight: _Optional, bias: _Optional, *rest: Any) -> tuple[_Tensor, ...]:
    *_, groups, eps = rest
    whole, channels, dims = _grouped(x, groups)
    normal, mean, scale, _ = _normalize(_shaped(x, whole), dims, eps)
    result = _affine(normal, _shaped(weight, channels), _shaped(bias, channels))
    return _shaped(result, x.shape).to(x.dtype), _shaped(mean, whole[:2]), _shaped(scale, whole[:2])


@correct("native_group_norm_backward", _WHY)
@one_node
def _group_norm_backward(
    gradient: _Tensor, x: _Tensor, mean: _Tensor, scale: _Tensor, weight: _Optional, *rest: Any
) -> _Gradients:
    *_, groups, wanted = rest
    whole, channels, dims = _grouped(x, groups)
    mean, scale = (_shaped(each, [*whole[:2], *[1] * len(dims)]) for each in (mean, scale))
    gradient, normal = _shaped(gradient, whole), (_shaped(x, whole) - mean) * scale
    of_normal = _affine(gradient, _shaped(weight, channels), None)
    dtype = x.dtype if weight is None else weight.dtype

    def of_parameter(terms: _Tensor) -> _Tensor:
        return _shaped(terms.sum([0, *dims[1:]]), x.shape[1:2]).to(dtype)

    of_input = _shaped(_through_statistics(of_normal, normal, dims) * scale, x.shape)
    return (
        of_input.to(x.dtype) if wanted[0] else None,
        of_parameter(gradient * normal) if wanted[1] else None,
        of_parameter(gradient) if wanted[2] else None,
    )


def _keep_whole(name: str) -> None:
    operator = getattr(aten, name).default
    why = "Keeps it one operator with torch's own gradient, where it became a batch norm"

    @correct_with_gradient(name, why, "input", (ANY,))
    def kernel(*args: Any) -> Any:
        return autograd.recording_kernel(operator)(*args)


_keep_whole("native_layer_norm")
_keep_whole("native_group_norm")
