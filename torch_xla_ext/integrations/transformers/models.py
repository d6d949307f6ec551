"""transformers' pretrained models on XLA."""

from collections.abc import Callable
from typing import Any

from torch_xla_ext.device import when
from torch_xla_ext.device.reads import READS_FIRST, require_readable
from torch_xla_ext.patching.registry import patch

_KERNELIZE = "transformers.integrations.hub_kernels:kernelize"


def _is_on_xla(model: Any, device_map: Any = None) -> bool:
    return any(
        str(place).startswith("xla") for place in [model.device, *(device_map or {}).values()]
    )


@patch(
    _KERNELIZE,
    when.IMPORT_TORCH_XLA,
    "Gives a model on XLA torch's own operators. Looking for the hub's kernels would raise",
    "model mode kernel_config device_map",
    "_kernels_device _use_kernels",
    on_import=True,
    feature=_KERNELIZE,
    concerns=lambda model, *args, **kwargs: _is_on_xla(model),
)
def _kernelize(
    original: Callable[..., None],
    model: Any,
    mode: Any = None,
    kernel_config: Any = None,
    device_map: Any = None,
) -> None:
    if not _is_on_xla(model, device_map):
        return original(model, mode, kernel_config, device_map)
    from transformers import KernelConfig

    # This also takes away those that the model got while it was on the CPU.
    original(model, mode, KernelConfig(kernel_mapping={}, inherit_mapping=False), {"": "cpu"})
    model._kernels_device, model._use_kernels = None, False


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
