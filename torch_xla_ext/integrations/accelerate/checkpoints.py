"""Makes accelerate write from XLA the files that it writes from a GPU, and read them back."""

from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
import torch_xla
import torch_xla.core.xla_model as xm
from accelerate import PartialState
from accelerate.utils import RNG_STATE_NAME, clean_state_dict_for_safetensors, load

from torch_xla_ext._compat import xla
from torch_xla_ext.device.reads import READS_FIRST, require_readable
from torch_xla_ext.integrations.accelerate import fsdp, shared_seed, when
from torch_xla_ext.patching.registry import Original, patch

_ACCELERATOR = "accelerate.accelerator:Accelerator"
_SAVE = "accelerate.utils.other:save"


@patch(
    "accelerate.utils.modeling:id_tensor_storage",
    when.ACCELERATE,
    "Finds tied XLA tensors by their ids, since they have no address",
    "tensor",
    "data_ptr",
    feature=_SAVE,
)
def _identify(original: Original, tensor: torch.Tensor) -> Any:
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
    original: Original,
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
    f"{_ACCELERATOR}.save_state",
    when.ACCELERATE,
    READS_FIRST,
    "self output_dir",
    "_models _optimizers automatic_checkpoint_naming wait_for_everyone",
)
def _save_state(original: Original, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A hook would come too late, after accelerate has deleted the oldest checkpoint."""
    if fsdp.is_on():  # As accelerate does for XLA, so that the saved seed is the next step's.
        torch_xla.sync()
    weights = [[*model.parameters(), *model.buffers()] for model in self._models]
    require_readable([weights, [list(each.state.values()) for each in self._optimizers]])
    if self.project_configuration.automatic_checkpoint_naming:
        self.wait_for_everyone()  # accelerate's own barrier also comes after that.
    return original(self, *args, **kwargs)


@patch(f"{_ACCELERATOR}.save_model", when.ACCELERATE, READS_FIRST, "self model save_directory")
def _save_model(original: Original, self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    require_readable([*model.parameters(), *model.buffers()])
    return original(self, model, *args, **kwargs)


def save_seeds(_models: Any, _weights: Any, folder: str) -> None:
    shared_seed.save(folder, PartialState().process_index)


def load_seeds(_models: Any, folder: str) -> None:
    rank = PartialState().process_index
    # accelerate 1.10 gives up in silence before it comes to this seed, if there is no GPU.
    path = Path(folder, f"{RNG_STATE_NAME}_{rank}.pkl")
    if path.exists() and (seed := load(path).get("xm_seed")) is not None:
        xm.set_rng_state(seed)
    shared_seed.load(folder, rank)
