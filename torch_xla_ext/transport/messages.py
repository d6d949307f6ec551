"""Point-to-point messages, over Gloo.

Gloo aborts the process on a message that is too long and accepts one that is too short. So a
header with the dtype and the size goes first, on the caller's tag. The data follows on a tag of its
own, which keeps several messages with one tag in order.

Gloo waits only by blocking, and messages to a peer may be received in any order. So the receiver
sends a receipt, and one thread reads all receipts from a peer.
"""

import contextlib
import functools
import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import torch

from torch_xla_ext._compat import c10d
from torch_xla_ext.errors import CollectiveMismatchError
from torch_xla_ext.transport import buffers
from torch_xla_ext.transport.transfer import Flight, FutureFlight
from torch_xla_ext.utils.futures import Lanes, in_background

TAG_LIMIT = 2**30
_RECEIPT_TAG = 2**31 - 2
_DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)


def _flight(future: Future[Any], peer: int | None, deliver: Callable[[Any], int | None]) -> Flight:
    flight = FutureFlight(future, deliver)
    # The user's callbacks may wait for further messages, so they must not hold up a lane.
    flight.on_end = lambda then: future.add_done_callback(lambda _: in_background(then))
    if peer is not None:
        flight.peers, flight.notices_departures = [peer], True
    return flight


class Messages:
    """Any thread may send and receive."""

    def __init__(self, gloo: Any, ranks: Sequence[int]) -> None:
        self._gloo, self._ranks = gloo, ranks
        self._numbers = itertools.count()
        self._lanes = Lanes("xlax-messages")
        # Receives must join a lane in the order in which Gloo has them.
        self._lock = threading.Lock()
        # For each peer and data tag, a send's future and its parts, which Gloo needs kept alive.
        self._sent: dict[int, dict[int, tuple[Future[None], list[Any]]]] = defaultdict(dict)
        self.unfinished: set[Future[Any]] = set()
        # Gloo has no connection from a rank to itself. Its n-th send meets its n-th receive.
        self._own: dict[tuple[int, int], Future[torch.Tensor]] = {}
        self._own_numbers: dict[tuple[str, int], Iterator[int]] = defaultdict(itertools.count)

    def _track(self, future: "Future[Any]") -> "Future[Any]":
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
        data_tag = TAG_LIMIT + next(self._numbers) % (_RECEIPT_TAG - TAG_LIMIT)
        header = torch.tensor([_DTYPES.index(flat.dtype), flat.numel(), data_tag], device="cpu")
        future: Future[None] = Future()
        with self._lock:
            works = [self._gloo.send([header], peer, tag)]
            if flat.numel():
                works.append(self._gloo.send([buffers.raw(flat)], peer, data_tag))
            self._sent[peer][data_tag] = future, works
        self._lanes.submit(peer, functools.partial(self._read_receipt, peer))
        return _flight(self._track(future), peer, lambda _: None)

    def _read_receipt(self, peer: int) -> None:
        """End one send to this peer: the next that it received, or any if the link has failed."""
        receipt = torch.empty(1, dtype=torch.int64, device="cpu")
        try:
            self._gloo.recv([receipt], peer, _RECEIPT_TAG).wait()
        except RuntimeError as error:
            self._sent[peer].popitem()[1][0].set_exception(error)
            return
        with self._lock:
            future, works = self._sent[peer].pop(int(receipt))
        with contextlib.suppress(RuntimeError):  # The peer has it all, and may have left since.
            for work in works:
                work.wait()
        future.set_result(None)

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

        def take() -> tuple[int, torch.Tensor]:
            work.wait()
            source = c10d.source_of(work) if peer is None else peer
            code, size, data_tag = header.tolist()
            # A wrong message is taken too, so that its sender does not hang.
            fits = (_DTYPES[code], size) == (room.dtype, room.numel())
            data = room if fits else room.new_empty(size, dtype=_DTYPES[code])
            if size:
                self._gloo.recv([buffers.raw(data)], source, data_tag).wait()
            self._gloo.send([header[2:].clone()], source, _RECEIPT_TAG).wait()
            return source, data

        with self._lock:
            if peer is None:
                work = self._gloo.recv_anysource([header], tag)
            else:
                work = self._gloo.recv([header], peer, tag)
            return self._track(self._lanes.submit((peer, tag), take))
