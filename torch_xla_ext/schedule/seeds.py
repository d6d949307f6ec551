"""Keeps the device's random numbers independent of where the graph is cut.

torch_xla has a base seed, from which `sync()` derives the next step's, and a running seed, which
each draw advances within the graph. Left alone, that chain would run on into the next graph and
make every graph of a loop a new one. Only setting the seed ends it, and that sets both.
"""

from torch_xla_ext._compat import xla


class Seeds:
    def __init__(self) -> None:
        self._base: int | None = None  # The true base seed, while a cut has replaced it.
        self._undrawn: int | None = None  # The running seed, when it was last known to be uncut.
        # For draws on which ranks must agree, as DTensor's. Other draws and steps leave it alone.
        self.shared: int | None = None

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

    def state(self) -> tuple[int, int, int]:
        """The base seed, the running seed and the shared seed."""
        self.cut(xla.default_device())
        running = xla.get_seed("")
        base = running if self._base is None else self._base
        return base, running, base if self.shared is None else self.shared

    def set_state(self, base: int, running: int, shared: int) -> None:
        xla.set_seed(running, "")
        self._base, self._undrawn, self.shared = base, running, shared
