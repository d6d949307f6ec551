"""Corrections to torch's tensor operators on XLA tensors."""

from torch_xla_ext.device.operators import (  # noqa: F401
    arithmetic,
    composites,
    extremes,
    factories,
    indexing,
    linalg,
    reductions,
    shapes,
)
