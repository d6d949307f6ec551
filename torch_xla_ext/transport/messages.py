"""Point-to-point messages, over sockets that two ranks open when they first need them.

A message is a header and its bytes. The receiver answers with the message's number once a receive
has taken it, which ends the send. Gloo would connect every rank to every other beforehand.
"""

import collections
import concurrent.futures
import contextlib
import functools
import itertools
import socket
import struct
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import torch

from torch_xla_ext.bootstrap import addresses
from torch_xla_ext.errors import CollectiveMismatchError
from torch_xla_ext.transport import buffers
from torch_xla_ext.transport.transfer import Flight, FutureFlight
from torch_xla_ext.utils.futures import SerialExecutor, in_background

TAG_LIMIT = 2**30
_HEADER = struct.Struct("<QIIQ")  # The number, the tag, the dtype and the count of elements.
_RECEIPT = struct.Struct("<Q")
_DTYPES = sorted(
    {value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str
)


class _Message(NamedTuple):
    source: int
    data: torch.Tensor
    acknowledge: Callable[[], object]


class _Receive(NamedTuple):
    source: int | None
    room: torch.Tensor
    future: Future[_Message]

    def take(self, message: _Message) -> None:
        with contextlib.suppress(OSError):  # It is all here, whatever has become of its sender.
            message.acknowledge()
        self.future.set_result(message)


def _flight(future: Future[Any], peer: int | None, deliver: Callable[[Any], int | None]) -> Flight:
    flight = FutureFlight(future, deliver)
    # The user's callbacks may wait for further messages, so they must not hold up a socket.
    flight.on_end = lambda then: future.add_done_callback(lambda _: in_background(then))
    if peer is not None:
        flight.peers, flight.notices_departures = [peer], True
    return flight


def _read_into(sock: socket.socket, room: Any) -> Any:
    rest = memoryview(room)
    while rest:
        if not (count := sock.recv_into(rest)):
            raise ConnectionError("a peer closed its connection")
        rest = rest[count:]
    return room


def _read(sock: socket.socket, form: struct.Struct) -> tuple[int, ...]:
    return form.unpack(_read_into(sock, bytearray(form.size)))


def _write(outlet: Future[socket.socket], parts: Sequence[Any]) -> None:
    """If it fails, so does the reader of the receipts."""
    for part in parts:
        outlet.result().sendall(part)


class Messages:
    """Any thread may send and receive. Each socket has a thread that reads it."""

    def __init__(
        self,
        rank: int,
        ranks: Sequence[int],
        listener: socket.socket,
        endpoints: Sequence[tuple[str, int]],
        token: str,
    ) -> None:
        self._rank, self._ranks, self._listener = rank, ranks, listener
        self._endpoints, self._token = endpoints, token
        self._numbers = itertools.count()
        self._lock = threading.RLock()  # For all that follows.
        self._is_closed = self._is_accepting = False
        self._sockets: list[socket.socket] = []
        self._readers: list[Future[Any]] = []
        self._outlets: dict[int, Future[socket.socket]] = {}
        self._writers: dict[int, SerialExecutor] = {}
        self._lost: dict[int, OSError] = {}
        # By peer and number, the sends that await their receipts.
        self._sent: dict[int, dict[int, Future[None]]] = collections.defaultdict(dict)
        # By tag, the messages that await a receive, and the receives that await a message.
        self._arrived: dict[int, collections.deque[_Message]] = {}
        self._posted: dict[int, collections.deque[_Receive]] = {}

    def send(self, tensor: torch.Tensor, peer: int, tag: int) -> Flight:
        flat, number = buffers.flatten([tensor]), next(self._numbers)
        future: Future[None] = Future()
        if peer == self._rank:
            self._arrive(tag, _Message(peer, flat.clone(), lambda: None))
            future.set_result(None)
            return _flight(future, peer, lambda _: None)
        header = _HEADER.pack(number, tag, _DTYPES.index(flat.dtype), flat.numel())
        with self._lock:
            if peer in self._lost:
                future.set_exception(self._lost[peer])
            else:
                self._sent[peer][number] = future
                parts = header, buffers.raw(flat).numpy()
                if peer not in self._writers:
                    self._writers[peer] = SerialExecutor("xlax-messages")
                self._writers[peer].submit(functools.partial(_write, self._outlet(peer), parts))
        return _flight(future, peer, lambda _: None)

    def receive(self, tensor: torch.Tensor, peer: int | None, tag: int, call: object) -> Flight:
        def deliver(message: _Message) -> int:
            data = message.data
            if (data.dtype, data.numel()) != (tensor.dtype, tensor.numel()):
                sender, me = self._ranks[message.source], self._ranks[self._rank]
                raise CollectiveMismatchError(
                    f"{call} on rank {me} expected {tensor.numel()} elements of {tensor.dtype}, "
                    f"but rank {sender} sent {data.numel()} of {data.dtype}; receive into a tensor "
                    "like the one that is sent.",
                    [sender, me],
                )
            buffers.fill([tensor], data)
            return message.source

        receive = _Receive(peer, buffers.room_for([tensor]), Future())
        with self._lock:
            if not self._is_accepting:
                self._is_accepting = True
                self._readers.append(in_background(self._accept))
            if message := self._pop(self._arrived, tag, lambda it: peer in (None, it.source)):
                receive.take(message)
            elif peer is not None and peer in self._lost:
                receive.future.set_exception(self._lost[peer])
            else:
                self._posted.setdefault(tag, collections.deque()).append(receive)
                if peer not in (None, self._rank):
                    self._outlet(peer)  # It shows when the peer leaves.
        return _flight(receive.future, peer, deliver)

    def close(self) -> None:
        """What is unfinished fails."""
        with self._lock:
            self._is_closed, sockets = True, [self._listener, *self._sockets]
            for writer in self._writers.values():
                writer.close(wait=False)  # It may be waiting for a host that is cut off.
        for sock in sockets:
            with contextlib.suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._fail(None, ConnectionError("the group has been destroyed"))
        concurrent.futures.wait(self._readers, 1.0)  # None may wake while Python shuts down.
        for sock in sockets:
            sock.close()

    def _pop(self, queues: dict[int, Any], tag: int, matches: Callable[[Any], bool]) -> Any:
        with self._lock:
            for index, item in enumerate(queues.get(tag, ())):
                if matches(item):
                    del queues[tag][index]
                    if not queues[tag]:
                        del queues[tag]
                    return item
        return None

    def _posted_for(self, source: int, tag: int) -> _Receive | None:
        return self._pop(self._posted, tag, lambda it: it.source in (None, source))

    def _arrive(self, tag: int, message: _Message) -> None:
        with self._lock:
            if receive := self._posted_for(message.source, tag):
                receive.take(message)
            else:
                self._arrived.setdefault(tag, collections.deque()).append(message)

    def _fail(self, peer: int | None, error: OSError) -> None:
        """End what waits for this peer, or with None for any."""
        with self._lock:
            futures: list[Future[Any]] = []
            for each in list(self._sent) if peer is None else [peer]:
                self._lost[each] = error
                futures += self._sent.pop(each, {}).values()
            for tag in list(self._posted):
                while receive := self._pop(self._posted, tag, lambda it: peer in (None, it.source)):
                    futures.append(receive.future)
        for future in futures:
            future.set_exception(error)

    def _watch(self, sock: socket.socket, read: Callable[..., None], peer: int) -> None:
        with self._lock:
            if self._is_closed:
                sock.close()
                raise ConnectionError("the group has been destroyed")
            self._sockets.append(sock)
            self._readers.append(in_background(functools.partial(read, sock, peer)))

    def _outlet(self, peer: int) -> Future[socket.socket]:
        if peer not in self._outlets:
            self._outlets[peer] = in_background(functools.partial(self._dial, peer))
        return self._outlets[peer]

    def _dial(self, peer: int) -> socket.socket:
        try:
            sock = addresses.dial(self._endpoints[peer], self._token, self._rank)
        except OSError as error:
            self._fail(peer, error)
            raise
        self._watch(sock, self._read_receipts, peer)
        return sock

    def _read_receipts(self, sock: socket.socket, peer: int) -> None:
        try:
            while True:
                (number,) = _read(sock, _RECEIPT)
                with self._lock:
                    future = self._sent[peer].pop(number)
                future.set_result(None)
        except OSError as error:
            self._fail(peer, error)

    def _accept(self) -> None:
        for sock, peer in addresses.callers(self._listener, self._token):
            self._watch(sock, self._read_messages, peer)

    def _read_messages(self, sock: socket.socket, source: int) -> None:
        try:
            while True:
                self._read_message(sock, source)
        finally:
            sock.shutdown(socket.SHUT_RDWR)  # The sender then fails its sends.

    def _read_message(self, sock: socket.socket, source: int) -> None:
        number, tag, code, size = _read(sock, _HEADER)
        receive = self._posted_for(source, tag)
        # A wrong message is taken too, so that its sender does not hang.
        if receive and (receive.room.dtype, receive.room.numel()) == (_DTYPES[code], size):
            data = receive.room
        else:
            data = torch.empty(size, dtype=_DTYPES[code], device="cpu")
        try:
            _read_into(sock, buffers.raw(data).numpy())
        except OSError as error:
            if receive:
                receive.future.set_exception(error)
            raise
        message = _Message(source, data, functools.partial(sock.sendall, _RECEIPT.pack(number)))
        if receive:
            receive.take(message)
        else:
            self._arrive(tag, message)
