"""Keeps a model's Parameter objects when it moves to XLA, as a move to a GPU does.

`Module.to` makes a new Parameter for each use of an old one. That unties tied weights, and leaves
an optimizer that was made earlier with parameters that the model no longer has.
"""

import contextlib
from collections.abc import Iterator

import torch
from torch.nn import Module, Parameter

from torch_xla_ext._compat import autograd


def _survivor(old: Parameter, new: Parameter) -> Parameter:
    """`old` with the contents of `new`, or else `new`."""
    if new is old or type(old) is not type(new):
        return new
    vars(new).update(vars(old))
    try:
        torch.utils.swap_tensors(old, new)
    except RuntimeError:  # A view, a graph or a weak reference still holds the old contents.
        return new
    # The tensor still lists its hooks, but its new contents do not run them until they are set.
    for name in autograd.HOOK_ATTRIBUTES:
        if (hooks := getattr(old, name)) is not None:
            setattr(old, name, hooks)
    return old


@contextlib.contextmanager
def same_parameters(model: Module) -> Iterator[None]:
    """After a block that moves the model, it has the Parameter objects that it had before."""
    uses = [
        (module, name, parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False)
    ]
    yield
    survivors: dict[Parameter, Parameter] = {}
    for module, name, old in uses:
        new = getattr(module, name, None)
        if isinstance(new, Parameter):
            if old not in survivors:
                survivors[old] = _survivor(old, new)
            if new is not survivors[old]:
                setattr(module, name, survivors[old])
