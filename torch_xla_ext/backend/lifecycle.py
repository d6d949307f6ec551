"""Creates xlax groups, and ends them when they are destroyed or the process exits."""

import atexit
import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from torch_xla_ext._compat import xla
from torch_xla_ext.backend import lone_launch, rendezvous
from torch_xla_ext.backend.arguments import Members
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.in_flight import in_flight
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.backend.stall_monitor import StallMonitor
from torch_xla_ext.bootstrap import handshake
from torch_xla_ext.errors import CollectiveError, name_ranks
from torch_xla_ext.guard.peers import Verdict
from torch_xla_ext.options import Options
from torch_xla_ext.schedule import completion
from torch_xla_ext.schedule.failures import failures
from torch_xla_ext.schedule.scheduler import scheduler

# How long a running collective gets to finish when the process exits on an exception.
_GRACE_SECONDS = 2.0

_engines: list[Engine] = []  # The open ones.
# That of the largest open group, and those of failed groups: the device may still be stalled.
_monitors: list[StallMonitor] = []
_lock = threading.RLock()  # For those two.
# Why groups have failed since this process last had none open.
_failures: list[Verdict] = []


def _leave(engine: Engine, *, finish: bool = True) -> None:
    """A rank that leaves because one group failed must not be blamed in its other groups."""
    if not _failures:
        _failures.extend(filter(None, (each.guard.verdict for each in _engines)))
    if _failures and not engine.guard.failed:
        engine.guard.peers.say_farewell(_failures[0])
    try:
        if finish and not _failures:  # A peer may be reading the result of a traced collective.
            scheduler.flush_for_peer()
    finally:
        engine.close(finish=finish)


def _assign_monitor() -> None:
    """Watch the device from the group that can ask the most ranks why it has stalled."""
    with _lock:
        groups = [engine for engine in _engines if engine.members.size > 1]
        owner = max(groups, key=lambda engine: engine.members.size).guard if groups else None
        for monitor in list(_monitors):
            if monitor.guard is not owner and not monitor.guard.failed:
                _monitors.remove(monitor)
                monitor.stop()
        if owner and all(monitor.guard is not owner for monitor in _monitors):
            _monitors.append(StallMonitor(owner))
            _monitors[-1].start()


def _close(engine: Engine) -> None:
    if engine in _engines:
        _leave(engine)
        _engines.remove(engine)
        _assign_monitor()


def _fail_refused(number: int, error: Exception) -> None:
    """Otherwise this rank's next collective would meet the one that its peers are still in."""
    in_flight.fail_refused(number, error)
    if scheduler.may_hold_untracked(number):
        for engine in list(_engines):
            if engine.members.size > 1:
                engine.guard.break_off("a program that may hold collectives", error)


failures.on_refusal = _fail_refused


def _blame_self(error: BaseException) -> None:
    """Say why this rank leaves. A CollectiveError has reached the other ranks already."""
    if isinstance(error, CollectiveError) or any(engine.guard.failed for engine in _engines):
        return
    reason = "".join(traceback.format_exception_only(error)).strip()[:2000]
    for engine in _engines:
        me = engine.members.ranks[engine.members.rank]
        engine.guard.pronounce(Verdict(f"rank {me} exited after it raised {reason}", [me]))


def end_rank(error: BaseException | None) -> None:
    """Leave all groups, since the rank's program has ended, well or with this error."""
    failed = any(monitor.guard.failed for monitor in _monitors)
    if error:
        _blame_self(error)
    for engine in _engines:
        _leave(engine, finish=not error)
    _engines.clear()
    if not (error or failed):
        return scheduler.completion.drain(None)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
    # torch_xla's exit hook waits for the device, which may be stuck.
    with contextlib.ExitStack() as deadlines:
        while _monitors:
            deadlines.enter_context(_monitors.pop().exiting())
        if failed:
            completion.abort_collectives("the group has failed and the process is exiting")
        scheduler.completion.drain(_GRACE_SECONDS)


def _at_exit(pid: int) -> None:
    if os.getpid() == pid:
        end_rank(None if hasattr(sys, "ps1") else getattr(sys, "last_value", None))


@functools.cache
def _register_exit(pid: int) -> None:
    atexit.register(_at_exit, pid)


def _meet(store: dist.Store, rank: int, ranks: Sequence[int], timeout: float) -> dist.Store:
    try:
        return handshake.meet(store, rank, len(ranks), timeout)
    except handshake.AbsentError as error:
        absent = [ranks[peer] for peer in error.ranks]
        raise CollectiveError(
            f"{name_ranks(absent)} did not join the new xlax group of {name_ranks(ranks)} within "
            f"{timeout:g} s. Every rank must create the same groups in the same order.",
            absent,
        ) from None


def create_group(settings: Any, options: Any) -> ProcessGroupXlax:
    """`settings` is what torch passes to a backend that is registered with `extended_api`."""
    world = dist.group.WORLD.engine if isinstance(dist.group.WORLD, ProcessGroupXlax) else None
    if not _engines:
        _failures.clear()
    if options is None:
        options = world.options if world else Options()
    if not isinstance(options, Options):
        raise TypeError(
            f"pg_options for xlax must be a torch_xla_ext.Options, got {type(options).__name__}; "
            "xlax works out replica groups by itself, so you can leave it out."
        )
    rank, timeout = settings.group_rank, settings.timeout.total_seconds()
    ranks = list(settings.global_ranks_in_group or range(settings.group_size))
    label = settings.group_id[:8] if settings.global_ranks_in_group else "default"
    store = settings.store
    is_world = not dist.is_initialized() or len(ranks) == dist.get_world_size()

    scheduler.has_groups = True
    if not _engines and xla.is_replica():
        scheduler.before_xm_collective()  # Nothing has kept track of them so far.
    router = world.router if world else None

    def connect(stream: str) -> Engine:
        client = store
        if stream != "main":  # One thread's wait holds up all others on the same client.
            with contextlib.suppress(RuntimeError):  # A store written in Python may lack this.
                client = store.clone()
        meeting = _meet(dist.PrefixStore(stream, client), rank, ranks, timeout)
        if stream == "main":
            if is_world:  # Starting it needs every process of the job.
                rendezvous.start_runtime()
            if len(ranks) > 1:
                rendezvous.require_one_device_per_process()
        engine = Engine(meeting, label, Members(rank, ranks), timeout, options, router)
        _engines.append(engine)
        if stream == "main":
            lone_launch.probe(engine)
        _assign_monitor()
        return engine

    group = ProcessGroupXlax(connect("main"), functools.partial(connect, "side"), _close)
    # After the runtime's start, so that it runs before the hooks that wait for the device.
    _register_exit(os.getpid())
    return group
