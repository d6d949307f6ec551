"""Picks the device for the ranks that a command starts."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from torch_xla_ext.bootstrap import chips
from torch_xla_ext.utils import versions


@contextlib.contextmanager
def _torch_xla() -> Iterator[Any]:
    """Its import sets variables that the ranks must set themselves, so they are put back."""
    before = dict(os.environ)
    os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_SELECT_DEFAULT_DEVICE="0")
    # With chips on the bus and no metadata server, the import needs some type, to pick flags by.
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    try:
        from torch_xla_ext._compat import xla

        yield xla
    finally:
        os.environ.clear()
        os.environ.update(before)


def present_device() -> str:
    """What torch_xla would choose, except that chips without libtpu raise ImportError."""
    with _torch_xla() as xla:
        if count := xla.tpu.num_available_chips():
            if not xla.found_libtpu:
                chips.refuse_without_libtpu(count)
            return "TPU"
        return "NEURON" if xla.found_neuron else "MULTICPU"


def prepare_environment(processes: int = 1) -> None:
    """Set the variables that this host's ranks inherit.

    Raises ImportError if the install does not fit, and ValueError if the device does not.
    """
    versions.require_supported_torch()
    if not os.environ.get("PJRT_DEVICE"):
        os.environ["PJRT_DEVICE"] = present_device()
    if os.environ["PJRT_DEVICE"] == "MULTICPU":
        versions.require_jaxlib("PJRT_DEVICE=MULTICPU")
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
    elif os.environ["PJRT_DEVICE"] == "TPU":
        with _torch_xla() as xla:
            if not xla.found_libtpu:
                chips.refuse_without_libtpu(xla.tpu.num_available_chips())
            if processes > 1:
                chips.require_count(processes, xla.tpu.num_local_processes())
