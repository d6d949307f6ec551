"""A program that torch_xla asked to compile, as XLA:CPU executables."""

import hashlib
import itertools
import math
import os
import re
from pathlib import Path
from typing import Any

import numpy as np
from jaxlib import _jax

from torch_xla_ext.multicpu import cache, dtypes, translate
from torch_xla_ext.multicpu.layout import Layout
from torch_xla_ext.multicpu.strict import Conduct
from torch_xla_ext.utils import protobuf as pb

_OPTION_OVERRIDES = 7  # A field of CompileOptionsProto.
_MODULE_NAME = 1  # A field of HloModuleProto.
_KEEP_NAN = "xla_cpu_enable_fast_min_max", False  # In a maximum, as a TPU does.
_ids = itertools.count()


def _output_shapes(module: bytes) -> list[tuple[int, tuple[int, ...], int]]:
    result = _jax.XlaComputation(module).program_shape().result_shape()
    found = []
    for shape in result.tuple_shapes() if result.is_tuple() else [result]:
        if not shape.is_static():
            raise NotImplementedError(
                f"MULTICPU cannot return the dynamic shape {shape}; unset XLA_EXPERIMENTAL."
            )
        dtype, dims = shape.numpy_dtype(), shape.dimensions()
        found.append((dtypes.CODES[dtype], dims, math.prod(dims) * dtype.itemsize))
    return found


def _dump(module: bytes, number: int) -> None:
    """XLA's own dumps show a reduce-scatter only after its replacement, so add the original."""
    flag = re.search(r"--xla_dump_to=(\S+)", os.environ.get("XLA_FLAGS", ""))
    if flag and flag[1] != "-" and b"reduce-scatter" in module:
        os.makedirs(flag[1], exist_ok=True)
        text = _jax.XlaComputation(module).as_hlo_text()
        path = Path(flag[1], f"multicpu_{number:04}.before_optimizations.txt")
        path.write_text(f"// As torch_xla gave it to MULTICPU. Dump version 1.\n{text}")


def _without_tpu_options(options: bytes) -> bytes:
    """XLA:CPU refuses the overrides that only libtpu knows, which change no value."""
    overrides = pb.submessages(options, _OPTION_OVERRIDES)
    kept = [pair for pair in overrides if not pb.submessage(pair, 1).startswith(b"xla_tpu_")]
    return pb.replace(options, (_OPTION_OVERRIDES, kept))


class Program:
    """The bridge reads `id`, `optimized_module`, `outputs`, `temporary_bytes` and `donated`."""

    def __init__(self, module: bytes, options: bytes, replicas: int) -> None:
        self.id, self.module = next(_ids), module
        self._options = _without_tpu_options(options)
        _dump(module, self.id)
        self._stablehlo = translate.to_stablehlo(module)
        self.spmd = _jax.CompileOptions.ParseFromString(options).num_partitions > 1
        self.groups = [] if self.spmd else translate.replica_groups(module, replicas)

    def compile(self, client: Any, only: Any | None) -> Any:
        """For one device, or for all devices of the job."""
        options = _jax.CompileOptions.ParseFromString(self._options)
        options.env_option_overrides = [*options.env_option_overrides, _KEEP_NAN]
        if only:
            options.num_replicas = 1
            options.device_assignment = _jax.DeviceAssignment.create(np.array([[only.id]]))
        devices = [only] if only else client.devices()
        name = pb.submessage(self.module, _MODULE_NAME)
        return cache.compile_or_load(client, self._stablehlo, devices, options, name)

    def describe(self, placed: "Placed") -> None:
        """Compile it for that client, and note what the bridge needs."""
        first = placed.compiled(placed.place.core)
        optimized = first.hlo_modules()[0].as_serialized_hlo_module_proto()
        if self.spmd and (made := translate.replica_groups(optimized, 1)):
            name = hashlib.sha256(repr(made).encode()).hexdigest()
            placed.cliques[name] = list(range(placed.place.processes))
        self.optimized_module = translate.with_config(optimized)
        self.outputs = _output_shapes(optimized)
        self.temporary_bytes = first.get_compiled_memory_stats().temp_size_in_bytes
        self.donated = translate.donated_arguments(optimized)


class Placed:
    """A program on one client. The compiling thread makes it, and then only the worker uses it."""

    def __init__(self, program: Program, client: Any, place: Layout) -> None:
        if program.spmd and place.cores > 1:
            raise RuntimeError(
                "With MULTICPU_DEVICES_PER_PROCESS=2, call xr.use_spmd() before the first use of "
                "the device."
            )
        self._program, self._client, self.place = program, client, place
        # A program without collectives is compiled for one device, so that each runs it alone.
        self._alone = not program.spmd and not program.groups
        self._executables: dict[int | None, Any] = {}
        owners = [device.process_index for device in client.devices()]

        self.conduct: Conduct | None = None
        if place.strict and program.groups:
            self.conduct = Conduct.of(program.module, owners, place.process, place.rank)

        # Whom to wait for before the first run: the name of a meeting, and its processes.
        self.cliques: dict[str, list[int]] = {}
        for group in program.groups:
            if place.process in (processes := sorted({owners[replica] for replica in group})):
                self.cliques[",".join(map(str, group))] = processes

    def compiled(self, device: int) -> Any:
        if (key := device if self._alone else None) not in self._executables:
            only = self._client.local_devices()[device - self.place.core] if self._alone else None
            self._executables[key] = self._program.compile(self._client, only)
        return self._executables[key]

    def executable(self, devices: list[int]) -> Any:
        """The executable for a launch on these local devices."""
        if not self._alone and len(devices) != self.place.devices_per_process:
            raise NotImplementedError(
                "MULTICPU runs collectives with one device in each process, or under SPMD, but "
                f"this process has {self.place.devices_per_process}; unset CPU_NUM_DEVICES, start "
                "one process for each device, or set MULTICPU_DEVICES_PER_PROCESS=2."
            )
        return self.compiled(devices[0])
