"""Carries word of each launched collective between every two processes of a strict device."""

import collections
import contextlib
import itertools
import json
import secrets
import select
import socket
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torch_xla_ext.bootstrap import addresses
from torch_xla_ext.multicpu.cluster import START_SECONDS, Cluster


class Notice(NamedTuple):
    """One process's side of a collective. The two sides must be equal."""

    opcode: str
    program: str  # A digest, or "" if the program may differ between them.
    barrier: int  # The place of its groups among the program's, or -1 if the two only both wait.


def _connect_all(cluster: Cluster) -> dict[int, socket.socket]:
    """Each process dials those before it, and shows the token that they gave out."""
    me, size, token = cluster.process, len(cluster.ranks), secrets.token_hex(16)
    with addresses.listen(cluster.host) as listener:
        cards = cluster.exchange("notices", [listener.getsockname()[:2], token])
        sockets = {
            peer: addresses.dial(tuple(address), theirs, me)
            for peer, (address, theirs) in enumerate(cards[:me])
        }
        callers = addresses.callers(listener, token, START_SECONDS)
        sockets |= {peer: sock for sock, peer in itertools.islice(callers, size - me - 1)}
    return sockets


class Notices:
    """Pairs the n-th notice that this process sent to a peer with the n-th that came from it."""

    def __init__(self, cluster: Cluster) -> None:
        self._sockets = _connect_all(cluster)
        self._sent = {peer: collections.deque[Notice]() for peer in self._sockets}
        self._received = {peer: bytearray() for peer in self._sockets}
        self._gone: set[int] = set()

    def send(self, notices: Mapping[int, Sequence[Notice]]) -> None:
        for peer, own in notices.items():
            self._sent[peer] += own
            with contextlib.suppress(ConnectionError):  # The collective itself will report that.
                self._sockets[peer].sendall("".join(f"{json.dumps(n)}\n" for n in own).encode())

    def _receive(self, peer: int) -> None:
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while data := self._sockets[peer].recv(1 << 16, socket.MSG_DONTWAIT):
                    self._received[peer] += data
            self._gone.add(peer)

    def pairs(self) -> Iterator[tuple[int, Notice, Notice]]:
        """Each new pair, without waiting: the peer, this side, and its side."""
        for peer in self.awaited():
            self._receive(peer)
            sent, received = self._sent[peer], self._received[peer]
            while sent and (end := received.find(b"\n") + 1):
                theirs = Notice(*json.loads(received[:end]))
                del received[:end]
                yield peer, sent.popleft(), theirs

    def awaited(self) -> list[int]:
        """The peers that have yet to answer a notice."""
        return [peer for peer, sent in self._sent.items() if sent]

    def wait(self, peers: Sequence[int], seconds: float) -> bool:
        """Wait for word from any of them. False if one has left."""
        poller = select.poll()
        for peer in peers:
            poller.register(self._sockets[peer], select.POLLIN)
        poller.poll(seconds * 1000)
        return self._gone.isdisjoint(peers)
