"""Point-to-point messages, over Gloo.

Gloo aborts the process on a message that is too long and accepts one that is too short. So a
header with the dtype and the size goes first, on the caller's tag. The data follows on a tag of its
own, which keeps several messages with one tag in order.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from torch_xla_ext._compat import c10d
from torch_xla_ext.errors import CollectiveMismatchError
from torch_xla_ext.transport import buffers
from torch_xla_ext.transport.transfer import Flight, FutureFlight
from torch_xla_ext.utils.futures import in_background

TAG_LIMIT = 2**30
_DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)


def _flight(future: Future[Any], peer: int | None, deliver: Callable[[Any], int | None]) -> Flight:
    flight = FutureFlight(future, deliver)
    flight.background = future
    if peer is not None:
        flight.peers, flight.notices_departures = [peer], True
    return flight


class Messages:
    """Any thread may send and receive. Each message has a thread: Gloo only waits by blocking."""

    def __init__(self, gloo: Any, ranks: Sequence[int]) -> None:
        self._gloo, self._ranks = gloo, ranks
        self._numbers = itertools.count()
        self.unfinished: set[Future[Any]] = set()
        # Gloo has no connection from a rank to itself. Its n-th send meets its n-th receive.
        self._own: dict[tuple[int, int], Future[torch.Tensor]] = {}
        self._own_numbers: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)

    def _track(self, task: Callable[[], Any]) -> "Future[Any]":
        future = in_background(task)
        self.unfinished.add(future)
        future.add_done_callback(self.unfinished.discard)
        return future

    def _own_slot(self, side: str, tag: int) -> "Future[torch.Tensor]":
        key = tag, next(self._own_numbers[side, tag])
        return self._own.pop(key, None) or self._own.setdefault(key, Future())

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Flight:
        flat = buffers.flatten([tensor])
        if peer == self._gloo.rank():
            slot = self._own_slot("send", tag)
            slot.set_result(flat.clone())
            return _flight(slot, peer, lambda _: None)
        data_tag = TAG_LIMIT + next(self._numbers) % (TAG_LIMIT - 1)
        header = torch.tensor([_DTYPES.index(flat.dtype), flat.numel(), data_tag], device="cpu")
        works = [self._gloo.send([header], peer, tag)]
        if flat.numel():
            works.append(self._gloo.send([buffers.raw(flat)], peer, data_tag))
        return _flight(self._track(lambda: [work.wait() for work in works]), peer, lambda _: None)

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int, call: object) -> Flight:
        def deliver(message: tuple[int, torch.Tensor]) -> int:
            source, data = message
            if (data.dtype, data.numel()) != (tensor.dtype, tensor.numel()):
                sender, me = self._ranks[source], self._ranks[self._gloo.rank()]
                raise CollectiveMismatchError(
                    f"{call} on rank {me} expected {tensor.numel()} elements of {tensor.dtype}, "
                    f"but rank {sender} sent {data.numel()} of {data.dtype}; receive into a tensor "
                    "like the one that is sent.",
                    [sender, me],
                )
            buffers.fill([tensor], data)
            return source

        return _flight(self._receive(tensor, peer, tag), peer, deliver)

    def _receive(
        self, tensor: torch.Tensor, peer: int | None, tag: int
    ) -> "Future[tuple[int, torch.Tensor]]":
        """A future of the sender and of the flat data, which may not fit the tensor."""
        if peer == self._gloo.rank():
            slot = self._own_slot("receive", tag)
            return in_background(lambda: (peer, slot.result()))
        header = torch.empty(3, dtype=torch.int64, device="cpu")
        room = buffers.room_for([tensor])
        if peer is None:
            work = self._gloo.recv_anysource([header], tag)
        else:
            work = self._gloo.recv([header], peer, tag)

        def take() -> tuple[int, torch.Tensor]:
            work.wait()
            source = c10d.source_of(work) if peer is None else peer
            code, size, data_tag = header.tolist()
            # A wrong message is taken too, so that its sender does not hang.
            fits = (_DTYPES[code], size) == (room.dtype, room.numel())
            data = room if fits else room.new_empty(size, dtype=_DTYPES[code])
            if size:
                self._gloo.recv([buffers.raw(data)], source, data_tag).wait()
            return source, data

        return self._track(take)
