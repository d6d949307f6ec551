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

from torch_xla_ext.multicpu import dtypes, translate
from torch_xla_ext.multicpu.layout import Layout
from torch_xla_ext.multicpu.strict import Conduct
from torch_xla_ext.utils import protobuf as pb

_OPTION_OVERRIDES = 7  # A field of CompileOptionsProto.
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
    """The bridge reads `id`, `optimized_module`, `outputs`, `temporary_bytes` and `donated`.

    The compiling thread makes it, and only the worker uses it afterwards.
    """

    def __init__(self, client: Any, place: Layout, module: bytes, options: bytes) -> None:
        self.id = next(_ids)
        self._client = client
        self._options = _without_tpu_options(options)
        _dump(module, self.id)
        self._stablehlo = translate.to_stablehlo(module)
        devices = client.devices()
        spmd = _jax.CompileOptions.ParseFromString(options).num_partitions > 1
        groups = [] if spmd else translate.replica_groups(module, len(devices))
        # A program without collectives is compiled for one device, so that each runs it alone.
        self._alone = not spmd and not groups
        self._executables: dict[int | None, Any] = {}

        self.conduct: Conduct | None = None
        if place.strict and groups:
            owners = [device.process_index for device in devices]
            self.conduct = Conduct.of(module, owners, place.process, place.rank)

        # Whom to wait for before the first run: the name of a meeting, and its processes.
        self.cliques: dict[str, list[int]] = {}
        for group in groups:
            processes = sorted({devices[replica].process_index for replica in group})
            if client.process_index() in processes:
                self.cliques[",".join(map(str, group))] = processes

        first = self._compile(0 if self._alone else None)
        optimized = first.hlo_modules()[0].as_serialized_hlo_module_proto()
        if spmd and (made := translate.replica_groups(optimized, 1)):
            name = hashlib.sha256(repr(made).encode()).hexdigest()
            self.cliques[name] = sorted({device.process_index for device in devices})
        self.optimized_module = translate.with_config(optimized)
        self.outputs = _output_shapes(optimized)
        self.temporary_bytes = first.get_compiled_memory_stats().temp_size_in_bytes
        self.donated = translate.donated_arguments(optimized)

    def _compile(self, only: int | None) -> Any:
        options = _jax.CompileOptions.ParseFromString(self._options)
        options.env_option_overrides = [*options.env_option_overrides, _KEEP_NAN]
        devices = self._client.devices()
        if only is not None:
            devices = [self._client.local_devices()[only]]
            options.num_replicas = 1
            options.device_assignment = _jax.DeviceAssignment.create(np.array([[devices[0].id]]))
        self._executables[only] = self._client.compile_and_load(self._stablehlo, devices, options)
        return self._executables[only]

    def executable(self, devices: list[int]) -> Any:
        """The executable for a launch on these local devices."""
        if self._alone:
            return self._executables.get(devices[0]) or self._compile(devices[0])
        if len(devices) != self._client.local_device_count():
            raise NotImplementedError(
                "MULTICPU runs collectives with one device in each process, or under SPMD, but "
                f"this process has {self._client.local_device_count()}; unset CPU_NUM_DEVICES or "
                "start one process for each device."
            )
        return self._executables[None]
