"""Runs a data set's code under global random generators that all ranks have seeded alike."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch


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


class Generators:
    """A second state for the global generators of torch, Python and NumPy.

    No other thread may draw from them while it is in use.
    """

    def __init__(self, seed: int) -> None:
        outer = _save()
        seed_all(seed)
        self._first = self._state = _save()
        _restore(outer)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        outer = _save()
        _restore(self._state)
        try:
            yield
        finally:
            self._state = _save()
            _restore(outer)

    @property
    def were_drawn_from(self) -> bool:
        return _comparable(self._state) != _comparable(self._first)
