"""The device's life in this process. The bridge calls `connect` and `compile_program`."""

import atexit
import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

import jax  # noqa: F401  jaxlib's arrays need it, and the worker must not import at exit.
import numpy as np
import torch
import torch_xla.runtime as xr
from jaxlib import _jax, utils, xla_client

from torch_xla_ext._compat import xla
from torch_xla_ext.multicpu import _bridge, cache, dtypes, layout
from torch_xla_ext.multicpu.cluster import Cluster
from torch_xla_ext.multicpu.program import Placed, Program
from torch_xla_ext.multicpu.standby import stand_by
from torch_xla_ext.multicpu.worker import Worker
from torch_xla_ext.utils import futures

# How long pending work gets to finish when the process exits on an exception.
_GRACE_SECONDS = 2.0
_LINGER_SECONDS = 30.0

_JOIN_ALL = """
HloModule join_all
add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT sum = s32[] add(a, b) }
ENTRY main { one = s32[] constant(1)  ROOT count = s32[] all-reduce(one), to_apply=add }
"""


@dataclasses.dataclass(frozen=True)
class Topology:
    process: int
    devices: list[tuple[int, int]]
    type_bytes: list[int]


def _keep_freed_memory() -> None:
    """Have glibc reuse large blocks, as it does for good once it has seen one of this size freed.

    XLA and Gloo allocate scratch memory for each execution. Faulting in fresh pages for it takes
    as long as the collective itself.
    """
    np.empty(31 << 20, np.uint8)


def _connect_all_devices(client: Any, cluster: Cluster) -> None:
    """Connect the group of all devices now, so that it never depends on process 0 later."""
    devices = client.devices()
    options = _jax.CompileOptions()
    options.num_replicas = len(devices)
    options.device_assignment = _jax.DeviceAssignment.create(np.array([[d.id] for d in devices]))
    module = _jax.hlo_module_from_text(_JOIN_ALL).as_serialized_hlo_module_proto()
    executable = cache.compile_or_load(client, _jax.mlir.hlo_to_stablehlo(module), devices, options)
    cluster.meet(",".join(map(str, range(len(devices)))), range(len(cluster.ranks)))
    for shard in executable.execute_sharded([]).disassemble_into_single_device_arrays()[0]:
        shard.block_until_ready()


@contextlib.contextmanager
def _starting_batch_threads() -> Iterator[None]:
    """A thread that is started in this block does not preempt the one that wakes it.

    Gloo's thread would preempt a sender that still holds the connection's lock, and then spin on
    that lock. With no core to spare, that costs a small collective more than a third of its time.
    """
    policy, priority = os.sched_getscheduler(0), os.sched_getparam(0)
    with contextlib.ExitStack() as undo:
        if policy == os.SCHED_OTHER:
            with contextlib.suppress(OSError):  # A sandbox may have no other policy.
                os.sched_setscheduler(0, os.SCHED_BATCH, priority)
                undo.callback(os.sched_setscheduler, 0, policy, priority)
        yield


@_starting_batch_threads()
def _start_worker(place: layout.Layout, siblings: list[Cluster]) -> Worker:
    cluster = Cluster(place, siblings) if place.processes > 1 else None
    # The worker is the device's asynchrony, so the client need not add a thread of its own.
    client = xla_client.make_cpu_client(
        asynchronous=False,
        distributed_client=cluster and cluster.client,
        collectives=cluster and cluster.collectives,
        node_id=place.process,
        num_nodes=place.processes,
        num_devices=place.devices_per_process,
    )
    if cluster:
        _connect_all_devices(client, cluster)
    worker = Worker(client, place, cluster)
    # Daemons, or the interpreter would wait for them before running the hook that stops them.
    threading.Thread(target=worker.serve, name="multicpu-worker", daemon=True).start()
    if cluster:
        args = worker, cluster
        threading.Thread(target=stand_by, args=args, name="multicpu-standby", daemon=True).start()
    return worker


def _start_workers(places: list[layout.Layout]) -> list[Worker]:
    """The cores wait for each other, so all but the first start on threads of their own."""
    siblings: list[Cluster] = []
    first, *rest = (functools.partial(_start_worker, place, siblings) for place in places)
    others = [futures.in_background(start) for start in rest]
    return [first(), *(other.result() for other in others)]


class _Runtime:
    def __init__(self, places: list[layout.Layout]) -> None:
        _keep_freed_memory()
        self._pid = os.getpid()
        _bridge.open(len(places))
        self.workers = _start_workers(places)
        # Started now, since Python 3.12 starts no thread at exit.
        self._exiting = threading.Event()
        self._closer = threading.Thread(target=self._close, name="multicpu-closer", daemon=True)
        self._closer.start()
        # Runs before torch_xla's hook, which waits for the device while it holds the GIL.
        atexit.register(self._shut_down)

    def _close(self) -> None:
        """Close the queue at exit, but only after the launches still on torch_xla's threads.

        Ctrl-C cannot interrupt that wait, so it has a thread of its own.
        """
        self._exiting.wait()
        try:
            xla.wait_for_devices([])
        finally:
            _bridge.close()

    def _shut_down(self) -> None:
        if os.getpid() != self._pid:
            return
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        self._exiting.set()
        try:
            for worker in self.workers:
                worker.ended.wait(_GRACE_SECONDS if crashed else None)
        finally:
            for worker in self.workers:
                if not worker.ended.is_set():
                    abort_collectives("the process is exiting")
                    worker.ended.wait()
            self._closer.join()
        if cluster := self.workers[0].cluster:
            cluster.leave(0 if crashed or cluster.severed else _LINGER_SECONDS)


_runtime: _Runtime | None = None


@contextlib.contextmanager
def _quiet_under_spmd() -> Iterator[None]:
    """Keep jaxlib from warning in each SPMD compile that GSPMD, torch_xla's choice, is deprecated.

    jaxlib 0.7.1 reads the level once, at its first message, and then logs only errors in this
    process. 0.7.2 has a setter. Any level but torch_xla's default is left alone.
    """
    variable = "TF_CPP_MIN_LOG_LEVEL"
    if not xr.is_spmd() or os.environ.get(variable) != "1":
        yield
        return

    def set_level(level: int) -> None:
        os.environ[variable] = str(level)
        if hasattr(utils, "absl_set_min_log_level"):
            utils.absl_set_min_log_level(level)

    set_level(2)
    try:
        yield
    finally:
        set_level(1)


@_quiet_under_spmd()
def connect() -> Topology:
    global _runtime
    layout.take_over_cache()
    place = layout.from_environment()
    if not xr.is_spmd():
        layout.require_assigned_chip(place)
    _bridge.set_memory_limit(layout.memory_limit())
    # SPMD launches on all devices at once.
    has_cores = layout.cores_per_chip() > 1 and not xr.is_spmd()
    _runtime = _Runtime(place.of_each_core() if has_cores else [place])
    cores, devices = len(_runtime.workers), _runtime.workers[0].client.devices()
    owners = [(device.id, device.process_index // cores) for device in devices]
    return Topology(place.process, owners, dtypes.ITEM_BYTES)


@_quiet_under_spmd()
def compile_program(form: str, code: bytes, options: bytes) -> Program:
    assert _runtime is not None
    if form == "mlir":  # XLA_STABLEHLO_COMPILE=1
        stablehlo = _jax.mlir.deserialize_portable_artifact(code)
        code = _jax.mlir.mlir_module_to_xla_computation(stablehlo).as_serialized_hlo_module_proto()
    workers = _runtime.workers
    program = Program(code, options, workers[0].client.device_count())
    placed = [Placed(program, worker.client, worker.place) for worker in workers]
    # This thread's device is the likeliest to run it. Another's worker compiles it if need be.
    program.describe(placed[torch.device(xla.default_device()).index if len(workers) > 1 else 0])
    for worker, each in zip(workers, placed, strict=True):
        worker.programs[program.id] = each
    return program


def abort_collectives(reason: str) -> None:
    if _runtime and (cluster := _runtime.workers[0].cluster):
        cluster.sever(reason)
