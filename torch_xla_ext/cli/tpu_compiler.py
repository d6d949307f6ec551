"""The real TPU compiler, for any topology, on a machine with no TPU."""

import math
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from torch_xla_ext import hlo
from torch_xla_ext.hlo.builder import TYPES
from torch_xla_ext.hlo.lowering import (
    ALL_GATHER,
    BROADCAST,
    LOWERINGS,
    REDUCE_SCATTER,
    SCATTER,
    Lowering,
)
from torch_xla_ext.objects import plan
from torch_xla_ext.utils import versions


def _collective(
    lowering: Lowering, type: str, slot: tuple[int, ...], groups: Any, op: str | None, **form: bool
) -> hlo.Collective:
    whole = (len(groups[0]) * slot[0], *slot[1:])
    sides = [(whole if per_rank else slot,) for per_rank in (lowering.scatters, lowering.gathers)]
    return hlo.Collective(lowering, type, sides[0], sides[1], groups, op, **form)


def _operators(type: str) -> list[str]:
    ops = ["sum", "product", "min", "max"] + ["avg"] * (type != "pred")
    return ops + ["band", "bor", "bxor"] * ("f" not in type)


def lowerings(replicas: int) -> Iterator[tuple[str, str, hlo.Program]]:
    """Every form of program that xlax launches, with a name and an element type."""
    world = (tuple(range(replicas)),)
    strided = tuple(tuple(range(first, replicas, 2))[::-1] for first in range(2))
    ring = math.gcd(replicas, 4)  # Large parts have forms of their own in small groups.
    rings = tuple(tuple(range(first, first + ring)) for first in range(0, replicas, ring))
    for type in TYPES:
        for kind in LOWERINGS:
            plain = "sum" if kind.reduces else None
            for op in _operators(type) if plain else [plain]:
                yield (
                    f"{kind.name} {op or ''}".strip(),
                    type,
                    _collective(kind, type, (6,), world, op),
                )
            # The token and the groups are the same code for every operator.
            groups = strided if replicas % 2 == 0 and replicas > 2 else world
            program = _collective(kind, type, (6,), groups, plain, chained=True)
            yield f"{kind.name}, fused subgroup", type, program
            program = _collective(kind, type, (3, 130), world, plain, shaped=True)
            yield f"{kind.name}, wide rows", type, program
        bulk = (2048 * 8 // TYPES[type][1] + 1, 128)
        yield "scatter, large", type, _collective(SCATTER, type, bulk, rings, None, shaped=True)
        if "f" in type:  # Floats that fill whole rows go as a matrix.
            program = _collective(REDUCE_SCATTER, type, (1024,), world, "sum", chained=True)
            yield "reduce_scatter, whole rows", type, program
            program = _collective(REDUCE_SCATTER, type, bulk, rings, "max", shaped=True)
            yield "reduce_scatter max, large", type, program
        yield "padding", type, hlo.Regroup(type, ((2, 3),), ((12,),), (2, 0, 4), (4, 4, 4))
        yield (
            "unpadding",
            type,
            hlo.Regroup(type, ((12,),), ((2,), (0,), (4,)), (4, 4, 4), (2, 0, 4)),
        )
        yield "conversion", type, hlo.Convert(hlo.Array("f32", (6,)), type)
    for size in plan.BUCKETS:
        for kind in (ALL_GATHER, BROADCAST, SCATTER):
            if kind is BROADCAST or plan.pieces(size, replicas) == [size]:
                program = _collective(kind, "u8", (size,), world, None)
                yield f"objects, {kind.name} of {size >> 10} KiB", "u8", program


class TpuCompiler:
    def __init__(self, topology: str) -> None:
        versions.require_jaxlib("Compiling for a TPU topology")
        if not versions.installed("libtpu"):
            raise ImportError(
                "Compiling for a TPU topology needs libtpu, so run `pip install libtpu==0.0.21`."
            )
        # Without the first three, libtpu asks a cloud metadata server about this machine.
        os.environ["TPU_SKIP_MDS_QUERY"] = "1"
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
        os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
        os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
        import libtpu
        from jaxlib import _jax, xla_client

        if not xla_client.pjrt_plugin_loaded("tpu"):
            xla_client.load_pjrt_plugin_dynamically("tpu", libtpu.get_library_path())
            xla_client.initialize_pjrt_plugin("tpu")
        # These chips run their two cores as one device, but by default compile as two.
        paired = topology.startswith(("v4:", "v5p:"))
        config = {"chip_config_name": "megacore"} if paired else {}
        try:
            slice = xla_client.make_tfrt_tpu_c_api_device_topology(topology, **config)
        except _jax.XlaRuntimeError as error:
            raise ValueError(
                f"Expected a topology such as v4:2x2x1, v5e:4x4 or v6e:16x16, "
                f"got {topology!r}: {error}"
            ) from None
        devices = slice._make_compile_only_devices()
        self.replicas = len(devices)
        self._jax, self._client = _jax, devices[0].client
        self._devices = xla_client.DeviceList(tuple(devices))
        self._options = _jax.CompileOptions()
        self._options.num_replicas = len(devices)
        assignment = np.array([[device.id] for device in devices])
        self._options.device_assignment = _jax.DeviceAssignment.create(assignment)

    def compile(self, module: bytes) -> Any:
        stablehlo = self._jax.mlir.hlo_to_stablehlo(module)
        return self._client.compile(stablehlo, self._devices, self._options)
