"""How the device's processes find each other, notice a departure, and leave."""

import contextlib
import datetime
import json
import os
import select
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import torch.distributed as dist
from jaxlib import _jax

from torch_xla_ext.bootstrap import addresses, handshake, stores
from torch_xla_ext.multicpu.layout import Layout

START_SECONDS = 600.0
_Address = tuple[str, int]
_listening = threading.Lock()  # Gloo's listener is told by being the only new one.


def _tcp_sockets() -> Iterator[socket.socket]:
    """A duplicate of each TCP socket of this process, valid until the next is asked for."""
    for name in os.listdir("/proc/self/fd"):
        try:
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            sock = socket.socket(fileno=os.dup(int(name)))
        except OSError:  # Closed since the listing.
            continue
        with sock:
            if sock.family != socket.AF_UNIX and sock.type == socket.SOCK_STREAM:
                yield sock


def _listening_addresses() -> set[_Address]:
    return {
        sock.getsockname()[:2]
        for sock in _tcp_sockets()
        if sock.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    }


class Cluster:
    """This process's place among the others.

    Rank 0 hosts jaxlib's key-value service, through which Gloo connects each group of devices on
    first use. Its client never calls `connect()`: a connected one aborts the process when a peer
    dies. Any thread may call `sever` and `has_left`; after start-up the rest belongs to the worker.

    Each core of a process is a member of its own. `siblings` collects those of this process.
    """

    def __init__(self, layout: Layout, siblings: list["Cluster"]) -> None:
        self._siblings, self._cores = siblings, layout.cores
        self.rank, self.process, self._size = layout.rank, layout.process, layout.processes
        self._deadline = time.monotonic() + START_SECONDS
        self._met: set[str] = set()
        self._watched: dict[int, socket.socket] = {}
        self.severed: str | None = None

        store = None
        if layout.one_host:
            host = addresses.LOOPBACK
            self._join_on_one_host(f"torch_xla_ext/multicpu/{layout.job}")
        else:
            timeout = datetime.timedelta(seconds=START_SECONDS)
            store = stores.master_store(layout.rank, timeout, one_host=False)
            host = self._join_across_hosts(store)

        self.host = host
        with _listening:
            # Nobody accepts on this socket. A connection to it is reset when this process leaves.
            self._presence = addresses.listen(host)
            before = _listening_addresses()
            self.collectives = _jax.make_gloo_tcp_collectives(self.client, hostname=host)
            gloo = sorted(_listening_addresses() - before)
        siblings.append(self)
        cards = self.exchange("process", [self.rank, self._presence.getsockname()[:2], gloo])
        self.ranks: list[int] = [rank for rank, _, _ in cards]  # That of each process.
        self._presences = [tuple(presence) for _, presence, _ in cards]
        self._gloo_listeners = {tuple(address) for _, _, gloo in cards for address in gloo}
        del store  # All have read it, and init_process_group may want its port.

    def _start_client(self, target: str) -> None:
        self.client = _jax.get_distributed_runtime_client(
            target, self.process, shutdown_on_destruction=False
        )

    def _join_on_one_host(self, name: str) -> None:
        """Meet at an abstract Unix socket, which needs no port and goes away with its process."""

        def is_served() -> bool:
            with socket.socket(socket.AF_UNIX) as probe:
                return probe.connect_ex("\0" + name) == 0

        if self.rank == 0:
            if is_served():
                raise RuntimeError(
                    f"Another MULTICPU job on this host is known as {name!r}; "
                    "give each job its own MASTER_PORT."
                )
            self._service = _jax.get_distributed_runtime_service(
                f"unix-abstract:{name}", self._size
            )
        while not is_served():
            self._check_deadline(0)
            time.sleep(0.01)
        self._start_client(f"unix-abstract:{name}")

    def _join_across_hosts(self, store: dist.Store) -> str:
        me, size = self.rank, self._size
        store = handshake.meet(dist.PrefixStore("multicpu", store), me, size, START_SECONDS)
        host = handshake.choose_address(store, me, size)
        if me == 0:
            with addresses.listen(host) as probe:
                port = probe.getsockname()[1]
            target = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            self._service = _jax.get_distributed_runtime_service(target, size)
            store.set("service", target)
        self._start_client(store.get("service").decode())
        return host

    def _check_deadline(self, rank: int) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError(
                f"Process {rank // self._cores} of {self._size // self._cores} did not start its "
                f"MULTICPU device within {START_SECONDS:.0f} s; every process of the job must use "
                "the device."
            )

    def _poll(self, key: str) -> str | None:
        try:
            return str(self.client.blocking_key_value_get(key, 200))
        except _jax.XlaRuntimeError as error:
            if "DEADLINE_EXCEEDED" in str(error):
                return None
            raise ConnectionError("process 0, which introduces the devices, has left") from error

    def exchange(self, name: str, card: Any) -> list[Any]:
        """At start-up: every process's JSON value, in the runtime's order."""
        self.client.key_value_set(f"multicpu/{name}/{self.rank}", json.dumps([self.process, card]))
        cards: dict[int, Any] = {}
        for rank in range(self._size):
            while (text := self._poll(f"multicpu/{name}/{rank}")) is None:
                self._check_deadline(rank)
            cards.update([json.loads(text)])
        return [cards[process] for process in range(self._size)]

    def host_process(self, peer: int) -> int:
        """The launcher's number for the process that holds this member."""
        return self.ranks[peer] // self._cores

    def has_left(self, peer: int, wait: float = 0) -> bool:
        """Whether that process has ended, or has severed its connections."""
        try:
            if peer not in self._watched:
                connection = socket.create_connection(self._presences[peer], timeout=1)
                self._watched[peer] = addresses.private(connection)
        except OSError as error:
            return isinstance(error, ConnectionError)
        poller = select.poll()
        poller.register(self._watched[peer], select.POLLIN)
        return bool(poller.poll(wait * 1000))

    def meet(self, name: str, processes: Sequence[int]) -> None:
        """Wait, the first time only, until these processes are all here.

        Gloo gives the members of a new group only 30 s to arrive.
        """
        if name in self._met or len(processes) < 2:
            return
        self.client.key_value_set(f"multicpu/meet/{name}/{self.process}", "here")
        for peer in processes:
            while self._poll(f"multicpu/meet/{name}/{peer}") is None:
                if self.severed:
                    raise ConnectionError(self.severed)
                if self.has_left(peer):
                    rank = self.host_process(peer)
                    raise ConnectionError(f"process {rank} left before it joined the collective")
        self._met.add(name)

    def sever(self, reason: str) -> None:
        """Shut the device's Gloo connections, and no others: collectives on them then fail.

        A stuck collective has no timeout, and only a dead process's neighbours notice it. Each
        process that fails severs in turn, so the failure reaches all of them. Nothing tells which
        core a socket belongs to, so the cores of a process fail together.
        """
        for core in self._siblings:
            core.severed = core.severed or reason
            core._presence.close()
        for sock in _tcp_sockets():
            with contextlib.suppress(OSError):  # Not connected.
                if {sock.getsockname()[:2], sock.getpeername()[:2]} & self._gloo_listeners:
                    sock.shutdown(socket.SHUT_RDWR)

    def leave(self, linger: float) -> None:
        """Process 0 stays up to `linger` seconds for peers that have yet to connect a group."""
        for core in self._siblings:
            core._presence.close()
        if self.rank != 0:
            return
        self.sever("process 0 is exiting")
        deadline = time.monotonic() + linger
        for peer in set(range(self._size)) - {self.process}:
            while time.monotonic() < deadline and not self.has_left(peer, wait=0.1):
                pass
