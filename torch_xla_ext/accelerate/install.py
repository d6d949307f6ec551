"""Applies all patches to accelerate, or none."""

import functools

from torch_xla_ext import _versions
from torch_xla_ext.accelerate import patching


@functools.cache
def install() -> None:
    try:
        from accelerate.utils import is_torch_xla_available
    except ModuleNotFoundError as error:
        if error.name != "accelerate":
            raise
        raise ModuleNotFoundError(
            f"torch_xla_ext.accelerate needs accelerate {patching.SUPPORTED['accelerate']} but "
            "found none, so run `pip install accelerate`.",
            name="accelerate",
        ) from None
    # With USE_TORCH_XLA=0, accelerate never starts on XLA. Otherwise it always does.
    if not is_torch_xla_available():
        return
    _versions.require_supported_torch()
    from torch_xla_ext.accelerate import (
        loader,
        meetings,
        operations,
        optimizers,
        state,
        trainer,
        training,
    )

    parts = (state, operations, loader, optimizers, training, meetings, trainer)
    patching.apply(*(patch for part in parts for patch in part.PATCHES))
    loader.forward_attributes()
    trainer.drop_group_warning()
