"""Importing this makes accelerate, and so transformers' Trainer, use xlax on XLA devices."""

from torch_xla_ext.patching import registry as _registry
from torch_xla_ext.utils import versions as _versions

__all__: list[str] = []

try:
    from accelerate.utils import is_torch_xla_available as _starts_on_xla
except ModuleNotFoundError as _error:
    if _error.name != "accelerate":
        raise
    raise ModuleNotFoundError(
        f"torch_xla_ext.accelerate needs accelerate {_registry.SUPPORTED['accelerate']} but "
        "found none, so run `pip install accelerate`.",
        name="accelerate",
    ) from None

# With USE_TORCH_XLA=0, accelerate never starts on XLA. Otherwise it always does.
if _starts_on_xla():
    _versions.require_supported_torch()
    from torch_xla_ext.accelerate import (  # noqa: F401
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
    from torch_xla_ext.bootstrap import chips as _chips
    from torch_xla_ext.patches import autocast as _autocast  # noqa: F401
    from torch_xla_ext.patches import hub_kernels as _hub_kernels  # noqa: F401
    from torch_xla_ext.patches import safetensors as _safetensors  # noqa: F401

    _chips.assign()  # `set_seed` opens the device, and often comes before `Accelerator()`.
    _registry.install(_registry.When.FIRST_USE)  # Under SPMD no group is made.
    _registry.install(_registry.When.ACCELERATE)
