"""Sockets and addresses for the ranks of a job. Everything binds loopback on a single host."""

import contextlib
import fcntl
import hmac
import ipaddress
import math
import os
import selectors
import socket
import struct
import time
import weakref
from collections.abc import Generator, Iterable
from typing import Any, cast

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915
_RANK = struct.Struct("<I")
_GREETING_SECONDS = 60.0  # After this, a client that has shown no token is dropped.

_private: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def _close_private_sockets() -> None:
    for sock in list(_private):
        sock.close()


os.register_at_fork(after_in_child=_close_private_sockets)


def private(sock: socket.socket) -> socket.socket:
    """Keep a socket from forked children: a DataLoader worker would hide its parent's death."""
    _private.add(sock)
    return sock


def listen(host: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    return private(socket.create_server((host, port), family=family, backlog=socket.SOMAXCONN))


def dial(
    endpoint: tuple[str, int], token: str, rank: int, seconds: float | None = None
) -> socket.socket:
    """Connect to a listener that `callers` serves."""
    sock = private(socket.create_connection(endpoint, seconds))
    sock.settimeout(None)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sock.sendall(token.encode() + _RANK.pack(rank))
    return sock


def callers(
    listener: socket.socket, token: str, seconds: float = math.inf
) -> Generator[tuple[socket.socket, int], None, None]:
    """Each connection that shows the token, with its rank. A client that is idle holds up no other.

    Raises TimeoutError after `seconds`, and OSError once the listener is shut down.
    """
    deadline, size = time.monotonic() + seconds, len(token) + _RANK.size
    greetings: dict[Any, tuple[float, bytearray]] = {}
    listener.setblocking(False)
    with selectors.PollSelector() as selector:

        def forget(sock: Any) -> Any:
            selector.unregister(sock)
            del greetings[sock]
            return sock

        selector.register(listener, selectors.EVENT_READ)
        try:
            while (now := time.monotonic()) < deadline:
                for sock in [sock for sock, (end, _) in greetings.items() if end < now]:
                    forget(sock).close()
                for key, _ in selector.select(min(deadline - now, _GREETING_SECONDS)):
                    sock = cast(socket.socket, key.fileobj)
                    if sock is listener:
                        with contextlib.suppress(BlockingIOError, ConnectionError):
                            sock = private(listener.accept()[0])
                            greetings[sock] = time.monotonic() + _GREETING_SECONDS, bytearray()
                            selector.register(sock, selectors.EVENT_READ)
                        continue
                    greeting, more = greetings[sock][1], b""
                    with contextlib.suppress(OSError):
                        greeting += (more := sock.recv(size - len(greeting)))
                    if more and len(greeting) < size:
                        continue
                    if more and hmac.compare_digest(greeting[: -_RANK.size], token.encode()):
                        sock.settimeout(None)
                        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        yield forget(sock), _RANK.unpack(greeting[-_RANK.size :])[0]
                    else:
                        forget(sock).close()
        finally:
            for sock in greetings:
                sock.close()
    raise TimeoutError(f"a rank did not connect within {seconds:g} s")


def host_identity() -> str:
    """Equal for exactly those processes that share a loopback interface."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{boot.read().strip()}/{os.stat('/proc/self/ns/net').st_ino}"


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _interface_address(name: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            reply = fcntl.ioctl(probe, _SIOCGIFADDR, struct.pack("256s", name.encode()))
        except OSError as error:
            known = ", ".join(name for _, name in socket.if_nameindex())
            raise ValueError(
                f"GLOO_SOCKET_IFNAME names {name!r}, which has no IPv4 address; use one of {known}."
            ) from error
    return socket.inet_ntoa(reply[20:24])


def outward_address(peers: Iterable[str] = ()) -> str:
    """This host's address as other hosts see it, or loopback if nothing tells.

    GLOO_SOCKET_IFNAME decides if it is set. Otherwise this is the local end of the route to
    MASTER_ADDR or to one of `peers`, and last the address of the host's name.
    """
    if names := os.environ.get("GLOO_SOCKET_IFNAME"):
        return _interface_address(names.split(",")[0])
    for target in filter(None, [os.environ.get("MASTER_ADDR"), *peers, socket.gethostname()]):
        with contextlib.suppress(OSError):
            family, kind, _, _, where = socket.getaddrinfo(target, 1, type=socket.SOCK_DGRAM)[0]
            with socket.socket(family, kind) as probe:
                probe.connect(where)  # Picks a route and sends nothing.
                if not is_loopback(address := probe.getsockname()[0]):
                    return str(address)
    return LOOPBACK
