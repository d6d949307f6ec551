"""The sockets over which a group's ranks agree, in log2(ranks) steps that csrc/guard runs.

Ranks agree before every collective, so this is on the hot path. A Gloo all-reduce passes through
two more threads and takes several times as long, and its waits cannot be interrupted.
"""

import contextlib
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
        todo = steps(rank, len(endpoints))
        peers = {peer for peer, _ in todo}
        self._sockets = sockets = {
            peer: addresses.dial(endpoints[peer], token, rank, seconds)
            for peer in sorted(peers)
            if peer < rank
        }
        with contextlib.closing(addresses.callers(listener, token, seconds)) as callers:
            while len(sockets) < len(peers):
                sock, peer = next(callers)
                sockets[peer] = sock
        for sock in sockets.values():
            sock.setblocking(False)
        self.agreement = _native.Agreement(
            rank, len(endpoints), [(sockets[peer].fileno(), action) for peer, action in todo]
        )

    def finish(self, wait: Wait) -> bytes:
        """The result of the exchange that has begun."""
        wait(self.agreement.advance)
        return self.agreement.result()

    def close(self) -> None:
        self.agreement.release()
        for sock in self._sockets.values():
            sock.close()
