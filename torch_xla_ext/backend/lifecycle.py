"""Creates xlax groups, and ends them when they are destroyed or the process exits."""

import atexit
import functools
import os
import sys
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from torch_xla_ext._compat import xla
from torch_xla_ext.backend import lone_launch, rendezvous
from torch_xla_ext.backend.arguments import Members
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.process_group import ProcessGroupXlax
from torch_xla_ext.backend.stall_monitor import StallMonitor
from torch_xla_ext.bootstrap import handshake
from torch_xla_ext.errors import CollectiveError, name_ranks
from torch_xla_ext.guard.peers import Verdict
from torch_xla_ext.options import Options
from torch_xla_ext.schedule.scheduler import scheduler

# How long a running collective gets to finish when the process exits on an exception.
_GRACE_SECONDS = 2.0

# The open engines. The first one of several ranks also has the process's stall monitor.
_engines: dict[Engine, StallMonitor | None] = {}
# Those of failed groups go on watching, since the device may still be stalled.
_lingering: list[StallMonitor] = []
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


def _close(engine: Engine) -> None:
    if engine not in _engines:
        return
    _leave(engine)
    if monitor := _engines.pop(engine):
        if engine.guard.failed:
            _lingering.append(monitor)
        else:
            monitor.stop()


def _at_exit(pid: int) -> None:
    if os.getpid() != pid:
        return
    crashed = hasattr(sys, "last_value")
    for engine, monitor in _engines.items():
        _leave(engine, finish=not crashed)
        if monitor:
            _lingering.append(monitor)
    for monitor in _lingering:
        monitor.exiting()
    scheduler.completion.drain(_GRACE_SECONDS if crashed else None)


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

    if not _engines and xla.is_replica():
        scheduler.before_xm_collective()  # Nothing has kept track of them so far.
    router = world.router if world else None

    def connect(stream: str) -> Engine:
        meeting = _meet(dist.PrefixStore(stream, store), rank, ranks, timeout)
        if stream == "main":
            if is_world:  # Starting it needs every process of the job.
                rendezvous.start_runtime()
            if len(ranks) > 1:
                rendezvous.require_one_device_per_process()
        engine = Engine(meeting, label, Members(rank, ranks), timeout, options, router)
        _engines[engine] = None
        if stream == "main":
            lone_launch.probe(engine)
        watch = len(ranks) > 1 and not any(_engines.values())
        monitor = _engines[engine] = StallMonitor(engine.guard) if watch else None
        if monitor:
            monitor.start()
        return engine

    group = ProcessGroupXlax(connect("main"), functools.partial(connect, "side"), _close)
    # After the runtime's start, so that it runs before the hooks that wait for the device.
    _register_exit(os.getpid())
    return group
