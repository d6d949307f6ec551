"""Makes accelerate write from XLA the files that it writes from a GPU, and read them back."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch_xla.core.xla_model as xm
from accelerate.utils import RNG_STATE_NAME, clean_state_dict_for_safetensors, load

from torch_xla_ext._compat import xla
from torch_xla_ext.integrations.accelerate import shared_seed, when
from torch_xla_ext.patching.registry import patch

_Original = Callable[..., Any]
_SAVE = "accelerate.utils.other:save"


@patch(
    "accelerate.utils.modeling:id_tensor_storage",
    when.ACCELERATE,
    "Finds tied XLA tensors by their ids, since they have no address",
    "tensor",
    "data_ptr",
    feature=_SAVE,
)
def _identify(original: _Original, tensor: torch.Tensor) -> Any:
    if not xla.holds(tensor):
        return original(tensor)
    return tensor.device, xla.tensor_id(tensor), tensor.nbytes


@patch(
    _SAVE,
    when.ACCELERATE,
    "Writes a tied weight once, without which a tied model on a CPU or GPU refuses the file",
    "obj f save_on_each_node safe_serialization",
    "_maybe_convert_to_cpu clean_state_dict_for_safetensors",
)
def _save(
    original: _Original,
    obj: Any,
    f: Any,
    save_on_each_node: bool = False,
    safe_serialization: bool = False,
) -> None:
    # accelerate does this only after the copy to the host, which unties them.
    if safe_serialization and isinstance(obj, OrderedDict):
        obj = clean_state_dict_for_safetensors(obj.copy())
    original(obj, f, save_on_each_node, safe_serialization)


@patch(
    "accelerate.checkpointing:save_accelerator_state",
    when.ACCELERATE,
    "Also saves the seed of DTensors' random values",
    "output_dir model_states optimizers schedulers dataloaders process_index",
    "get_rng_state",
)
def _save_state(original: _Original, *args: Any, **kwargs: Any) -> Any:
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    folder = original(*args, **kwargs)
    shared_seed.save(arguments["output_dir"], arguments["process_index"])
    return folder


@patch(
    "accelerate.checkpointing:load_accelerator_state",
    when.ACCELERATE,
    'Restores the device\'s seed, and reads to the host even with `map_location="on_device"`',
    "input_dir models optimizers schedulers dataloaders process_index scaler map_location",
    "load_state_dict",
)
def _load_state(original: _Original, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(original).bind(*args, **kwargs)
    if call.arguments.get("map_location") == "on_device":
        call.arguments["map_location"] = "cpu"  # `load_state_dict` copies to the device.
    attributes = original(*call.args, **call.kwargs)
    # accelerate 1.10 gives up in silence before it comes to this seed, if there is no GPU.
    folder, rank = call.arguments["input_dir"], call.arguments["process_index"]
    path = Path(folder, f"{RNG_STATE_NAME}_{rank}.pkl")
    if path.exists() and (seed := load(path).get("xm_seed")) is not None:
        xm.set_rng_state(seed)
    shared_seed.load(folder, rank)
    return attributes
