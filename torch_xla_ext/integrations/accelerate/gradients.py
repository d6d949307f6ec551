"""Averages gradients over the ranks, each time that they have changed."""

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, get_args

import torch
import torch.distributed as dist
from torch.utils.weak import WeakIdKeyDictionary

from torch_xla_ext._compat import autograd, c10d
from torch_xla_ext.integrations.accelerate.state import group


def by_kind(tensors: Iterable[torch.Tensor]) -> list[list[torch.Tensor]]:
    """The tensors in lists of one dtype and device, each of which one collective can take."""
    kinds: dict[tuple[torch.dtype, torch.device], list[torch.Tensor]] = {}
    for tensor in tensors:
        kinds.setdefault((tensor.dtype, tensor.device), []).append(tensor.detach())
    return list(kinds.values())


# The calls in which gradients are averaged. All ranks must be in the same one.
Occasion = Literal["backward", "clipping", "step"]


class Gradients:
    def __init__(self) -> None:
        # For each gradient that is equal on all ranks, its version when it became so.
        self._averaged = WeakIdKeyDictionary()

    def _is_local(self, gradient: torch.Tensor | None) -> bool:
        return gradient is not None and self._averaged.get(gradient) != autograd.version(gradient)

    def any_local(self, parameters: Iterable[torch.Tensor]) -> bool:
        """Whether this rank has changed any of their gradients since they were averaged."""
        return any(self._is_local(parameter.grad) for parameter in parameters)

    def mark_averaged(self, parameters: Iterable[torch.Tensor]) -> None:
        for parameter in parameters:
            if parameter.grad is not None:
                self._averaged[parameter.grad] = autograd.version(parameter.grad)

    def _due(
        self, parameters: Sequence[torch.Tensor], chosen: set[torch.Tensor], occasion: Occasion
    ) -> list[torch.Tensor]:
        """The chosen parameters for which any rank has a gradient of its own."""
        flags = [(self._is_local(p.grad), p in chosen, p not in chosen) for p in parameters]
        where = [occasion == each for each in get_args(Occasion)]
        votes = torch.tensor([where, *flags], dtype=torch.uint8, device="cpu")
        dist.all_reduce(votes, dist.ReduceOp.MAX, group())
        if len(met := list(itertools.compress(get_args(Occasion), votes[0].tolist()))) > 1:
            raise RuntimeError(
                "Every rank must average its gradients at the same point, but the ranks are at "
                f"{' and '.join(met)} (rank {group().rank()} is at {occasion}). Call "
                "backward, clip and step equally often on all ranks, and put a backward pass "
                "that only some ranks make in no_sync(model)."
            )
        local, taken, left = votes[1:].bool().unbind(1)
        if disputed := int((taken & left).sum()):
            raise ValueError(
                f"Every rank must clip the same parameters, but only some ranks passed {disputed} "
                f"of them (rank {group().rank()} passed {len(chosen)} in all). Pass "
                "model.parameters(), and do not leave out those whose grad is None: another rank "
                "may have used them."
            )
        return list(itertools.compress(parameters, (local & taken).tolist()))

    def average(
        self,
        parameters: Sequence[torch.Tensor],
        only: Collection[torch.Tensor] | None = None,
        occasion: Occasion = "step",
    ) -> None:
        """All ranks list the same parameters in one order. One without a gradient counts as zero.

        As under DDP, a parameter that no rank has used keeps its gradient of None.
        """
        if not parameters:
            return
        chosen, gradients = set(parameters if only is None else only), []
        for parameter in self._due(parameters, chosen, occasion):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        kind = c10d.bindings.AllreduceCoalescedOptions
        options = c10d.options(kind, reduceOp=dist.ReduceOp.AVG, asyncOp=False)
        for tensors in by_kind(gradients):
            group().allreduce_coalesced(tensors, options).wait()
        self.mark_averaged(chosen)
