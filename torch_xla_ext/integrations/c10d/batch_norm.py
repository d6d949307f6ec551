"""`nn.SyncBatchNorm` on XLA. Its all-reduces join the graph, so a layer adds no launch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import wrap
from torch_xla_ext.patching.registry import patch


class _Normalize(torch.autograd.Function):
    """Gives the normalized input, and the mean and unbiased variance over all ranks."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, eps: float, group: dist.ProcessGroup) -> Any:
        ctx.dims, ctx.group = (0, *range(2, x.dim())), group
        sums = x.sum(ctx.dims, keepdim=True)
        counts = torch.full_like(sums, x.numel() // x.shape[1])
        sums, count = funcol.all_reduce(torch.stack([sums, counts]), "sum", group)
        mean = sums / count
        # A second pass, as the difference of two large moments would lose the variance.
        squares = funcol.all_reduce((x - mean).square().sum(ctx.dims, keepdim=True), "sum", group)
        scale = (squares / count + eps).rsqrt()
        ctx.save_for_backward(x, mean, scale, count)
        statistics = mean.flatten(), (squares / (count - 1)).flatten()
        ctx.mark_non_differentiable(*statistics)
        return (x - mean) * scale, *statistics

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor, *_: Any) -> Any:
        x, mean, scale, count = ctx.saved_tensors
        normal = (x - mean) * scale
        sums = [each.sum(ctx.dims, keepdim=True) for each in (gradient, gradient * normal)]
        shift, slope = funcol.all_reduce(torch.stack(sums), "sum", ctx.group) / count
        return (gradient - shift - normal * slope) * scale, None, None


@torch.no_grad()
def _track(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.num_batches_tracked.add_(1)
    share = 1 / layer.num_batches_tracked if layer.momentum is None else layer.momentum
    for running, new in [(layer.running_mean, mean), (layer.running_var, variance)]:
        running.add_(((new - running) * share).to(running.dtype))


@patch(
    "torch.nn.modules.batchnorm:SyncBatchNorm.forward",
    when.FIRST_GROUP,
    "torch has its kernels only for GPUs",
    "self input",
    "process_group track_running_stats _check_input_dim _check_non_zero_input_channels",
    how=wrap,
)
def _forward(original: Callable[..., Any], layer: Any, input: torch.Tensor) -> Any:
    if not (layer.training and input.device.type == "xla"):
        return original(layer, input)
    if not isinstance(group := layer.process_group or dist.group.WORLD, ProcessGroupXlax):
        return original(layer, input)
    layer._check_input_dim(input)
    layer._check_non_zero_input_channels(input)
    wide = input.to(torch.promote_types(input.dtype, torch.float32))
    output, mean, variance = _Normalize.apply(wide, layer.eps, group)
    if layer.track_running_stats:
        _track(layer, mean, variance)
    shape = (-1, *[1] * (input.dim() - 2))
    if layer.weight is not None:
        output = output * layer.weight.view(shape)
    if layer.bias is not None:
        output = output + layer.bias.view(shape)
    return output.to(input.dtype)
