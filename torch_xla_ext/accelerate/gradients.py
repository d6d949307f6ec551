"""Averages gradients over the ranks, each time that they have changed."""

from collections.abc import Collection, Iterable, Sequence

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from torch_xla_ext._compat import accelerate as compat
from torch_xla_ext.accelerate.replicas import by_kind
from torch_xla_ext.accelerate.state import group

# For each gradient that is equal on all ranks, its version when it became so.
_averaged = WeakIdKeyDictionary()


def _is_local(gradient: torch.Tensor | None) -> bool:
    return gradient is not None and _averaged.get(gradient) != compat.version(gradient)


def mark_averaged(parameters: Iterable[torch.Tensor]) -> None:
    for parameter in parameters:
        if parameter.grad is not None:
            _averaged[parameter.grad] = compat.version(parameter.grad)


def _agree(parameters: Sequence[torch.Tensor], chosen: Collection[torch.Tensor]) -> list[bool]:
    """For each parameter, whether it is chosen and any rank has a gradient of its own for it."""
    flags = [(_is_local(p.grad), p in chosen, p not in chosen) for p in parameters]
    votes = torch.tensor(flags, dtype=torch.uint8, device="cpu")
    dist.all_reduce(votes, dist.ReduceOp.MAX, group())
    local, taken, left = votes.bool().unbind(1)
    if disputed := int((taken & left).sum()):
        raise ValueError(
            f"Every rank must clip the same parameters, but only some ranks passed {disputed} of "
            f"them (rank {group().rank()} passed {len(chosen)} in all). Pass model.parameters(), "
            "and do not leave out those whose grad is None: another rank may have used them."
        )
    return (local & taken).tolist()


def average(
    parameters: Sequence[torch.Tensor], only: Collection[torch.Tensor] | None = None
) -> None:
    """All ranks list the same parameters in one order. One without a gradient counts as zero.

    As under DDP, a parameter that no rank has used keeps its gradient of None.
    """
    if not parameters:
        return
    due = _agree(parameters, set(parameters if only is None else only))
    gradients = []
    for parameter, is_due in zip(parameters, due, strict=True):
        if is_due:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
    options = compat.coalesced_options(dist.ReduceOp.AVG)
    for tensors in by_kind(gradients):
        group().allreduce_coalesced(tensors, options).wait()
    mark_averaged(parameters if only is None else only)
