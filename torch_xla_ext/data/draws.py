"""Records the random state from which an epoch's order comes, so that the order can be repeated."""

import base64
import contextlib
import json
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from torch_xla_ext.data import digests, randomness, torch_loader

# By a generator's name, its state as JSON. Unlike a pickle, that is safe to load.
Record = dict[str, str]

_GLOBAL = {"torch": torch.default_generator, "random": random, "numpy": np.random}
_KINDS = torch.Generator, random.Random, np.random.RandomState, np.random.Generator


def _get_state(generator: Any) -> str:
    state: Any
    if isinstance(generator, torch.Generator):
        state = base64.b64encode(generator.get_state().numpy().tobytes()).decode()
    elif isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    elif hasattr(generator, "getstate"):
        state = generator.getstate()
    else:
        state = generator.get_state(legacy=False)
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":"))


def _set_state(generator: Any, text: str) -> None:
    state = json.loads(text)
    if isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray(base64.b64decode(state)), dtype=torch.uint8))
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    else:
        generator.set_state(state)


def private_generators(loader: Any) -> dict[str, Any]:
    """Those that the loader, its samplers and its stream hold as attributes."""
    data = loader.dataset if isinstance(loader, DataLoader) else None
    ignored = None if isinstance(data, IterableDataset) else data  # Its draws only augment.
    return {
        f"{number}.{name}": value
        for number, part in enumerate(torch_loader.parts(loader, ignored))
        for name, value in getattr(part, "__dict__", {}).items()
        if type(value) in _KINDS
    }


def save(generators: dict[str, Any]) -> Record:
    return {name: _get_state(generator) for name, generator in generators.items()}


def restore(generators: dict[str, Any], record: Record) -> None:
    for name in generators.keys() & record.keys():
        _set_state(generators[name], record[name])


class Draws:
    """One epoch's draws on this rank. Only the training loop's thread may use it.

    The epoch opens with the global generators as they are, as a DataLoader's does. With a `seed`,
    or a `record` to repeat, it gets a state of its own, and leaves theirs alone.
    """

    def __init__(self, loader: Any, seed: int | None, record: Record | None) -> None:
        self._loader, self._seed, self._repeat = loader, seed, record
        self.record: Record = {}

    @contextlib.contextmanager
    def opening(self) -> Iterator[None]:
        """For the epoch's first draws."""
        private = private_generators(self._loader)
        if self._seed is None and self._repeat is None:
            state = randomness.undisturbed()
        else:
            state = randomness.Generators(self._seed or 0).in_use()
        with state:
            restore(_GLOBAL | private, self._repeat or {})
            before, self.record = save(_GLOBAL), save(private)
            yield
            self.record |= dict(sorted(before.items() - save(_GLOBAL).items()))

    def later(self) -> randomness.Generators:
        """For all further draws, which must not depend on what the training loop draws."""
        seed = digests.digest([self._seed, self.record])[:7]
        return randomness.Generators(int.from_bytes(seed))
