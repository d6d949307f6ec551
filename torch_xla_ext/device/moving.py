"""Keeps a Parameter the same object when it moves to XLA or back, as a move to a GPU does.

torch moves one by assigning to its `.data`, which cannot turn a CPU tensor into an XLA tensor. So
`Module.to` makes a new Parameter for each use of an old one. That unties tied weights, drops hooks,
and leaves an earlier optimizer with parameters that the model no longer has. Here the Python object
stays, and the C++ tensor within it is exchanged.
"""

import functools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from torch_xla_ext._compat import tensors, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch

# What a moved tensor was on a device, for as long as a graph or DistributedDataParallel holds that.
# The key has the moved tensor's id, since torch cannot swap a tensor that has weak references.
_left_behind: weakref.WeakValueDictionary[tuple[int, torch.device], Tensor]
_left_behind = weakref.WeakValueDictionary()


def _crosses(tensor: Tensor, data: Tensor) -> bool:
    """Whether torch needs help. Moves of meta tensors make new Parameters on a GPU too."""
    with tensors.without_torch_function():
        if xla.holds(tensor) == xla.holds(data) or tensor.is_meta or data.is_meta:
            return False
        return tensor.is_leaf and not tensors.torch_swaps(tensor, data)


def _refuse_gradient(moved: Tensor, gradient: Tensor) -> None:
    raise RuntimeError(
        f"Expected a parameter on {gradient.device}, where the forward pass used it, but it has "
        f"since moved to {moved.device}. Move the model before the forward pass, or after the "
        "backward pass."
    )


def _exchange(tensor: Tensor, data: Tensor) -> None:
    """Make `tensor` a leaf that holds `data`, with its class, attributes and hooks."""
    # A tensor that comes back is again the one that its graphs and DDP's reducer know.
    if (other := _left_behind.get((id(tensor), data.device))) is not None:
        tensors.revive(other)
        other.requires_grad_(False).data = data
        other.requires_grad_(tensor.requires_grad)
    else:
        other = tensors.leaf(data, tensor.requires_grad)
    torch.clear_autocast_cache()  # It refers weakly to the weights that it has cast.
    try:
        tensors.swap_contents(tensor, other)
    except RuntimeError as error:
        raise RuntimeError(
            f"Cannot move a parameter from {tensor.device} to {data.device}, since C++ code holds "
            "a weak reference to it. Move the model before you hand it to that code."
        ) from error
    _left_behind.pop((id(tensor), data.device), None)
    tensors.reattach_hooks(tensor)
    other.grad = None
    if other.requires_grad:
        # This also keeps `tensor` alive, and so its id unique, while the entry lasts.
        tensors.set_hooks(other, OrderedDict({0: functools.partial(_refuse_gradient, tensor)}))
        _left_behind[id(tensor), other.device] = other


def move(tensor: Tensor, data: Tensor, convert: Callable[[Tensor], Tensor] | None = None) -> None:
    """`tensor.data = data` between XLA and another device. The gradient goes along."""
    if tensors.has_own_dispatch(tensor) or tensors.has_own_dispatch(data):
        raise TypeError(
            f"Cannot move a {type(tensor).__name__} from {tensor.device} to {data.device} in "
            "place. Give its class __tensor_flatten__ and __tensor_unflatten__, or make it there."
        )
    with tensors.without_torch_function(), torch.no_grad():
        if (gradient := tensor.grad) is not None:
            moved = convert(gradient) if convert else gradient.to(data.device, data.dtype)
            if moved.shape != data.shape:
                raise RuntimeError(
                    f"Expected data of the gradient's shape {list(moved.shape)} for a parameter "
                    f"that moves to {data.device}, got {list(data.shape)}. Set its .grad to None."
                )
        _exchange(tensor, data)
        if gradient is not None:
            _exchange(gradient, moved)
            tensor.grad = gradient


@patch(
    "torch.nn.modules.module:Module._apply",
    when.IMPORT_TORCH_XLA,
    "Keeps a module's Parameter objects when it moves to XLA or back, as on a GPU",
    "self fn recurse",
    "children _parameters _buffers",
)
def _apply(
    original: Callable[..., Module],
    self: Module,
    fn: Callable[[Tensor], Tensor],
    recurse: bool = True,
) -> Module:
    for child in self.children() if recurse else ():
        child._apply(fn)
    gradients: set[int] = set()  # Those that have moved with their parameters.

    def convert(tensor: Tensor) -> Tensor:
        if id(tensor) in gradients:
            return tensor
        data = fn(tensor)
        if not _crosses(tensor, data) or not any(tensor is p for p in self._parameters.values()):
            return data
        if torch.__future__.get_overwrite_module_params_on_conversion():
            return data
        move(tensor, data, fn)
        gradients.add(id(tensor.grad))
        return tensor

    return original(self, convert, False)


def _add_setter(_target: str, replacement: Callable[..., None]) -> None:
    """Not on Tensor, whose descriptor is a key in the tables of `__torch_function__` classes."""
    data: Any = Tensor.data

    @opaque
    def setter(parameter: Parameter, value: Tensor) -> None:
        replacement(data.__set__, parameter, value)

    Parameter.data = property(data.__get__, setter)  # type: ignore[assignment]


@patch(
    "torch.nn:Parameter.data",
    when.IMPORT_TORCH_XLA,
    'Lets `parameter.data = parameter.data.to("xla")` move a parameter, and the reverse',
    how=_add_setter,
)
def _set_data(original: Callable[..., None], parameter: Parameter, value: Tensor) -> None:
    if isinstance(value, Tensor) and _crosses(parameter, value):
        move(parameter, value)
    else:
        original(parameter, value)
