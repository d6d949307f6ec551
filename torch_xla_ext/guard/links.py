"""Small all-reduces between the hosts' Python threads, in log2(ranks) steps.

Ranks agree before every collective, so this is on the hot path. A Gloo all-reduce passes through
two more threads and takes several times as long, and its waits cannot be interrupted.
"""

import contextlib
import functools
import socket
from collections.abc import Callable, Sequence

from torch_xla_ext.bootstrap import addresses
from torch_xla_ext.guard import _native

# Blocks until its argument, which waits for the given seconds, returns true.
Wait = Callable[[Callable[[float], bool]], None]


def steps(rank: int, size: int) -> list[tuple[int, str]]:
    """Recursive doubling, as (peer, action). Ranks past the last power of two use a proxy."""
    core = 1 << (size.bit_length() - 1)
    if rank >= core:
        return [(rank - core, "send"), (rank - core, "take")]
    swaps = [(rank ^ (1 << bit), "swap") for bit in range(core.bit_length() - 1)]
    if rank + core < size:
        return [(rank + core, "merge"), *swaps, (rank + core, "send")]
    return swaps


class Links:
    """This rank's connections for one group. One thread at a time may use them."""

    def __init__(
        self,
        rank: int,
        listener: socket.socket,
        endpoints: Sequence[tuple[str, int]],
        token: str,
        seconds: float,
    ) -> None:
        self._steps = steps(rank, len(endpoints))
        self._links: dict[int, _native.Link] = {}
        self._sockets: list[socket.socket] = []
        peers = {peer for peer, _ in self._steps}
        for peer in sorted(peer for peer in peers if peer < rank):
            self._add(peer, addresses.dial(endpoints[peer], token, rank, seconds))
        with contextlib.closing(addresses.callers(listener, token, seconds)) as callers:
            while len(self._links) < len(peers):
                sock, peer = next(callers)
                self._add(peer, sock)

    def _add(self, peer: int, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sockets.append(sock)
        self._links[peer] = _native.Link(sock.fileno())

    def combine(self, value: bytes, merge: Callable[[bytes, bytes], bytes], wait: Wait) -> bytes:
        """All ranks' values, each merged once, in an order that differs by rank."""
        for peer, action in self._steps:
            link = self._links[peer]
            if action in ("send", "swap"):
                link.post(value)
            wait(functools.partial(link.advance, action != "send"))
            if action == "take":
                value = link.take()
            elif action != "send":
                value = merge(value, link.take())
        return value

    def close(self) -> None:
        for link in self._links.values():
            link.release()
        for sock in self._sockets:
            sock.close()
