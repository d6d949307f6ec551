"""Lightning's Trainer and Fabric."""

from torch_xla_ext.integrations import autoload
from torch_xla_ext.integrations.lightning import packages
from torch_xla_ext.patching.registry import supports
from torch_xla_ext.utils import versions

supports("2.6", "lightning", "lightning_fabric", "pytorch_lightning")


def install() -> None:
    versions.require_supported_torch()
    autoload.register()
    from torch_xla_ext.device import startup, when

    startup.prepare()  # A script may use the device before it makes a Trainer.
    from torch_xla_ext.integrations.lightning import connector, discovery, loaders  # noqa: F401

    when.XLAX_JOB.install()
    packages.ON_IMPORT.install()
