"""Moves the places where transformers' ranks meet from torch_xla's rendezvous to the xlax group.

A rendezvous is a device collective, which has no deadline and cannot name a missing rank.
"""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed as dist
import torch_xla
from accelerate.utils import gather

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import alone, group
from torch_xla_ext.patching.registry import patch

_Original = Callable[..., Any]
_skipping = False


@patch(
    "torch_xla.core.xla_model:rendezvous",
    when.ACCELERATE,
    "Makes transformers' own calls a barrier with a deadline, even before a `Trainer` exists",
    "tag payload",
    "xla_rendezvous",
)
def _rendezvous(original: _Original, tag: str, *args: Any, **kwargs: Any) -> Any:
    # transformers reads no result, but any other caller may, and then needs the real rendezvous.
    # Its calls are many and look like anyone's, so only the stack tells. The trampoline is frame 1.
    caller = str(sys._getframe(2).f_globals.get("__name__"))
    if args or kwargs or not caller.startswith("transformers.") or alone():
        return original(tag, *args, **kwargs)
    torch_xla.sync()
    if not _skipping:
        dist.barrier(group())
    return [b""] * group().size()


@contextlib.contextmanager
def skipped() -> Iterator[None]:
    """In this block transformers' ranks do not wait for each other, so one may run it alone."""
    global _skipping
    before, _skipping = _skipping, True
    try:
        yield
    finally:
        _skipping = before


@patch(
    "transformers.trainer_pt_utils:nested_xla_mesh_reduce",
    when.TRAINER,
    "Gathers in the xlax group",
    "tensors name",
    "mesh_reduce",
    feature="transformers.trainer:Trainer.train",
)
def _nested_gather(original: _Original, tensors: Any, name: str) -> Any:
    return original(tensors, name) if alone() else gather(tensors)
