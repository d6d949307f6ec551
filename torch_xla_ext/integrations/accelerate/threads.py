"""Keeps a sibling rank from seeing what accelerate changes for a moment in the whole process."""

import threading
from typing import Any

from torch_xla_ext.device.when import THREADS
from torch_xla_ext.patching.installers import wrap
from torch_xla_ext.patching.registry import Original, patch

_loading = threading.RLock()


@patch(
    "accelerate:state.is_torch_xla_available",
    THREADS,
    "Keeps `bf16` from setting XLA_USE_BF16 on a TPU, even for a moment",
    "check_is_tpu",
    how=wrap,
)
def _hide_tpu(original: Original, check_is_tpu: bool = False) -> bool:
    return not check_is_tpu and bool(original())


@patch(
    "accelerate.utils.dataclasses:KwargsHandler.to_kwargs",
    THREADS,
    "Finds the defaults without emptying the process's environment",
    "self",
    "clear_environment to_dict",
)
def _given_settings(_original: Original, handler: Any) -> dict[str, Any]:
    """Only the handlers of torch.compile and FP8 read variables, and neither works here."""
    unchanged = type(handler)().to_dict().items()
    return dict(setting for setting in handler.to_dict().items() if setting not in unchanged)


@patch(
    "accelerate.utils.other:load",
    THREADS,
    "Ranks take turns, since each load clears the process's list of safe globals",
    "f",
    "clear_safe_globals",
)
def _load(original: Original, *args: Any, **kwargs: Any) -> Any:
    with _loading:
        return original(*args, **kwargs)
