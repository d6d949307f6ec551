"""DDP and pipelines on XLA tensors."""

from typing import Any

import torch.distributed as dist

from torch_xla_ext._compat import xla
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.device import when
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.installers import wrap
from torch_xla_ext.patching.registry import Original, patch

_WARM_UP = "torch.distributed.pipelining.stage:_PipelineStageBase._get_init_p2p_neighbors_ops"


@patch(
    _WARM_UP,
    when.FIRST_GROUP,
    "Skips a warm-up for NCCL, which sends an int64 into a float32",
    "self",
    "P2POp group",
    on_import=True,
    feature=_WARM_UP,  # torch 2.8 has no such warm-up.
)
def _warm_up(original: Original, stage: Any) -> Any:
    return [] if dist.get_backend(stage.group) == NAME else original(stage)


@patch(
    "torch.distributed:GradBucket.gradients",
    when.FIRST_GROUP,
    "Takes the shapes from the parameters. torch keeps pointers to them, which an XLA step frees",
    how=wrap,
)
def _bucket_gradients(original: Original, bucket: dist.GradBucket) -> Any:
    if not xla.holds(buffer := bucket.buffer()):
        return original(bucket)
    gradients, start = [], 0
    for parameter in bucket.parameters():
        gradients.append(buffer.narrow(0, start, parameter.numel()).view(parameter.shape))
        start += parameter.numel()
    return gradients


@patch(
    "torch.nn.parallel.distributed:DistributedDataParallel._ddp_init_helper",
    when.FIRST_GROUP,
    'Takes `device_ids=["xla"]`. Refuses XLA parameters without functionalization, where DDP '
    "would train to other weights",
    "self parameters",
    "process_group",
)
def _start_ddp(original: Original, ddp: Any, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    is_ours = isinstance(ddp.process_group, ProcessGroupXlax) and any(map(xla.holds, parameters))
    if is_ours and not xla.functionalizes():
        raise RuntimeError(
            "DistributedDataParallel keeps gradients in views of its buckets, and with "
            "XLA_DISABLE_FUNCTIONALIZATION set, each sync() cuts a view off from its base. Unset "
            "the variable, or average the gradients yourself with dist.all_reduce."
        )
    if is_ours and ddp.device_ids == [None]:  # torch finds the current index only of other devices.
        ddp.device_ids = [parameters[0].device.index]
    return original(ddp, parameters, *args, **kwargs)
