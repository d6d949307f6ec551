"""Keeps the device's random numbers independent of where the graph is cut.

torch_xla has a base seed, from which `sync()` derives the next step's, and a running seed, which
each draw advances within the graph. Left alone, that chain would run on into the next graph and
make every graph of a loop a new one. Only setting the seed ends it, and that sets both.
"""

import hashlib
import struct
from collections.abc import Callable
from typing import NamedTuple

from torch_xla_ext._compat import xla


def mix(seed: int, number: int) -> int:
    """A seed that has nothing in common with this one, or with that of another number."""
    digest = hashlib.blake2b(struct.pack("<QQ", seed, number), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


class State(NamedTuple):
    base: int
    running: int
    shared: int
    is_agreed: bool = True  # If not, `shared` dates from before the ranks agreed on one.


class Seeds:
    def __init__(self, before_use: Callable[[], None]) -> None:
        self._before_use = before_use
        self.initial = 101  # The last seed that the program set. torch_xla begins with this one.
        self._base: int | None = None  # The true base seed, while a cut has replaced it.
        self._undrawn: int | None = None  # The running seed, when it was last known to be uncut.
        self._given_at: int | None = None  # The count of tensors, when a seed was last given.
        # For draws on which ranks must agree, as DTensor's. Other draws and steps leave it alone.
        self.shared: int | None = None
        self.first_shared: int | None = None  # The one on which they agreed, once they have.

    def cut(self, device: str) -> None:
        if (running := xla.get_seed(device)) == self._undrawn:
            return
        if self._base is None:
            xla.rewind_seed(device)
            self._base = xla.get_seed(device)
        xla.set_seed(running, device)
        self._undrawn = running

    def restore_base(self) -> None:
        """Call it before torch_xla reads the base seed."""
        if self._base is not None:
            xla.set_seed(self._base, "")
        self._base = self._undrawn = None

    def note_new_base(self) -> None:
        self._base, self._undrawn = None, xla.get_seed("")

    def state(self) -> State:
        self._before_use()
        self.cut(xla.default_device())
        running = xla.get_seed("")
        base = running if self._base is None else self._base
        shared = base if self.shared is None else self.shared
        return State(base, running, shared, self.first_shared is not None)

    def set_state(self, state: State) -> None:
        self._before_use()
        xla.set_seed(state.running, "")
        self._base, self._undrawn = state.base, state.running
        if state.is_agreed and self.first_shared is None:  # The state comes from an earlier run.
            self.first_shared = state.shared
        is_outdated = not state.is_agreed and self.first_shared is not None
        self.shared = self.first_shared if is_outdated else state.shared

    def seed(self, seed: int) -> None:
        self.set_state(State(seed, seed, seed, self.first_shared is not None))
        self._given_at = xla.tensors_made()

    def just_given(self) -> int | None:
        """The seed, if the program has set it and has traced nothing since."""
        return xla.get_seed("") if self._given_at == xla.tensors_made() else None

    def draw(self) -> int:
        """A seed for a generator on the host. It counts as one of the device's draws."""
        state = self.state()
        self.set_state(state._replace(running=mix(state.running, 1)))
        return mix(state.running, 2)
