"""Decides whether a collective joins the pending graph, and when that graph is launched.

A traced collective must execute exactly once. If a read launched only the part of the graph that
it needs, the next step would run that part again. So a read that depends on a pending collective
first launches the whole graph. So does a `torch.compile` graph, which would otherwise overtake it.
"""

import contextlib
import enum
import functools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import autograd, xla
from torch_xla_ext.schedule import programs
from torch_xla_ext.schedule.completion import Completion


class Flush(enum.Enum):
    """What a call needs launched before it starts, unless it joins the graph itself."""

    NOTHING = enum.auto()
    COLLECTIVES = enum.auto()  # The graph, but only if a peer may be waiting for a part of it.
    GRAPH = enum.auto()
    GRAPH_AND_WAIT = enum.auto()  # The call also waits until the device is idle.


class Scheduler:
    """A process has one pending graph, and so one scheduler.

    The thread that traces owns it, and the autograd engine's threads take turns with that one.
    Other threads may read tensors that depend on no pending collective.
    """

    def __init__(self) -> None:
        self.completion = Completion()
        # Whether `torch.compile` is recording a graph that it will replay.
        self.recording = False
        # Installs the hooks that call `before_read`. Only a process that fuses pays for them.
        self.on_first_trace: Callable[[], None] = lambda: None
        self._token: torch.Tensor | None = None  # What the last traced collective gave out.
        self._tracer = threading.main_thread()
        self._depth = 0
        self._flushing_pass: int | None = None

    def prepare(self, flush: Flush, operands: Iterable[torch.Tensor]) -> None:
        if flush is Flush.COLLECTIVES:
            self.flush_collectives()
        elif flush is not Flush.NOTHING:
            self.flush(operands)

    def may_fuse(self) -> bool:
        """Whether a collective made now may join the graph. If so, its region will launch it."""
        if self._in_region():
            return True
        backward = autograd.backward_pass()
        if backward not in (-1, self._flushing_pass):
            self._flushing_pass = backward
            # Queued from a queued callback, so that it follows DDP's, which writes the gradients.
            autograd.after_backward(lambda: autograd.after_backward(self._end_backward))
        return backward != -1

    def _end_backward(self) -> None:
        self._flushing_pass = None
        self.flush_collectives()

    @contextlib.contextmanager
    def region(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1
            if not self._in_region():
                self.flush_collectives()

    def _in_region(self) -> bool:
        return self._depth > 0 or bool(xla.compiled_step_name())

    def trace(self, program: hlo.Collective, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Add a chained collective to the graph, after those that are already in it."""
        if not autograd.in_backward():
            self._tracer = threading.current_thread()
        token = self._token if self.has_collectives() else self._first_token
        *outputs, self._token = programs.trace(program, [*inputs, token])
        return outputs

    @functools.cached_property
    def _first_token(self) -> torch.Tensor:
        self.on_first_trace()
        return xla.upload(torch.tensor(False, device="cpu"))

    def has_collectives(self) -> bool:
        """Whether collectives are traced but not launched."""
        return self._token is not None and xla.is_pending(self._token)

    def forget_collectives(self) -> None:
        self._token = None

    def flush(self, operands: Iterable[torch.Tensor] = ()) -> None:
        """Launch all pending work, without `sync()`'s step closures and new random seed.

        Launching only the operands could run an `xm` collective twice.
        """
        for operand in operands:
            autograd.sync_view(operand)
        try:
            device = xla.default_device()
            xla.sync_live_tensors(device, [], False)
            # Both would otherwise tie the next graph to this one. The token would run `xm`
            # collectives again, and the seed would make every step of a loop a new graph.
            xla.set_xm_token(device, None)
            xla.set_seed(xla.get_seed(device), device)
        finally:  # Only now: the live token keeps a collective whose result this rank drops.
            self.forget_collectives()

    def flush_collectives(self) -> None:
        if self.has_collectives():
            self.flush()

    def flush_for_peer(self) -> None:
        """Launch the collectives that a peer may be waiting for, if this thread may do so now."""
        traces = threading.current_thread() is self._tracer or autograd.in_backward()
        if traces and xla.may_execute():
            self.flush_collectives()

    def before_read(self, tensors: Sequence[torch.Tensor]) -> None:
        if self._token is not None:
            pending = [tensor for tensor in tensors if xla.is_pending(tensor)]
            if pending and self.has_collectives() and "xla::xlax_" in xla.graph_text(pending):
                self.flush()


scheduler = Scheduler()


def fused() -> contextlib.AbstractContextManager[None]:
    """Make the tensor collectives in this block part of one graph with the work around them.

    The graph is launched when the outermost block ends, so any rank may read results after it.
    """
    return scheduler.region()
