"""The object that torch_xla finds through the `torch_xla.plugins` entry point.

Every `import torch_xla` loads this module, whatever the device, so it imports little.
"""

import os

from torch_xla.experimental import plugins

from torch_xla_ext.multicpu import layout
from torch_xla_ext.utils import versions


class MultiCpuPlugin(plugins.DevicePlugin):
    def library_path(self) -> str:
        versions.require_supported_torch()
        versions.require_jaxlib("PJRT_DEVICE=MULTICPU")
        from torch_xla_ext.multicpu import _bridge

        return _bridge.__file__

    def physical_chip_count(self) -> int:
        return layout.host_device_count(default=2) // layout.cores_per_chip()

    def host_index(self) -> int:
        return int(os.environ.get("GROUP_RANK", 0))

    def configure_single_process(self) -> None:
        # torch_xla also calls this for a torchrun job with one process on each host.
        if "RANK" not in os.environ:
            os.environ["CPU_NUM_DEVICES"] = str(layout.cores_per_chip())

    def take_over_cache(self) -> None:
        layout.take_over_cache()

    def launches_alone(self) -> bool | None:
        """Whether a subgroup needs no other device. A strict device leaves that to a probe."""
        return None if layout.is_strict() else True

    def abort_collectives(self, reason: str) -> bool:
        """Make running and later collectives fail, which frees a stalled device.

        It strikes all devices of the process. A TPU cannot cancel a program, so a strict device
        does nothing and returns false.
        """
        from torch_xla_ext.multicpu import runtime

        if can_abort := not layout.is_strict():
            runtime.abort_collectives(reason)
        return can_abort
