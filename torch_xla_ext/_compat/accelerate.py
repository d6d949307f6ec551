"""The private names of torch and torch_xla 2.9 that the accelerate patches and `xlax run` need."""

from typing import Any

import torch
import torch.distributed as dist


def input_sharding(device_loader: Any) -> Any:
    """What an MpDeviceLoader was given. Under SPMD, Trainer sets it after the loader is made."""
    return device_loader._parallel_loader_kwargs.get("input_sharding")


def version(tensor: torch.Tensor) -> int:
    """A number that changes whenever the tensor is written in place."""
    return tensor._version


def coalesced_options(op: Any) -> Any:
    """The options of a blocking `ProcessGroup.allreduce_coalesced`."""
    options: Any = dist.distributed_c10d.AllreduceCoalescedOptions()
    options.reduceOp, options.asyncOp = op, False
    return options


def present_device() -> str | None:
    """The accelerator that torch_xla would choose if PJRT_DEVICE were unset."""
    import torch_xla
    from torch_xla._internal import tpu

    if torch_xla._found_libtpu and tpu.num_available_chips() > 0:
        return "TPU"
    return "NEURON" if torch_xla._found_libneuronxla else None
