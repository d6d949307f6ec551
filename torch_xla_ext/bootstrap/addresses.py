"""Sockets and addresses for the ranks of a job. Everything binds loopback on a single host."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import struct
import weakref
from collections.abc import Iterable

LOOPBACK = "127.0.0.1"
_SIOCGIFADDR = 0x8915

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
