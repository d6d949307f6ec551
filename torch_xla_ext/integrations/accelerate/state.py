"""Gives accelerate's state an xlax group. Its `distributed_type` stays XLA."""

import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr
from accelerate.state import PartialState

from torch_xla_ext.device.index import local_rank
from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.options import NAME
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import Rank, current_rank

# Read now, since a script may set these itself before it starts accelerate.
_was_given_address = {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys()


class _Groups:
    def __init__(self, _rank: Rank) -> None:
        self.settings: dict[str, Any] = {}  # What the script last gave in `InitProcessGroupKwargs`.
        # Ours, under a default group of another backend, which the script created itself.
        self.beside: dict[Any, dist.ProcessGroup] = {}


def group() -> Any:
    """The xlax group of all ranks. It is created anew if `end_training()` has destroyed it."""
    groups = current_rank().part(_Groups)
    if not dist.is_initialized():
        # With xla://, ranks follow the XLA ordinals, by which Trainer chooses who saves.
        dist.init_process_group(NAME, **{"init_method": "xla://", **groups.settings})
    world = dist.group.WORLD
    if dist.get_backend() == NAME:
        return world
    if world not in groups.beside:
        groups.beside = {
            world: dist.new_group(backend=NAME, timeout=groups.settings.get("timeout"))
        }
    return groups.beside[world]


def alone() -> bool:
    return bool(PartialState().num_processes == 1)


def xla_is_accelerator() -> bool:
    """It is not beside a GPU, or while the default group is Gloo's."""
    return torch.accelerator.current_accelerator() == torch.device("xla")


def _refuse_lone_launch() -> None:
    """Without `--multi_gpu`, `accelerate launch` starts one process however many are asked for.

    It tells that process no count, but sets an address for the ranks only if there are several.
    """
    launched = {"ACCELERATE_USE_CPU", "ACCELERATE_DYNAMO_BACKEND"} <= os.environ.keys()
    if launched and _was_given_address and "WORLD_SIZE" not in os.environ:
        raise RuntimeError(
            "`accelerate launch` was asked for several processes, but on XLA it has started only "
            "this one. Run `xlax run -n N script.py`, or add --multi_gpu, which makes `accelerate "
            "launch` start one process for each XLA device too. If you want one process, unset "
            "MASTER_ADDR and MASTER_PORT."
        )


@patch(
    "accelerate.state:PartialState.__init__",
    when.ACCELERATE,
    "Creates the xlax group, and takes the ranks from it",
    "self cpu kwargs",
    "initialized set_replication num_processes process_index local_process_index",
)
def _start(original: Callable[..., None], self: Any, cpu: bool = False, **kwargs: Any) -> None:
    if self.initialized:
        return original(self, cpu, **kwargs)
    if (backend := kwargs.pop("backend", None)) not in (None, "xla", NAME):
        raise ValueError(
            f'On XLA devices the backend must be "{NAME}" or left out, but it is {backend!r}. '
            "To run without XLA, set USE_TORCH_XLA=0."
        )
    # To accelerate, an SPMD program is one process however many hosts run it.
    if xr.is_spmd():
        return original(self, cpu, **kwargs)
    current_rank().part(_Groups).settings.update(
        {name: kwargs[name] for name in ("timeout", "init_method") if kwargs.get(name) is not None}
    )
    rank, size = group().rank(), group().size()
    if size == 1:
        _refuse_lone_launch()
    # accelerate makes every visible device a replica, even those that no process drives. Asked
    # before that, torch_xla remembers the true world size.
    xr.world_size()
    original(self, cpu, **kwargs)
    if size == 1:
        xm.set_replication(self.device, [])
    self.process_index, self.num_processes = rank, size
    self.local_process_index = local_rank()


@patch(
    "accelerate.state:PartialState.wait_for_everyone",
    when.ACCELERATE,
    "A barrier with a deadline, which names a missing rank",
    "self",
    "rendezvous",
)
def _wait_for_everyone(original: Callable[..., None], self: Any) -> None:
    if self.num_processes == 1:
        return original(self)
    dist.barrier(group())
