"""accelerate, and transformers' Trainer on top of it."""

from torch_xla_ext.integrations import autoload
from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.patching.registry import SUPPORTED, supports
from torch_xla_ext.utils import versions

supports("1.10 to 1.16", "accelerate")


def install() -> None:
    try:
        from accelerate.utils import is_torch_xla_available
    except ModuleNotFoundError as error:
        if error.name != "accelerate":
            raise
        raise ModuleNotFoundError(
            f"torch_xla_ext.accelerate needs accelerate {SUPPORTED['accelerate']} but found none, "
            "so run `pip install accelerate`.",
            name="accelerate",
        ) from None
    # With USE_TORCH_XLA=0, accelerate never starts on XLA. Otherwise it always does.
    if not is_torch_xla_available():
        return
    versions.require_supported_torch()
    autoload.register()
    from torch_xla_ext.device import startup
    from torch_xla_ext.device.when import XLAX_JOB
    from torch_xla_ext.integrations.accelerate import (  # noqa: F401
        barriers,
        checkpoints,
        fsdp,
        loader,
        operations,
        optimizers,
        precision,
        saving,
        trainer,
        trainer_checkpoints,
        trainer_seeds,
        training,
    )

    startup.prepare()  # `set_seed` opens the device, and often comes before `Accelerator()`.
    XLAX_JOB.install()
    when.ACCELERATE.install()
