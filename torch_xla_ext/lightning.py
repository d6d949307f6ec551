"""Importing this makes Lightning's Trainer and Fabric use xlax on XLA devices.

It imports no Lightning. Each patch waits for its module, so `lightning` and `pytorch_lightning`
both work, imported before this or after.
"""

from torch_xla_ext.integrations.lightning import install as _install

__all__: list[str] = []

_install()
