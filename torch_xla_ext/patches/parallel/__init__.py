"""DTensor and what is built on it, for ranks that have one XLA device each.

These modules continue torch's own classes, so they use the private attributes of those.
"""

from torch_xla_ext.patches.parallel import (  # noqa: F401
    batch_norm,
    checkpoints,
    collectives,
    context,
    refusals,
    training,
)
from torch_xla_ext.utils import versions

if not versions.is_torch_2_8():
    from torch_xla_ext.patches.parallel import dispatch, fsdp, operators, placements, random  # noqa: F401
