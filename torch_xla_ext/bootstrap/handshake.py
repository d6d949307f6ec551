"""The first meeting of a set of ranks, through a store that may hold keys from earlier meetings."""

import json
import secrets
import time
from typing import Any

import torch.distributed as dist

from torch_xla_ext.bootstrap import addresses

_POLL_SECONDS = 0.005


class AbsentError(TimeoutError):
    def __init__(self, ranks: list[int]) -> None:
        super().__init__(f"ranks {ranks} did not arrive")
        self.ranks = ranks


def _get(store: dist.Store, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wait for all ranks, and return a part of the store that nobody has used before.

    Keys outlive a destroyed group and a torchrun restart. So each rank calls out a fresh nonce, and
    rank 0 answers under that nonce with a fresh prefix: no old key can pass for a new one.
    """
    deadline = time.monotonic() + timeout
    nonce = secrets.token_hex(8)
    pause = _POLL_SECONDS

    def keep_waiting(absent: list[int]) -> None:
        nonlocal pause
        if time.monotonic() > deadline:
            raise AbsentError(absent)
        time.sleep(pause)
        pause = min(pause * 1.1, 0.2)

    if rank == 0:
        absent = list(range(1, size))
        while absent:
            for peer in absent:
                if theirs := _get(store, f"call/{peer}"):
                    store.set(f"answer/{theirs}", nonce)
            if absent := [peer for peer in absent if not store.check([f"{nonce}/here/{peer}"])]:
                store.set(f"{nonce}/absent", json.dumps(absent))
                keep_waiting(absent)
        store.set(f"{nonce}/absent", "[]")
        return dist.PrefixStore(nonce, store)

    store.set(f"call/{rank}", nonce)
    while (prefix := _get(store, f"answer/{nonce}")) is None:
        keep_waiting([0])
    store.set(f"{prefix}/here/{rank}", "")
    while absent := json.loads(_get(store, f"{prefix}/absent") or "[0]"):
        keep_waiting(absent)
    return dist.PrefixStore(prefix, store)


def exchange(store: dist.Store, name: str, rank: int, size: int, value: Any) -> list[Any]:
    """Every rank's JSON value, in rank order, through a store that `meet` returned."""
    store.set(f"{name}/{rank}", json.dumps(value))
    texts = store.multi_get([f"{name}/{r}" for r in range(size)])  # type: ignore[attr-defined]
    return [json.loads(text) for text in texts]


def choose_address(store: dist.Store, rank: int, size: int) -> str:
    """The address that this rank listens on: loopback, unless the ranks span hosts."""
    if len(set(exchange(store, "host", rank, size, addresses.host_identity()))) == 1:
        return addresses.LOOPBACK
    # The master's own name often resolves to loopback, so it asks for the route to the others.
    guesses = exchange(store, "address", rank, size, addresses.outward_address())
    address = addresses.outward_address(
        guess for guess in guesses if not addresses.is_loopback(guess)
    )
    if addresses.is_loopback(address):
        raise RuntimeError(
            f"The job spans hosts, but rank {rank} found only the loopback address {address}; "
            "set GLOO_SOCKET_IFNAME to the interface that joins the hosts."
        )
    return address
