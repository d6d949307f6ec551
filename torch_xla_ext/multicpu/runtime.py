"""The device's life in this process. The bridge calls `connect` and `compile_program`."""

import atexit
import dataclasses
import os
import sys

import jax  # noqa: F401  jaxlib's arrays need it, and the worker must not import at exit.
import numpy as np
from jaxlib import _jax, xla_client

from torch_xla_ext.multicpu import _bridge, dtypes, layout
from torch_xla_ext.multicpu.cluster import Cluster
from torch_xla_ext.multicpu.program import Program
from torch_xla_ext.multicpu.worker import Worker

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


class _Runtime:
    def __init__(self, place: layout.Layout) -> None:
        self._pid = os.getpid()
        self.cluster = Cluster(place) if place.processes > 1 else None
        # The worker is the device's asynchrony, so the client need not add a thread of its own.
        self.client = xla_client.make_cpu_client(
            asynchronous=False,
            distributed_client=self.cluster and self.cluster.client,
            collectives=self.cluster and self.cluster.collectives,
            node_id=place.process,
            num_nodes=place.processes,
            num_devices=place.devices_per_process,
        )
        if self.cluster:
            self._connect_all_devices(self.cluster, place.processes)
        self.worker = Worker(self.client, self.cluster)
        self.worker.start()
        # Runs before torch_xla's hook, which waits for the device while it holds the GIL.
        atexit.register(self._shut_down)

    def _connect_all_devices(self, cluster: Cluster, processes: int) -> None:
        """Connect the group of all devices now, so that it never depends on process 0 later."""
        devices = self.client.devices()
        options = _jax.CompileOptions()
        options.num_replicas = len(devices)
        options.device_assignment = _jax.DeviceAssignment.create(
            np.array([[d.id] for d in devices])
        )
        module = _jax.hlo_module_from_text(_JOIN_ALL).as_serialized_hlo_module_proto()
        executable = self.client.compile_and_load(
            _jax.mlir.hlo_to_stablehlo(module), devices, options
        )
        cluster.meet(",".join(map(str, range(len(devices)))), range(processes))
        for shard in executable.execute_sharded([]).disassemble_into_single_device_arrays()[0]:
            shard.block_until_ready()

    def _shut_down(self) -> None:
        if os.getpid() != self._pid:
            return
        crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
        _bridge.close()
        try:
            self.worker.join(_GRACE_SECONDS if crashed else None)
        finally:
            if self.worker.is_alive():
                abort_collectives("the process is exiting")
                self.worker.join()
        if self.cluster:
            self.cluster.leave(0 if crashed or self.cluster.severed else _LINGER_SECONDS)


_runtime: _Runtime | None = None


def connect() -> Topology:
    global _runtime
    _runtime = _Runtime(layout.from_environment())
    devices = [(device.id, device.process_index) for device in _runtime.client.devices()]
    return Topology(_runtime.client.process_index(), devices, dtypes.ITEM_BYTES)


def compile_program(form: str, code: bytes, options: bytes) -> Program:
    assert _runtime is not None
    if form == "mlir":  # XLA_STABLEHLO_COMPILE=1
        stablehlo = _jax.mlir.deserialize_portable_artifact(code)
        code = _jax.mlir.mlir_module_to_xla_computation(stablehlo).as_serialized_hlo_module_proto()
    program = Program(_runtime.client, code, options)
    _runtime.worker.programs[program.id] = program
    return program


def abort_collectives(reason: str) -> None:
    if _runtime and _runtime.cluster:
        _runtime.cluster.sever(reason)
