"""Addresses and stores for the ranks of a job. Everything binds loopback on a single host."""

import contextlib
import datetime
import errno
import fcntl
import ipaddress
import os
import socket
import struct
import weakref
from collections.abc import Iterable

import torch.distributed as dist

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


def serve_store(port: int, timeout: datetime.timedelta, *, one_host: bool) -> dist.TCPStore:
    """Host a TCPStore, or join the one that is already on that port. Port 0 picks a free one."""
    descriptor = None
    try:
        with listen(LOOPBACK if one_host else "0.0.0.0", port) as listener:
            port = listener.getsockname()[1]
            if one_host:  # Left to itself, the store listens on every interface.
                descriptor = listener.detach()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return dist.TCPStore(LOOPBACK, port, timeout=timeout)
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def master_store(rank: int, timeout: datetime.timedelta, *, one_host: bool) -> dist.TCPStore:
    """The store at MASTER_ADDR and MASTER_PORT, which torchrun or else rank 0 hosts."""
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ValueError(
            f"The ranks cannot find each other without {' and '.join(missing)}; "
            "set both variables, or launch with torchrun."
        )
    port = int(os.environ["MASTER_PORT"])
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return serve_store(port, timeout, one_host=one_host)
    return dist.TCPStore(LOOPBACK if one_host else os.environ["MASTER_ADDR"], port, timeout=timeout)


def launched_on_one_host(world_size: int) -> bool:
    """Whether the launcher's variables show that all ranks are on this host."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"]) >= world_size
    master = os.environ.get("MASTER_ADDR", "localhost")
    return world_size == 1 or master in ("localhost", "::1") or master.startswith("127.")
