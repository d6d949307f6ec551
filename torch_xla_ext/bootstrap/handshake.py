"""The first meeting of a set of ranks, through a store that may hold keys from earlier meetings."""

import json
import secrets
import time
import zlib
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from torch_xla_ext.bootstrap import addresses

_POLL_SECONDS = 0.005
_ANSWER_SECONDS = 10.0  # How long rank 0 gets to say who is absent.


class AbsentError(TimeoutError):
    def __init__(self, ranks: list[int]) -> None:
        super().__init__(f"ranks {ranks} did not arrive")
        self.ranks = ranks


def _get(store: dist.Store, key: str) -> str | None:
    return store.get(key).decode() if store.check([key]) else None


def _pauses() -> Iterator[None]:
    """For a loop that polls. A store's own waits cannot be interrupted."""
    pause = _POLL_SECONDS
    while True:
        yield
        time.sleep(pause)
        pause = min(pause * 1.1, 0.2)


def _lead(store: dist.Store, size: int, deadline: float) -> str:
    store.set("meeting", name := secrets.token_hex(8))
    for _ in _pauses():
        if store.add(f"{name}/count", 0) == size - 1:
            absent = []
            break
        if time.monotonic() > deadline or store.check([f"{name}/give up"]):
            absent = [rank for rank in range(1, size) if not store.check([f"{name}/here/{rank}"])]
            break
    store.set(f"{name}/absent", json.dumps(absent))
    if absent:
        raise AbsentError(absent)
    return name


def _follow(store: dist.Store, rank: int, deadline: float) -> str:
    seen = joined = None
    has_given_up = False
    for _ in _pauses():
        if joined and (outcome := _get(store, f"{joined}/absent")):
            if absent := json.loads(outcome):
                raise AbsentError(absent)
            break
        if (name := _get(store, "meeting")) != seen:
            # A meeting that has ended without this rank is an earlier one.
            seen, joined = name, None if store.check([f"{name}/absent"]) else name
            if joined and store.add(f"{joined}/here/{rank}", 1) == 1:
                store.add(f"{joined}/count", 1)
        if time.monotonic() > deadline:
            if has_given_up or not joined:
                raise AbsentError([0])
            store.set(f"{joined}/give up", "")  # Rank 0 then says who is absent.
            has_given_up, deadline = True, time.monotonic() + _ANSWER_SECONDS
    assert joined
    return joined


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wait for all ranks, and return a part of the store that nobody has used before.

    Keys outlive a destroyed group and a torchrun restart. So rank 0 gives each meeting a fresh
    name, and only it ends one. Unless a rank is absent, each uses a few keys, whatever the size.
    """
    deadline = time.monotonic() + timeout
    name = _follow(store, rank, deadline) if rank else _lead(store, size, deadline)
    return dist.PrefixStore(name, store)


def exchange(store: dist.Store, name: str, rank: int, size: int, value: Any) -> list[Any]:
    """Every rank's JSON value, in rank order, through a store that `meet` returned.

    Every rank fetches all values, so rank 0 packs them, which makes them many times smaller.
    """
    store.set(f"{name}/{rank}", json.dumps(value))
    if rank == 0:
        texts = store.multi_get([f"{name}/{r}" for r in range(size)])  # type: ignore[attr-defined]
        store.set(name, zlib.compress(b"[%b]" % b",".join(texts)))  # type: ignore[arg-type]
    return json.loads(zlib.decompress(store.get(name)))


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
