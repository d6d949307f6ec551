"""Importing this makes Lightning's Trainer and Fabric use xlax on XLA devices.

It imports no Lightning. Each patch waits for its module, so `lightning` and `pytorch_lightning`
both work, imported before this or after.
"""

from torch_xla_ext.patching import registry as _registry
from torch_xla_ext.utils import versions as _versions

__all__: list[str] = []

_versions.require_supported_torch()

from torch_xla_ext.bootstrap import chips as _chips  # noqa: E402
from torch_xla_ext.lightning import connector, discovery, loaders  # noqa: E402, F401

_chips.assign()  # A script may use the device before it makes a Trainer.
_registry.install(_registry.When.LIGHTNING)
