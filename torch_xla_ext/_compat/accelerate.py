"""The private names of torch and torch_xla 2.9 that the accelerate patches need."""

import contextlib
import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist


def input_sharding(device_loader: Any) -> Any:
    """What an MpDeviceLoader was given. Under SPMD, Trainer sets it after the loader is made."""
    return device_loader._parallel_loader_kwargs.get("input_sharding")


def version(tensor: torch.Tensor) -> int:
    """A number that changes whenever the tensor is written in place."""
    return tensor._version


def versions_kept(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """A context in which writes to the tensors do not count against the graphs that saved them."""
    tracked = tuple(tensor for tensor in tensors if not tensor.is_inference())
    return torch.autograd._unsafe_preserve_version_counter(tracked)


def reattach_hooks(tensor: Any) -> None:
    """After `swap_tensors` a tensor still lists its hooks, but its new contents do not run them."""
    for name in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if (hooks := getattr(tensor, name)) is not None:
            setattr(tensor, name, hooks)


def is_fsdp_shard(parameter: torch.Tensor) -> bool:
    """Whether it is this rank's part of a parameter of XlaFullyShardedDataParallel."""
    return bool(getattr(parameter, "_is_sharded", False))


def ignored_by_ddp(model: torch.nn.Module) -> list[torch.Tensor]:
    """The parameters and buffers that the model asks DistributedDataParallel to leave alone."""
    if not (names := set(getattr(model, "_ddp_params_and_buffers_to_ignore", ()))):
        return []
    named = (*model.named_parameters(), *model.named_buffers())
    return [tensor for name, tensor in named if name in names]


def prepared_by(accelerator: Any) -> tuple[list[torch.nn.Module], list[Any]]:
    """An Accelerator's models and optimizers."""
    return accelerator._models, accelerator._optimizers


def redirected_caller() -> str:
    """For a replacement under `redirect`: the module whose code has called the function."""
    return str(sys._getframe(3).f_globals.get("__name__"))


def coalesced_options(op: Any) -> Any:
    """The options of a blocking `ProcessGroup.allreduce_coalesced`."""
    options: Any = dist.distributed_c10d.AllreduceCoalescedOptions()
    options.reduceOp, options.asyncOp = op, False
    return options
