"""What a transport is asked to do, and what it gives back."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import torch

from torch_xla_ext._compat import c10d, xla


@dataclasses.dataclass(slots=True)
class Transfer:
    """One rank's part in a collective on real tensors of one dtype.

    `sources`, laid end to end, are cut into slots of the sizes in `send`: one slot for each rank
    in a scatter, reduce_scatter or all_to_all, and else just one. What arrives, in slots of the
    sizes in `receive`, fills `targets` end to end. Sizes count elements.
    """

    kind: str  # all_reduce, reduce_scatter, broadcast, scatter, all_gather or all_to_all
    sources: Sequence[torch.Tensor]
    targets: Sequence[torch.Tensor]
    send: tuple[int, ...]
    receive: tuple[int, ...]
    op: str | None = None
    # The rank that sends in a broadcast or scatter, or the only one to receive in other kinds.
    root: int | None = None
    # If false, this rank drops its result, and `targets` only give the shapes.
    keep: bool = True
    # The smallest and the largest slot on any rank.
    narrowest: int = dataclasses.field(init=False)
    width: int = dataclasses.field(init=False)
    # Whether the ranks know that their tensors have the same shapes.
    alike: bool = False

    def __post_init__(self) -> None:
        self.narrowest, self.width = min(self.send + self.receive), max(self.send + self.receive)

    @property
    def is_even(self) -> bool:
        return self.narrowest == self.width

    @property
    def form(self) -> int:
        """A hash of the tensors' shapes, or 0 if they travel flat in any case."""
        if self.sources[0].dim() < 2:
            return 0
        return hash(
            tuple([tuple([t.shape for t in side]) for side in (self.sources, self.targets)])
        )

    @property
    def on_xla(self) -> bool:
        return xla.holds(self.sources[0])


class Flight(Protocol):
    """A transfer that has started."""

    def wait(self, seconds: float) -> bool:
        """Whether it has ended, well or not, within this time."""

    def finish(self) -> None:
        """Once it has ended: raise its error, or leave its results in the targets."""


def store(targets: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    """Copy values into their targets, through views, unseen by autograd."""
    with torch.no_grad(), c10d.below_autograd():
        for target, value in zip(targets, values, strict=True):
            if target.numel():
                target.copy_(value)


def copy_locally(transfer: Transfer) -> None:
    """In a group of one, every collective is a copy."""
    if transfer.sources is not transfer.targets:
        pairs = zip(transfer.sources, transfer.targets, strict=True)
        store(transfer.targets, [source.detach().reshape(target.shape) for source, target in pairs])
