"""Decides when a step ends in a program that does not say so with `torch_xla.sync()`.

Once the optimizers have stepped, the end is *due*. It is put off until the next step begins, so
that the rest of the loop's body joins the same graph and a `sync()` there can take its place.
"""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
import torch_xla
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.schedule.scheduler import Scheduler, Tracing

# After so many optimizer steps in a row with a `sync()`, a program is trusted to go on calling it.
_HABIT = 2
_Optimizers = weakref.WeakValueDictionary[int, Optimizer]  # By id, as a subclass may have no hash.


def _is_on_xla(optimizer: Optimizer) -> bool:
    return any(xla.holds(x) for group in optimizer.param_groups for x in group["params"])


class Steps:
    """Only the thread that trains ends a step. Others may load data and call modules meanwhile."""

    def __init__(self, scheduler: Scheduler, thread: threading.Thread) -> None:
        self._scheduler = scheduler
        self._first_thread = self._thread = thread  # Until an optimizer steps on another.
        self._auto_sync = True
        self._holds = 0
        self.after_end: Callable[[], None] = lambda: None
        self._ends = 0
        self._is_due = self.is_ending = False
        self._module_hook: Any = None
        # The optimizers that a step waits for, which are those that were made together.
        self._expected, self._stepped = _Optimizers(), _Optimizers()
        self._has_trained = False  # Since the last one was made.
        self._is_late = False  # Whether this step has run into the next one.
        self._at_once = False  # Whether nothing in this loop shows where a step begins.
        self._ended_in_optimizer = False  # Since the last one began its step.
        self._has_synced = False  # Whether the program has, since the optimizers last stepped,
        self._habit = 0  # and before how many of their steps in a row.
        self._early_seed: int | None = None  # That of an end which a `sync()` may still replace.
        # For each loader's iterator: the counts of ends and of tensors, at its last batch.
        self._batches: weakref.WeakKeyDictionary[Any, tuple[int, int | None]]
        self._batches = weakref.WeakKeyDictionary()
        self._training_data: set[int] = set()  # The data sets that were open at their last step.
        os.register_at_fork(after_in_child=self._after_fork)

    def _after_fork(self) -> None:
        """A DataLoader's worker must not touch the runtime that it has inherited."""
        self._holds += xla.runtime_started()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """No step ends by itself in this block, whose caller ends them."""
        self._holds += 1
        try:
            yield
        finally:
            self._holds -= 1

    def _is_on(self) -> bool:
        if engine := getattr(dist.group.WORLD, "engine", None):
            self._auto_sync = engine.options.auto_sync
        return self._auto_sync

    def may_launch(self) -> bool:
        """Fused collectives are pending only where this is false, so no peer is held up."""
        trainer = self._thread if self._thread.is_alive() else self._first_thread
        if threading.current_thread() is not trainer or self.is_ending or self._holds:
            return False
        return (
            self._is_on()
            and self._scheduler.tracing() is Tracing.UNBOUNDED
            and not (self._scheduler.recording or autograd.in_func_transform() or xla.is_eager())
            and xla.functionalizes()
        )

    def _end(self, *, is_early: bool) -> None:
        """An end `is_early` if the loop's own `sync()` may yet follow it."""
        if self.may_launch():
            self.is_ending = True
            try:
                # This may be inside a kernel, and the step's closures are ordinary code.
                with autograd.set_excluded(autograd.DispatchKey.Functionalize, False):
                    torch_xla.sync(reset_scope=False)  # A profiler's scope may be open.
            finally:
                self.is_ending = False
            self._early_seed = xla.get_seed("") if is_early else None

    def begin_end(self) -> int | None:
        """Any step is ending. Returns the next one's seed, if an early end has already drawn it."""
        if self._scheduler.recording:  # `torch.compile` syncs for its own purposes.
            return None
        seed, self._early_seed = self._early_seed, None
        self._ends += 1
        self._forget_due()
        if not self.is_ending:
            self._has_synced = self._ended_in_optimizer = True
            self._at_once = False
        return (
            seed if seed is not None and not self.is_ending and seed == xla.get_seed("") else None
        )

    def _forget_due(self) -> None:
        self._is_due = self._is_late = False
        self._stepped.clear()
        if self._module_hook:
            self._module_hook.remove()
            self._module_hook = None

    def leave_to_caller(self) -> None:
        """For a loader that ends the steps itself, though perhaps not at each batch."""
        self._forget_due()
        self._has_synced, self._habit = True, _HABIT

    def add_optimizer(self, optimizer: Optimizer) -> None:
        if self._has_trained and _is_on_xla(optimizer):  # Another loop begins.
            self._expected.clear()
            self._has_trained = self._has_synced = self._at_once = False
            self._habit = 0
        self._expected[id(optimizer)] = optimizer

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self._ended_in_optimizer = False
        if id(optimizer) in self._stepped:
            self._expected = _Optimizers(self._stepped)
            self._at_once |= self._is_due and not self._open_batches()
            self._forget_due()
            self._is_late = True

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if self._ended_in_optimizer or id(optimizer) in self._stepped or not _is_on_xla(optimizer):
            return
        if not autograd.in_backward():  # A gradient's hook runs on one of autograd's threads.
            self._thread = threading.current_thread()
        self._has_trained, self._early_seed = True, None
        self._stepped[id(optimizer)] = optimizer
        awaited = (x for x in self._expected.values() if id(x) not in self._stepped)
        if self._is_due or any(map(_is_on_xla, awaited)):
            return
        self._habit, self._has_synced = self._habit + 1 if self._has_synced else 0, False
        self._training_data = {id(batches._dataset) for batches in self._batches}
        self._is_due = True
        if self._is_late or (self._at_once and not self._habit and not self._open_batches()):
            self._end(is_early=True)
            self._ended_in_optimizer = not self._is_due  # A subclass's step calls the hooks twice.
        if self._is_due and self._looks_for_work() and not self._at_once and self._is_on():
            self._module_hook = register_module_forward_pre_hook(self._before_module)

    def note_replay(self) -> None:
        """A module's hook would disturb `torch.compile`, whose graphs run apart in any case."""
        self._at_once = True

    def _open_batches(self) -> bool:
        """Whether this step took a batch from a loader, whose next one will end it."""
        return any(ends == self._ends for ends, _ in self._batches.values())

    def _looks_for_work(self) -> bool:
        return self._habit < _HABIT and not self._open_batches()

    def _before_module(self, *_: Any) -> None:
        if not torch.compiler.is_compiling():
            self.before_work()

    @opaque
    def before_work(self) -> None:
        """Call it before what a step begins with."""
        if self._is_due and self._looks_for_work():
            self._end(is_early=True)

    def before_seed(self) -> None:
        """The seed is about to be saved or set, and a step's end changes it."""
        if self._is_due and self._habit < _HABIT:
            self._end(is_early=True)

    def before_read(self, tensors: Any) -> None:
        """The read would compute its part of the step, and the step's end would do so again."""
        if self._is_due and self.may_launch() and any(map(xla.is_pending, tensors)):
            self._scheduler.flush()

    def next_batch(self, batches: Any, fetch: Any) -> Any:
        if not self.may_launch():
            return fetch(batches)
        ends, tensors = self._batches.pop(batches, (None, None))
        if self._is_due:
            has_ended = ends == self._ends or not self._habit
        else:  # Gradients may be accumulating for a step that the program will end.
            is_left = self._habit >= _HABIT and id(batches._dataset) in self._training_data
            has_ended = ends == self._ends and tensors != xla.tensors_made() and not is_left
        if has_ended:
            self._end(is_early=False)
        batch = fetch(batches)
        self._batches[batches] = self._ends, xla.tensors_made()
        return batch
