"""Small all-reduces between the hosts' Python threads, in log2(ranks) steps.

Ranks agree before every collective, so this is on the hot path. A Gloo all-reduce passes through
two more threads and takes several times as long, and its waits cannot be interrupted.
"""

import contextlib
import select
import socket
import struct
from collections.abc import Callable, Sequence

from torch_xla_ext.bootstrap import addresses

# Blocks until its argument, which waits for the given seconds, returns true.
Wait = Callable[[Callable[[float], bool]], None]

_LENGTH = struct.Struct("<I")
_MAX_MESSAGE_BYTES = 1 << 28


def steps(rank: int, size: int) -> list[tuple[int, str]]:
    """Recursive doubling, as (peer, action). Ranks past the last power of two use a proxy."""
    core = 1 << (size.bit_length() - 1)
    if rank >= core:
        return [(rank - core, "send"), (rank - core, "take")]
    swaps = [(rank ^ (1 << bit), "swap") for bit in range(core.bit_length() - 1)]
    if rank + core < size:
        return [(rank + core, "merge"), *swaps, (rank + core, "send")]
    return swaps


class _Link:
    def __init__(self, sock: socket.socket) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setblocking(False)
        self.sock = addresses.private(sock)
        self._poller = select.poll()
        self._inbox = b""
        self._outbox = b""

    def _size(self) -> int | None:
        """The length of the first message, once all of it is here."""
        if len(self._inbox) < _LENGTH.size:
            return None
        [size] = _LENGTH.unpack_from(self._inbox)
        if size > _MAX_MESSAGE_BYTES:
            raise ConnectionError(f"a peer announced a message of {size} bytes")
        return size if len(self._inbox) >= _LENGTH.size + size else None

    def _push(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._outbox = self._outbox[self.sock.send(self._outbox) :]

    def trade(self, message: bytes | None, expect: bool, wait: Wait) -> bytes:
        """Send and receive at once: two long messages would otherwise block each other."""
        if message is not None:
            self._outbox = _LENGTH.pack(len(message)) + message
            self._push()

        def awaited() -> int:
            missing = expect and self._size() is None
            return select.POLLIN * missing | select.POLLOUT * bool(self._outbox)

        def advance(seconds: float) -> bool:
            while events := awaited():
                self._poller.register(self.sock, events)
                if not (ready := self._poller.poll(seconds * 1000)):
                    return False
                if self._outbox:
                    self._push()
                if ready[0][1] & ~select.POLLOUT:
                    if not (data := self.sock.recv(1 << 16)):
                        raise ConnectionError("a peer closed its connection")
                    self._inbox += data
            return True

        wait(advance)
        if not expect:
            return b""
        end = _LENGTH.size + (self._size() or 0)
        received, self._inbox = self._inbox[_LENGTH.size : end], self._inbox[end:]
        return received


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
        self._links: dict[int, _Link] = {}
        self.messages_sent = 0
        peers = {peer for peer, _ in self._steps}
        for peer in sorted(peer for peer in peers if peer < rank):
            sock = socket.create_connection(endpoints[peer], timeout=seconds)
            sock.sendall(token.encode() + _LENGTH.pack(rank))
            self._links[peer] = _Link(sock)
        listener.settimeout(seconds)
        while len(self._links) < len(peers):
            sock, _ = listener.accept()
            sock.settimeout(seconds)
            hello = sock.recv(len(token) + _LENGTH.size, socket.MSG_WAITALL)
            if hello[: -_LENGTH.size] == token.encode():
                self._links[_LENGTH.unpack(hello[-_LENGTH.size :])[0]] = _Link(sock)
            else:
                sock.close()

    def combine(self, value: bytes, merge: Callable[[bytes, bytes], bytes], wait: Wait) -> bytes:
        """All ranks' values, merged. `merge` must be commutative and associative."""
        for peer, action in self._steps:
            sends = action in ("send", "swap")
            self.messages_sent += sends
            theirs = self._links[peer].trade(value if sends else None, action != "send", wait)
            if action == "take":
                value = theirs
            elif action != "send":
                value = merge(value, theirs)
        return value

    def close(self) -> None:
        for link in self._links.values():
            link.sock.close()
