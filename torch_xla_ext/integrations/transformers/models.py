"""transformers' pretrained models on XLA."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext.device import when
from torch_xla_ext.device.reads import READS_FIRST, require_readable
from torch_xla_ext.patching.registry import patch

_TRAIN = "transformers.modeling_utils:PreTrainedModel.train"


def _has_kernels_on_xla(model: Any, *args: Any, **kwargs: Any) -> bool:
    return bool(getattr(model, "use_kernels", False)) and model.device.type == "xla"


@patch(
    _TRAIN,
    when.IMPORT_TORCH_XLA,
    "Gives a model on XLA torch's own operators. Looking for the hub's kernels would raise",
    "self mode",
    "use_kernels",
    on_import=True,
    feature=_TRAIN,
    concerns=_has_kernels_on_xla,
)
def _train(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    # In transformers 4 a model has kernels only if the script asked for them.
    if _has_kernels_on_xla(self) and hasattr(self, "reset_kernels"):
        # The reset looks for kernels too, on the device that this attribute names.
        self._kernels_device = torch.device("cpu")
        self.reset_kernels()
        del self._kernels_device
    return original(self, *args, **kwargs)


_PRETRAINED = "transformers.modeling_utils:PreTrainedModel.save_pretrained"


@patch(
    _PRETRAINED,
    when.IMPORT_TORCH_XLA,
    READS_FIRST,
    "self save_directory is_main_process state_dict",
    on_import=True,
    feature=_PRETRAINED,
    concerns=lambda model, *args, **kwargs: model.device.type == "xla",
)
def _save_pretrained(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
    given = args[2] if len(args) > 2 else kwargs.get("state_dict")
    require_readable([*self.parameters(), *self.buffers()] if given is None else given)
    return original(self, *args, **kwargs)
