"""Saves, repeats and replaces the state of the random generators from which an order comes."""

import base64
import contextlib
import json
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils.data import get_worker_info

from torch_xla_ext.data import digests

T = TypeVar("T")
# By a generator's name, its state as JSON. Unlike a pickle, that is safe to load.
Record = dict[str, str]

_GLOBAL = {"torch": torch.default_generator, "random": random, "numpy": np.random}
# Besides torch's. A subclass may have no state, as SystemRandom has none.
KINDS = random.Random, np.random.RandomState, np.random.Generator
# Held while the global generators are replaced or recorded, and while a thread may draw from them.
_lock = threading.RLock()
# A read that takes longer may be waiting for the training loop, so the loop stops waiting for it.
_PATIENCE_SECONDS = 10.0


@contextlib.contextmanager
def turn() -> Iterator[None]:
    # A worker has no other thread, and may have been forked while one held the lock.
    is_held = get_worker_info() is None and _lock.acquire(timeout=_PATIENCE_SECONDS)
    try:
        yield
    finally:
        if is_held:
            _lock.release()


def each_within(context: Callable[[], Any], items: Iterator[T]) -> Iterator[T]:
    while True:
        with context():
            if (item := next(items, None)) is None:
                return
        yield item


def draw_seed(generator: torch.Generator | None) -> int:
    """The draw with which a DataLoader begins an epoch."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def seed_all(seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves the XLA device alone."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def start_worker_alike(worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
    if worker_init_fn:
        worker_init_fn(worker)
        seed_all(getattr(get_worker_info(), "seed", 0))  # It may have seeded by rank.


def _get_state(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return base64.b64encode(generator.get_state().numpy().tobytes()).decode()
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state(False)


def _set_state(generator: Any, state: Any) -> None:
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def save(generators: dict[str, Any] = _GLOBAL) -> Record:
    encoder = json.JSONEncoder(default=np.ndarray.tolist, separators=(",", ":"))
    return {name: encoder.encode(_get_state(each)) for name, each in generators.items()}


def restore(generators: dict[str, Any], record: Record) -> None:
    for name in generators.keys() & record.keys():
        _set_state(generators[name], json.loads(record[name]))


class Generators:
    """A second state for the global generators. Only the training loop's thread may use it."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._states: list[Any] = []

    def _swap(self) -> None:
        states, self._states = self._states, [*map(_get_state, _GLOBAL.values())]
        for generator, state in zip(_GLOBAL.values(), states, strict=False):
            _set_state(generator, state)
        if not states:
            seed_all(self._seed)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with turn():
            self._swap()
            try:
                yield
            finally:
                self._swap()


class Draws:
    """One epoch's draws on this rank, from the global generators and the loader's `private` ones.

    The epoch opens with the global generators as they are, as a DataLoader's does. With a `seed`,
    or a record to `repeat`, it gets a state of its own, and leaves theirs alone.
    """

    def __init__(self, private: dict[str, Any], seed: int | None, repeat: Record | None) -> None:
        self._private, self._seed, self._repeat = private, seed, repeat
        self.record: Record = {}

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """For the epoch's first draws. It records the generators that they come from."""
        is_own = self._seed is not None or self._repeat is not None
        with Generators(self._seed or 0).in_use() if is_own else turn():
            restore(_GLOBAL | self._private, self._repeat or {})
            before, self.record = save(), save(self._private)
            yield
            self.record |= dict(sorted(before.items() - save().items()))

    def later(self) -> Generators:
        """For all further draws, which must not depend on what the training loop draws."""
        return Generators(int.from_bytes(digests.digest([self._seed, self.record])[:7]))
