"""Moves torch_xla's rendezvous, at which transformers' ranks meet, to the xlax group.

torch_xla's is a device collective, which has no deadline and cannot name a missing rank.
transformers' calls look like anyone's, so every caller gets this one, with the same result.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
import torch_xla
import torch_xla.runtime as xr
from accelerate import PartialState
from accelerate.utils import gather_object

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import group
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import Rank, current_rank


class Saving:
    """How this rank's Trainer is saving or loading at the moment."""

    def __init__(self, _rank: Rank) -> None:
        self.alone = False  # Without waiting for the other ranks.
        self.as_on_gpus = False  # Without taking its branches for XLA.


@patch(
    "torch_xla.core.xla_model:rendezvous",
    when.ACCELERATE,
    "Once accelerate has started, meets in the xlax group, with a deadline. So does `mesh_reduce`",
    "tag payload replicas",
    "xla_rendezvous",
)
def _rendezvous(
    original: Callable[..., Any], tag: str, payload: bytes = b"", replicas: Any = ()
) -> list[bytes]:
    if PartialState._shared_state.get("num_processes", 1) == 1 or replicas:
        return original(tag, payload, replicas)
    torch_xla.sync()
    if current_rank().part(Saving).alone:
        return []
    dist.barrier(group())  # Like torch_xla's, it waits for the device.
    return [sent for _, sent in sorted(gather_object([(xr.global_ordinal(), payload)]))]
