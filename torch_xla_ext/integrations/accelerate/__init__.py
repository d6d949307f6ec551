"""accelerate's state, collectives, loaders, gradients and checkpoints."""

from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.patching.registry import SUPPORTED, supports

supports("1.10 to 1.16", "accelerate")


def runs_on_xla() -> bool:
    """With USE_TORCH_XLA=0, accelerate never starts on XLA. Otherwise it always does."""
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
    return bool(is_torch_xla_available())


def install() -> None:
    from torch_xla_ext.device import startup
    from torch_xla_ext.device.when import THREADS, XLAX_JOB
    from torch_xla_ext.integrations.accelerate import (  # noqa: F401
        loader,
        operations,
        start,
        threads,
        training,
    )

    startup.prepare()  # `set_seed` opens the device, and often comes before `Accelerator()`.
    XLAX_JOB.install()
    if THREADS.has_come():
        THREADS.install()
    when.ACCELERATE.install()
