"""Lets safetensors save and load XLA tensors, which have no address by which to find the tied."""

import inspect
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import Original, patch, supports
from torch_xla_ext.schedule.rank import current_rank

_MODULE = "safetensors.torch"

supports("0.8", "safetensors")


def _is_xla(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and xla.holds(value)


def _tied_names(tensors: Mapping[str, Any]) -> list[list[str]]:
    """For each XLA tensor, its names. A slice or a transpose counts as a tensor of its own."""
    names: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        if _is_xla(tensor):
            names.setdefault(xla.tensor_id(tensor), []).append(name)
    return list(names.values())


def _involves_xla(*args: Any, **kwargs: Any) -> bool:
    def tensors(value: Any) -> Iterable[Any]:
        return value.state_dict().values() if isinstance(value, torch.nn.Module) else [value]

    return any(_is_xla(x) for value in tree_leaves((args, kwargs)) for x in tensors(value))


def _declare(name: str, why: str, parameters: str, feature: str = "") -> Callable[[Any], Any]:
    return patch(
        f"{_MODULE}:{name}",
        when.IMPORT_TORCH_XLA,
        why,
        parameters,
        on_import=True,
        feature=f"{_MODULE}:{feature or name}",
        concerns=_involves_xla,
    )


_COPIES = "Copies XLA tensors to the host, after one launch for all of them"


@_declare("save", _COPIES, "tensors")
@_declare("save_file", _COPIES, "tensors filename")
def _save(original: Original, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    if not (isinstance(tensors, dict) and (ties := _tied_names(tensors))):
        return original(tensors, *args, **kwargs)
    current_rank().scheduler.flush([tensors[names[0]] for names in ties])
    on_host = dict(tensors)
    for names in ties:  # They stay tied, so that safetensors refuses what it refuses on a GPU.
        on_host.update(dict.fromkeys(names, tensors[names[0]].detach().cpu().contiguous()))
    return original(on_host, *args, **kwargs)


@_declare(
    "_remove_duplicate_names", "Finds tied XLA tensors by their ids", "state_dict", "save_model"
)
def _find_duplicates(original: Original, state_dict: dict[str, Any], **options: Any) -> Any:
    stand_ins = dict(state_dict)
    for names in _tied_names(state_dict):
        stand_ins.update(dict.fromkeys(names, torch.empty(1, device="cpu")))
    return original(stand_ins, **options)


@_declare(
    "load_model",
    "Loads a model that is on XLA, also from a file that holds a tied weight under each name",
    "model filename strict device",
)
def _load_model(original: Original, model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not (ties := _tied_names(model.state_dict())):
        return original(model, *args, **kwargs)
    call = inspect.signature(original).bind(model, *args, **kwargs)
    call.apply_defaults()
    filename = call.arguments["filename"]
    state = pkgutil.resolve_name(f"{_MODULE}:load_file")(filename)
    for names in ties:
        if stored := [name for name in names if name in state]:
            first = state[stored[0]]
            if not all(_same_values(state[name], first) for name in stored[1:]):
                raise RuntimeError(
                    f"The model ties {' and '.join(stored)}, but {filename} holds different values "
                    "for them. Untie them in the model, or load a file that a tied model saved."
                )
            state.update(dict.fromkeys(names, first))
    missing, unexpected = model.load_state_dict(state, strict=call.arguments["strict"])
    return set(missing), unexpected


def _same_values(a: torch.Tensor, b: torch.Tensor) -> bool:
    alike = (a.shape, a.dtype) == (b.shape, b.dtype)
    return alike and torch.allclose(a, b, rtol=0, atol=0, equal_nan=True)


@patch(
    f"{_MODULE}:load_file",
    when.IMPORT_TORCH_XLA,
    'Takes `device="xla"`',
    "filename device",
    on_import=True,
    feature=f"{_MODULE}:load_file",
    concerns=lambda *args, **kwargs: any(map(_names_xla, [*args[1:], *kwargs.values()])),
)
def _load_file(original: Original, filename: Any, device: Any = "cpu", **kwargs: Any) -> Any:
    if not _names_xla(device):
        return original(filename, device, **kwargs)
    return {name: x.to(device) for name, x in original(filename, "cpu", **kwargs).items()}


def _names_xla(device: Any) -> bool:
    return str(device).partition(":")[0] == "xla"
