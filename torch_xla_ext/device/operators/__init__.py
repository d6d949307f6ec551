"""Corrections to torch's tensor operators on XLA tensors."""

from torch_xla_ext.device.operators import (  # noqa: F401
    arithmetic,
    extremes,
    factories,
    indexing,
    linalg,
    reductions,
    shapes,
)
