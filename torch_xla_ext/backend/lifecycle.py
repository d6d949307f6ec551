"""Creates xlax groups, and ends them when they are destroyed or the process exits."""

import atexit
import contextlib
import functools
import logging
import os
import sys
import threading
import traceback
from typing import Any

import torch.distributed as dist

from torch_xla_ext._compat import xla
from torch_xla_ext.backend import lone_launch, rendezvous
from torch_xla_ext.backend.arguments import Members
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.backend.reporter import Reporter
from torch_xla_ext.backend.stall_monitor import StallMonitor
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.guard import flight
from torch_xla_ext.guard.peers import Verdict
from torch_xla_ext.options import Options
from torch_xla_ext.schedule import completion
from torch_xla_ext.schedule.rank import Rank, current_rank

log = logging.getLogger("torch_xla_ext")

# How long a running collective gets to finish when the process exits on an exception.
_GRACE_SECONDS = 2.0


class _Engines:
    """A rank's open engines, and the monitors of its device."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.open: list[Engine] = []
        # That of the largest open group, and those of failed groups: the device may be stalled.
        self._monitors: list[StallMonitor] = []
        self._reporter: Reporter | None = None
        self._lock = threading.RLock()
        self._verdict: Verdict | None = None  # Why a group failed, since the rank last had none.
        self._exit_hook_of: int | None = None  # A process id.
        rank.at_end(self._end)

    def add(self, engine: Engine) -> None:
        if not self.open:
            self._verdict = None
        self.open.append(engine)
        if engine.members.size > 1:
            self.rank.guards.append(engine.guard)
        self._assign_reporter()

    def close(self, engine: Engine) -> None:
        if engine in self.open:
            self._leave(engine)
            self.open.remove(engine)
            if engine.members.size > 1:
                self.rank.guards.remove(engine.guard)
            self._assign_reporter()
            self.assign_monitor()

    def _assign_reporter(self) -> None:
        with self._lock:
            guards = (engine.guard for engine in self.open)
            widest = max(guards, key=lambda guard: len(guard.peers.ranks), default=None)
            if self._reporter and self._reporter.guard is not widest:
                self._reporter.stop()
                self._reporter = None
            if widest and not self._reporter:
                self._reporter = Reporter(self.rank, widest)

    def _leave(self, engine: Engine, *, finish: bool = True) -> None:
        """A rank that leaves because one group failed must not be blamed in its other groups."""
        verdicts = filter(None, (each.guard.verdict for each in self.open))
        self._verdict = self._verdict or next(verdicts, None)
        if self._verdict and not engine.guard.failed:
            engine.guard.peers.say_farewell(self._verdict)
        try:
            if finish and not self._verdict:  # A peer may be reading a traced collective's result.
                self.rank.scheduler.flush_for_peer()
        finally:
            engine.close(finish=finish)

    def assign_monitor(self) -> None:
        """Watch the device from the group that can ask the most ranks why it has stalled."""
        with self._lock:
            owner = max(self.rank.guards, key=lambda guard: len(guard.peers.ranks), default=None)
            for monitor in list(self._monitors):
                if monitor.guard is not owner and not monitor.guard.failed:
                    self._monitors.remove(monitor)
                    monitor.stop()
            if owner and all(monitor.guard is not owner for monitor in self._monitors):
                self._monitors.append(StallMonitor(self.rank, owner))
                self._monitors[-1].start()

    def _blame_self(self, error: BaseException) -> None:
        """Say why this rank leaves. A CollectiveError has reached the other ranks already."""
        if isinstance(error, CollectiveError) or any(each.guard.failed for each in self.open):
            return
        reason = "".join(traceback.format_exception_only(error)).strip()[:2000]
        for engine in self.open:
            me = engine.members.global_rank
            engine.guard.pronounce(Verdict(f"rank {me} exited after it raised {reason}", [me]))

    def _end(self, error: BaseException | None) -> None:
        failed = any(monitor.guard.failed for monitor in self._monitors)
        if error:
            self._blame_self(error)
        if isinstance(error, CollectiveError):
            self.rank.activity.save()  # A mismatch, say, has not failed the group.
            if (line := flight.whereabouts(self.rank.activity)) not in str(error):
                log.error("xlax: %s", line.strip())
        for engine in self.open:
            self._leave(engine, finish=not error)
        self.open.clear()
        self.rank.guards.clear()
        self._assign_reporter()
        if not (error or failed):
            return self.rank.completion.drain(None)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(AttributeError, OSError, ValueError):
                stream.flush()
        self.rank.wait_for_siblings()
        # torch_xla's exit hook waits for the device, which may be stuck.
        with contextlib.ExitStack() as deadlines:
            while self._monitors:
                deadlines.enter_context(self._monitors.pop().exiting())
            if failed:
                completion.abort_collectives("the group has failed and the process is exiting")
            self.rank.completion.drain(_GRACE_SECONDS)

    def end_at_exit(self) -> None:
        if self._exit_hook_of != os.getpid():
            self._exit_hook_of = os.getpid()
            atexit.register(self._at_exit, os.getpid())

    def _at_exit(self, pid: int) -> None:
        if os.getpid() == pid:
            self.rank.end(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


def create_group(settings: Any, options: Any) -> ProcessGroupXlax:
    """`settings` is what torch passes to a backend that is registered with `extended_api`."""
    world = dist.group.WORLD.engine if isinstance(dist.group.WORLD, ProcessGroupXlax) else None
    if options is None:
        options = world.options if world else Options()
    if not isinstance(options, Options):
        raise TypeError(
            f"pg_options for xlax must be a torch_xla_ext.Options, got {type(options).__name__}; "
            "xlax works out replica groups by itself, so you can leave it out."
        )
    flight.buffer_size()  # Name a bad setting now, or torch aborts the process over it.
    rank, timeout = settings.group_rank, settings.timeout.total_seconds()
    ranks = list(settings.global_ranks_in_group or range(settings.group_size))
    label = settings.group_id[:8] if settings.global_ranks_in_group else "default"
    store = settings.store
    is_world = not dist.is_initialized() or len(ranks) == dist.get_world_size()

    engines = (owner := current_rank()).part(_Engines)
    owner.scheduler.has_groups = True
    if not engines.open and xla.is_replica():
        owner.scheduler.before_xm_collective()  # Nothing has kept track of them so far.
    router = world.router if world else None

    def connect(stream: str) -> Engine:
        client = store
        if stream != "main":  # One thread's wait holds up all others on the same client.
            with contextlib.suppress(RuntimeError):  # A store written in Python may lack this.
                client = store.clone()
        meeting = rendezvous.meet(dist.PrefixStore(stream, client), rank, ranks, timeout)
        if stream == "main":
            if is_world:  # Starting it needs every process of the job.
                rendezvous.start_runtime()
            if len(ranks) > 1:
                rendezvous.require_one_device_per_process()
        engine = Engine(owner, meeting, label, Members(rank, ranks), timeout, options, router)
        engines.add(engine)
        if stream == "main":
            lone_launch.probe(engine)
        engines.assign_monitor()
        return engine

    group = ProcessGroupXlax(connect("main"), functools.partial(connect, "side"), engines.close)
    # After the runtime's start, so that it runs before the hooks that wait for the device.
    engines.end_at_exit()
    return group
