"""Puts a pretrained model on this rank's device wherever transformers would choose a GPU."""

from typing import Any

import torch

from torch_xla_ext.device.index import index_of, own_index
from torch_xla_ext.integrations.accelerate import when
from torch_xla_ext.integrations.accelerate.state import group, xla_is_accelerator
from torch_xla_ext.patching.registry import Original, patch


def _resolve(place: Any) -> Any:
    """The XLA device, if this names it. transformers 4 takes any index for a GPU's."""
    is_index = isinstance(place, int) and place >= 0 and xla_is_accelerator()
    if is_index or str(place).startswith("xla"):
        index = own_index(index_of(place))
        return torch.device(f"xla:{index}" if index else "xla")
    return place


@patch(
    "transformers.modeling_utils:_get_device_map",
    when.ACCELERATE,
    '`device_map="auto"` and an index mean this rank\'s device',
    "model device_map max_memory",
    on_import=True,
)
def _device_map(original: Original, model: Any, device_map: Any, limits: Any, *args: Any) -> Any:
    # The other devices of the host belong to other ranks, so there is nothing to balance.
    if isinstance(device_map, str) and limits is None and xla_is_accelerator():
        device_map = {"": "xla"}
    places = original(model, device_map, limits, *args)
    return {name: _resolve(place) for name, place in places.items()}


@patch(
    "accelerate.hooks:attach_align_device_hook_on_blocks",
    when.ACCELERATE,
    "Keeps offloaded weights from counting as tied to an XLA weight. The address of both is 0",
    "module execution_device",
)
def _offload(original: Original, *args: Any, **kwargs: Any) -> None:
    (kwargs.get("tied_params_map") or {}).pop(0, None)
    original(*args, **kwargs)


def _in_group(original: Original, *args: Any, **kwargs: Any) -> Any:
    if xla_is_accelerator():
        group()
    return original(*args, **kwargs)


for _target in [
    "transformers.distributed.utils:_ensure_torch_distributed",
    "transformers.integrations.tensor_parallel:initialize_tensor_parallelism",
]:
    patch(_target, when.ACCELERATE, "Makes the xlax group for `tp_plan`", on_import=True)(_in_group)


@patch(
    "transformers.modeling_utils:_load_state_dict_into_meta_model",
    when.ACCELERATE,
    "Under `tp_plan`, uploads what transformers 4 would have safetensors read straight onto a GPU",
    "model state_dict",
    on_import=True,
)
def _load_file(original: Original, model: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(model, *args, **kwargs)
    if getattr(kwargs.get("device_mesh"), "device_type", None) == "xla":
        model._apply(lambda x: x.to("xla") if x.is_cpu else x)  # Later files' weights are on meta.
    return result


@patch(
    "transformers.pipelines.base:Pipeline.__init__",
    when.ACCELERATE,
    "Moves the model to an XLA `device`, which transformers ignores once there is a group",
    "self model",
    on_import=True,
)
def _pipeline(original: Original, self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
    asked = kwargs.get("device")
    device = _resolve(model.device if asked is None else asked)
    if str(device).startswith("xla") and getattr(model, "hf_device_map", None) is None:
        kwargs["device"] = model.to(device).device
    original(self, model, *args, **kwargs)
