"""Runs a data set's code under global random generators that all ranks have seeded alike."""

import contextlib
import itertools
import os
import random
import threading
import time
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch

T = TypeVar("T")

# A read that takes longer may be waiting for the training loop, so the loop stops waiting for it.
_PATIENCE_SECONDS = 10.0


class _Turns:
    """Keeps all loaders' prefetch threads out of their data sets while the generators are lent.

    Any thread may use it.
    """

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._changed = threading.Condition()
        self._loans = 0
        self._reading_since: dict[int, float] = {}

    def begin_read(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._loans)
            self._reading_since[threading.get_ident()] = time.monotonic()

    def end_read(self) -> bool:
        """Whether this thread was reading."""
        with self._changed:
            self._changed.notify_all()
            return self._reading_since.pop(threading.get_ident(), None) is not None

    @contextlib.contextmanager
    def loan(self) -> Iterator[None]:
        changed = self._changed
        try:
            with changed:
                self._loans += 1
                end = max(self._reading_since.values(), default=0) + _PATIENCE_SECONDS
                changed.wait_for(lambda: not self._reading_since, end - time.monotonic())
            yield
        finally:
            with changed:
                self._loans -= 1
                changed.notify_all()


_turns = _Turns()
os.register_at_fork(after_in_child=_turns.reset)


def in_turns(items: Iterable[T]) -> Iterator[T]:
    """For a prefetch thread: no item is made while any `Generators` are in use."""
    _turns.begin_read()
    try:
        for item in items:
            _turns.end_read()
            yield item
            _turns.begin_read()
    finally:
        _turns.end_read()


@contextlib.contextmanager
def idle() -> Iterator[None]:
    """For a prefetch thread that waits for the training loop in the middle of making an item."""
    was_reading = _turns.end_read()
    try:
        yield
    finally:
        if was_reading:
            _turns.begin_read()


def undisturbed() -> contextlib.AbstractContextManager[None]:
    """Within it, no loader's prefetch thread draws from the global generators."""
    return _turns.loan()


def draw_seed(generator: torch.Generator | None = None) -> int:
    """The draw with which a DataLoader begins an epoch."""
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def seed_all(seed: int) -> None:
    """Unlike `torch.manual_seed`, this leaves the XLA device alone."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


def _save() -> tuple[Any, ...]:
    return torch.get_rng_state(), random.getstate(), np.random.get_state()


def _restore(state: tuple[Any, ...]) -> None:
    torch.set_rng_state(state[0])
    random.setstate(state[1])
    np.random.set_state(state[2])


def _comparable(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state[0].numpy().tobytes(), state[1], state[2][1].tobytes(), state[2][2:]


def fingerprint() -> tuple[Any, ...]:
    """It changes with each draw from a global generator."""
    return _comparable(_save())


class Generators:
    """A second state for the global generators of torch, Python and NumPy.

    No other thread may draw from them while it is in use. The loaders' own threads wait.
    """

    def __init__(self, seed: int) -> None:
        with _turns.loan():
            outer = _save()
            seed_all(seed)
            self._first = self._state = _save()
            _restore(outer)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        with _turns.loan():
            outer = _save()
            _restore(self._state)
            try:
                yield
            finally:
                self._state = _save()
                _restore(outer)

    def lent_to(self, items: Iterator[T]) -> Iterator[T]:
        """The items, each made while these generators are in use."""
        while True:
            with self.in_use():
                found = list(itertools.islice(items, 1))
            if not found:
                return
            yield found[0]

    @property
    def were_drawn_from(self) -> bool:
        return _comparable(self._state) != _comparable(self._first)
