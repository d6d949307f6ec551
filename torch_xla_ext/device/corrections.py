"""Declares the corrections of wrong values, which act from the import of torch_xla.

A model may be moved and run before there is a group. These modules load near the end of that
import, when torch_xla has all its names but has not yet chosen a default device.
"""

from torch_xla_ext.device import (  # noqa: F401
    autocast,
    backward,
    bound,
    clipping,
    compiling,
    copies,
    executor,
    graph_key,
    inference,
    launching,
    layers,
    local_rank,
    loops,
    moving,
    operators,
    optimizers,
    persistent_cache,
    pinning,
    reads,
    recomputation,
    sampling,
    saving,
    seeding,
    slowness,
    spmd,
    steps,
    threads,
    topology,
    xm,
)
