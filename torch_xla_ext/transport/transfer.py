"""What a transport is asked to do, and what it gives back."""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.hlo.lowering import BROADCAST, Lowering
from torch_xla_ext.utils.futures import arrives

Tensors = Sequence[torch.Tensor]


_shape = operator.attrgetter("shape")


def shapes(tensors: Tensors) -> tuple[tuple[int, ...], ...]:
    return tuple(map(tuple, map(_shape, tensors)))


class Transfer(NamedTuple):
    """One rank's part in a call on real tensors of one dtype.

    `sources`, laid end to end, are cut into slots of the sizes in `send`: one slot for each rank
    if the lowering scatters, and else just one. What arrives, in slots of the sizes in `receive`,
    fills `targets` end to end. Sizes count elements.
    """

    sources: Tensors
    targets: Tensors
    send: tuple[int, ...]
    receive: tuple[int, ...]
    reduce_op: str | None = None
    # The rank that sends in a broadcast or scatter, the only one to receive in other collectives,
    # or the other end of a message.
    root: int | None = None
    keep: bool = True  # If false, this rank drops its result, and `targets` only give the shapes.
    tag: int = 0
    # How to run it on each route. Its row in the table of ops fills these in.
    lowering: Lowering | None = None
    on_host: Any = None

    @property
    def on_xla(self) -> bool:
        return xla.holds(self.sources[0])

    @property
    def is_symmetric(self) -> bool:
        """Whether the root traces the same as the others. Only it has a gather's list, say."""
        return self.root is None or self.lowering is BROADCAST

    @property
    def form(self) -> int:
        """A hash of the tensors' shapes."""
        return hash((shapes(self.sources), shapes(self.targets)))


@dataclasses.dataclass(slots=True)
class Plan:
    """How the ranks have agreed to run a transfer. A repeated call gets the same plan."""

    width: int  # The largest slot on any rank.
    even: bool  # Whether all slots have that size. Otherwise they are padded to it.
    alike: bool | None  # Whether all ranks' tensors have the same shapes. None if nobody asked.
    fused: bool
    message: object = None  # If the call is one, the call as errors show it.
    programs: Any = None  # The device route keeps here what it wrote at the first call.


class Flight:
    """A transfer that has started. This base class stands for one that is already over."""

    # The ranks of the group that it depends on. None means all.
    peers: Sequence[int] | None = None
    # Whether it fails by itself when it loses a peer that it still needs, as Gloo's transfers do.
    notices_departures = False
    # Set if it ends with nobody waiting, and may then be finished on any thread: takes a callback.
    on_end: Callable[[Callable[[], None]], None] | None = None

    def wait(self, seconds: float) -> bool:
        """Whether it has ended, well or not, within this time."""
        return True

    def finish(self) -> int | None:
        """Once it has ended: raise its error, or fill the targets. A receive gives the sender."""
        return None

    def abort(self, error: CollectiveError) -> None:
        """The group has failed, so stop waiting for the peers."""


OVER = Flight()


class FutureFlight(Flight):
    """Ends with a future, whose result goes to `deliver`."""

    def __init__(self, future: Future[Any], deliver: Callable[[Any], Any] = lambda _: None) -> None:
        self.future, self._deliver = future, deliver

    def wait(self, seconds: float) -> bool:
        return arrives(self.future, seconds)

    def finish(self) -> Any:
        return self._deliver(self.future.result())


class Local:
    """In a group of one, every collective is a copy."""

    def start(self, transfer: Transfer, plan: Plan) -> Flight:
        if transfer.sources is not transfer.targets:
            pairs = zip(transfer.sources, transfer.targets, strict=True)
            store(transfer.targets, [x.detach().reshape(target.shape) for x, target in pairs])
        return OVER


def store(targets: Tensors, values: Tensors) -> None:
    """Copy values into their targets, through views, unseen by autograd."""
    with autograd.below_autograd():
        for target, value in zip(targets, values, strict=True):
            if target.numel():
                target.copy_(value)
