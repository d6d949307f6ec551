"""Picks the device for the ranks that a command starts."""

import os

from torch_xla_ext.utils import versions


def present_device() -> str:
    """What torch_xla would choose. Its import sets variables that the ranks must set themselves."""
    before = dict(os.environ)
    os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_SELECT_DEFAULT_DEVICE="0")
    try:
        from torch_xla_ext._compat import xla

        if xla.found_libtpu and xla.tpu.num_available_chips():
            return "TPU"
        return "NEURON" if xla.found_neuron else "MULTICPU"
    finally:
        os.environ.clear()
        os.environ.update(before)


def prepare_environment() -> None:
    """Set the variables that ranks inherit. Raises ImportError if the install does not fit."""
    versions.require_supported_torch()
    if not os.environ.get("PJRT_DEVICE"):
        os.environ["PJRT_DEVICE"] = present_device()
    if os.environ["PJRT_DEVICE"] == "MULTICPU":
        versions.require_jaxlib("PJRT_DEVICE=MULTICPU")
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
