"""The real TPU compiler, for any topology, given what torch_xla would give it."""

import os
import re
from typing import NamedTuple

import numpy as np

from torch_xla_ext.utils import protobuf, versions

# What importing torch_xla adds to LIBTPU_INIT_ARGS on a TPU, and on a v5.
_FLAGS = {
    "xla_tpu_use_enhanced_launch_barrier": "false",
    "xla_latency_hiding_scheduler_rerun": "1",
    "xla_tpu_prefer_async_allgather_to_allreduce": "true",
    "xla_tpu_enable_flash_attention": "false",
}
_V5_FLAGS = {"xla_enable_async_all_gather": "true", "xla_enable_async_collective_permute": "true"}
# Several groups, listed or as an iota of [groups, members].
_SUBGROUPS = re.compile(r"replica_groups=(\{\{[\d,]+\},|\[(?!1,)\d+,)")


class Compiled(NamedTuple):
    text: str  # The optimized HLO.
    temporary_bytes: int


def _set_environment(topology: str) -> None:
    # Without the first three, libtpu asks a cloud metadata server about this machine.
    os.environ["TPU_SKIP_MDS_QUERY"] = "1"
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("ALLOW_MULTIPLE_LIBTPU_LOAD", "1")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")
    given = os.environ.get("LIBTPU_INIT_ARGS", "")
    flags = _FLAGS | _V5_FLAGS if topology.startswith("v5") else _FLAGS
    added = [f"--{name}={value}" for name, value in flags.items() if name not in given]
    os.environ["LIBTPU_INIT_ARGS"] = " ".join([*given.split(), *added])


class TpuCompiler:
    """libtpu reads its flags once, so a process should make only one."""

    def __init__(self, topology: str) -> None:
        versions.require_jaxlib("Compiling for a TPU topology")
        if not versions.installed("libtpu"):
            raise ImportError(
                "Compiling for a TPU topology needs libtpu, so run `pip install libtpu==0.0.21`."
            )
        _set_environment(topology)
        import libtpu
        from jaxlib import _jax, xla_client

        from torch_xla_ext.cli.tpu import _libtpu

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
        options = _jax.CompileOptions()
        options.num_replicas = len(devices)
        options.device_assignment = _jax.DeviceAssignment.create(
            np.array([[device.id] for device in devices])
        )
        self._options = options.SerializeAsString()
        self._parse = _jax.HloModule.from_serialized_hlo_module_proto
        self._compiler = _libtpu.Compiler(libtpu.get_library_path(), topology, config)

    def compile(self, module: bytes) -> Compiled:
        """Compile an HloModuleProto. Raises RuntimeError with the compiler's reason."""
        optimized, temporary = self._compiler.compile(module, self._options)
        return Compiled(self._parse(protobuf.submessage(optimized, 1)).to_string(), temporary)

    def judge(self, module: bytes) -> None:
        """Raise if the compiler refuses it, or makes a subgroup wait for the other chips."""
        for line in self.compile(module).text.splitlines():
            if '"barrier_type":"GLOBAL"' in line and _SUBGROUPS.search(line):
                raise RuntimeError(f"a subgroup would wait for all chips in {line.strip()[:300]}")
