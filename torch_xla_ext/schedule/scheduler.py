"""Keeps track of the collectives in the pending graph, and launches that graph.

A traced collective must execute exactly once. If a read launched only the part of the graph that
it needs, the next step would run that part again. So a read that depends on a pending collective
first launches the whole graph. So does a `torch.compile` graph, which would otherwise overtake it.

A peer must also launch it, whatever that peer does next. So a collective is traced only inside a
region or a backward pass, whose end launches the graph.
"""

import contextlib
import enum
import functools
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import _executor, autograd, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.errors import CollectiveError, afresh
from torch_xla_ext.hlo.lowering import Groups
from torch_xla_ext.schedule import programs
from torch_xla_ext.schedule.failures import Failures
from torch_xla_ext.schedule.in_flight import InFlight
from torch_xla_ext.schedule.seeds import Seeds

NODE_PREFIX = "xla::xlax_"  # Of the names of our programs' nodes in the pending graph.


class Flush(enum.Enum):
    """What a call needs launched before it starts."""

    NOTHING = enum.auto()
    XM = enum.auto()  # The graph, if it may hold `xm` collectives.
    OTHER_GROUPS = enum.auto()  # The graph, if it may hold those or another group's collectives.
    COLLECTIVES = enum.auto()  # The graph, but only if a peer may be waiting for a part of it.
    GRAPH = enum.auto()
    GRAPH_AND_WAIT = enum.auto()  # The call also waits until the device is idle.


class Tracing(enum.IntEnum):
    """What is known about the graph that the rank is tracing."""

    UNBOUNDED = enum.auto()  # Nothing says when it will be launched.
    BOUNDED = enum.auto()  # A region or a backward pass is open, whose end launches it.
    ALIKE = enum.auto()  # The user also vouches that all ranks trace the same graph.


@functools.lru_cache(2048)
def _description(program: hlo.Collective) -> bytes:
    return f"{program.name}{program.type}{program.op}{program.inputs}{program.groups}".encode()


class Scheduler:
    """A rank has one pending graph, and so one scheduler.

    The thread that traces owns it, and the autograd engine's threads take turns with that one.
    Other threads may read tensors that depend on no pending collective.
    """

    def __init__(self, failures: Failures, in_flight: InFlight, seeds: Seeds) -> None:
        self._failures, self._in_flight, self._seeds = failures, in_flight, seeds
        self.has_groups = False  # Whether an xlax group has been made, and with it the patches.
        # Held while live tensors are launched. Another thread's write to one would then be lost.
        self.launching = threading.RLock()
        # Whether `torch.compile` is recording a graph that it will replay.
        self.recording = False
        self.after_launch: Callable[[], None] = lambda: None
        self._token: torch.Tensor | None = None  # What the last traced collective gave out.
        self._traced: list[hlo.Collective] = []  # Those that lead up to that token,
        self._hash = 0  # and a hash of them that is the same in every process.
        self._failure: CollectiveError | None = None  # Why traced collectives were abandoned.
        self.has_xm = False  # Whether `xm` collectives may be pending.
        # Launches with collectives that no group keeps track of: those of `xm`, of `torch.compile`,
        # and of a group without checks. Whether any launch may be one, or any replay.
        self.has_unchecked = self.has_recorded = False
        self._last_untracked = 0
        self._tracer = threading.current_thread()
        self._regions: list[bool] = []  # For each open region, whether ranks trace alike in it.
        self._ranks_differ = False  # Whether they have turned out not to, in such a region.
        self._flushing_pass: int | None = None
        self._flushed_at: int | None = None  # The count of tensors at the last `note_idle`.

    def prepare(self, flush: Flush, operands: Sequence[torch.Tensor], groups: Groups = ()) -> None:
        """`groups` are the replica groups of the call."""
        if flush is Flush.COLLECTIVES:
            self.flush_collectives()
        elif flush is Flush.XM or flush is Flush.OTHER_GROUPS:
            self.flush_xm_collectives()
            if flush is Flush.OTHER_GROUPS and self._traced and self._traced[-1].groups != groups:
                self.flush_collectives()
        elif flush is not Flush.NOTHING:
            for operand in operands:
                autograd.sync_view(operand)
            # Avoid a flush if nothing is pending, since torch_xla visits every live tensor in one.
            watched = operands if self._token is None else [*operands, self._token]
            has_traced = self.has_xm or xla.tensors_made() != self._flushed_at
            if has_traced or any(xla.are_pending(watched)):
                self.flush(operands)

    @opaque
    def traces_alike(self) -> bool:
        """Whether the user vouches that all ranks trace the same graph here."""
        vouched = True in self._regions or bool(xla.compiled_step_name())
        return vouched and not self._ranks_differ

    def stop_tracing_alike(self) -> None:
        """All ranks call this before work that differs by rank, such as on uneven shards.

        Until the region or the step ends, only all-reduces join the graph.
        """
        if self.traces_alike() and not self.recording:
            with self.allowing_cuts():
                self.flush()
            self._ranks_differ = True

    def end_step(self) -> None:
        self._ranks_differ = self._ranks_differ and True in self._regions
        self._in_flight.count_step()

    def _is_in_region(self) -> bool:
        return bool(self._regions or xla.compiled_step_name())

    def tracing(self) -> Tracing:
        if self._regions or xla.compiled_step_name():  # `_is_in_region`, less a Python call.
            return Tracing.ALIKE if self.traces_alike() else Tracing.BOUNDED
        return Tracing.UNBOUNDED if autograd.backward_pass() == -1 else Tracing.BOUNDED

    def launching_after(self) -> contextlib.AbstractContextManager[None]:
        """A region for a block that may be in none."""
        is_open = self.recording or self.tracing() is not Tracing.UNBOUNDED
        return contextlib.nullcontext() if is_open else self.region()

    @opaque
    def _end_backward(self) -> None:
        self._flushing_pass = None
        self.flush_collectives()

    @contextlib.contextmanager
    def region(self, *, alike: bool = False) -> Iterator[None]:
        """In it, all-reduces join the graph. If the ranks trace `alike`, other calls do too."""
        # What the ranks trace before and after such a region may differ, so it gets its own graph.
        own_graph = alike and not (self.traces_alike() or self._ranks_differ)
        if own_graph and self.has_groups and xla.is_replica():
            self.flush()
        self._regions.append(alike)
        try:
            yield
        finally:
            self._regions.pop()
            self._ranks_differ = self._ranks_differ and not own_graph
            if own_graph or not self._is_in_region():
                self.flush_collectives()

    @contextlib.contextmanager
    def allowing_cuts(self) -> Iterator[None]:
        """Let even a `full_graph` step launch, where a TPU needs its graph cut."""
        allowed = xla.may_execute()
        xla.allow_execution(True)
        try:
            yield
        finally:
            xla.allow_execution(allowed)

    def trace(self, program: hlo.Collective, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Add a chained collective to the graph, after those that are already in it."""
        if (backward := autograd.backward_pass()) == -1:
            self._tracer = threading.current_thread()
        elif backward != self._flushing_pass and not (self._is_in_region() or self.recording):
            self._flushing_pass = backward
            # Queued from a queued callback, so that it follows DDP's, which writes the gradients.
            autograd.after_backward(lambda: autograd.after_backward(self._end_backward))
        if not self.has_collectives():
            self._token, self._traced, self._hash = self._first_token, [], 0
        *outputs, self._token = programs.trace(program, [*inputs, self._token])
        self._traced.append(program)
        self._hash = zlib.crc32(_description(program), self._hash)
        return outputs

    def run(self, program: hlo.Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Launch a program by itself, on CPU tensors or on XLA tensors that are not pending."""
        try:
            return programs.run(program, inputs)
        except (RuntimeError, ValueError) as error:
            raise self._failures.explain(error) from None

    def pending_hash(self) -> int:
        """What ranks compare to learn whether the same collectives are pending. 0 if none is."""
        return self._hash + 1 if self.has_collectives() else 0

    # The TPU compiler refuses a program with both pinned and unpinned all-reduces. `xm` pins unless
    # it is told not to, and pinning ours would cost copies, so the two never share a program.

    def before_xm_collective(self) -> None:
        self.has_recorded |= self.recording
        if not self.recording:
            if self.has_collectives():
                with self.allowing_cuts():
                    self.flush()
            self.has_xm = True

    def flush_xm_collectives(self) -> None:
        if self.has_xm:
            self.flush()

    @functools.cached_property
    def _first_token(self) -> torch.Tensor:
        return xla.upload(torch.tensor(False, device="cpu"))

    def has_collectives(self) -> bool:
        """Whether collectives are traced but not launched."""
        return self._token is not None and xla.is_pending(self._token)

    def abandon_collectives(self, error: CollectiveError) -> None:
        """Their group has failed. A read that needs one raises, and any other read works."""
        if self.has_collectives():
            self._failure = afresh(error)
        self.forget_collectives()

    def forget_collectives(self) -> None:
        self._token = None

    @opaque
    def flush(self, operands: Sequence[torch.Tensor] = ()) -> None:
        """Launch all pending work, without `sync()`'s step closures and new random seed.

        Launching only the operands could run an `xm` collective twice. But without
        functionalization that is all that is safe, and the transports do it.
        """
        if not xla.functionalizes():
            return
        for operand in operands:
            autograd.sync_view(operand)
        device = xla.default_device()
        token = self.launch(xla.sync_live_tensors, device, [], False)
        # Both would otherwise tie the next graph to this one. The token would run `xm`
        # collectives again, and the seed would make every step of a loop a new graph.
        xla.set_xm_token(device, None)
        self._seeds.cut(device)
        self.note_launch(token)

    def launch(self, sync: Callable[..., None], *args: Any, **kwargs: Any) -> torch.Tensor | None:
        """Call a function that launches all pending work. Pass the result to `note_launch`."""
        self._failures.raise_unreported()
        if self._failures.is_stuck():  # The work stays pending, and a read of it raises.
            return None
        with self.launching:
            token = self._token if self.has_collectives() else None
            try:
                sync(*args, **kwargs)
            except (RuntimeError, ValueError) as error:
                # No variable holds what is raised. Through its traceback, that cycle would keep
                # the launch's tensors alive, and they have no value for the next launch.
                if token is not None:
                    self._in_flight.fail_traced(self._failures.explain(error))
                raise self._failures.explain(error) from None
            finally:  # Only now: the live token keeps a collective whose result this rank drops.
                self.forget_collectives()
        return token

    def note_launch(self, token: torch.Tensor | None) -> None:
        """All pending work has been launched. `token` was pending before."""
        if self.has_xm:
            self.has_xm, self._last_untracked = False, _executor.launches()
        self.note_idle()
        self.after_launch()
        if token is not None:
            self._in_flight.add_graph(token)

    def note_replay(self) -> None:
        if self.has_recorded:
            self._last_untracked = _executor.launches()

    def may_hold_untracked(self, number: int) -> bool:
        """Whether this launch or a later one may hold a collective that is not in flight."""
        return self.has_unchecked or self.has_xm or number <= self._last_untracked

    def note_idle(self) -> None:
        """Nothing is pending but, perhaps, a call's write to the base of a view."""
        self._flushed_at = xla.tensors_made()

    @opaque
    def flush_collectives(self) -> None:
        if self.has_collectives():
            self.flush()

    def flush_for_peer(self) -> None:
        """Launch the collectives that a peer may be waiting for, if this thread may do so now."""
        traces = threading.current_thread() is self._tracer or autograd.in_backward()
        if traces and xla.may_execute():
            self.flush_collectives()

    def needs_collective(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether their values depend on a collective that is traced but not launched."""
        if not (self._failure or self.has_collectives()):
            return False
        pending = [tensor for tensor in tensors if xla.is_pending(tensor)]
        return bool(pending) and NODE_PREFIX in xla.graph_text(pending)

    def flush_for_read(self) -> None:
        """A read needs a traced collective."""
        if self._failure and not self.has_collectives():
            raise afresh(self._failure)
        self.flush()
