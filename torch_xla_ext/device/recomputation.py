"""Makes activation checkpointing save memory on XLA.

The compiler would see that the recomputation equals the forward pass, and keep the activations of
that. So the recomputation gets its inputs through an optimization barrier. The gradient that it
serves passes the same barrier, which keeps it from running before that gradient exists.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xla_ext._compat import autograd
from torch_xla_ext.patching.registry import When, patch


def _is_xla(value: object) -> bool:
    """False for the fake tensors that `torch.compile` traces with."""
    if not isinstance(value, torch.Tensor) or value.device.type != "xla":
        return False
    return type(autograd.local(value)) in (torch.Tensor, torch.nn.Parameter)


class _Barrier(torch.autograd.Function):
    """Copies of the inputs that the compiler takes for new values."""

    @staticmethod
    def forward(ctx: Any, gradients: list[torch.Tensor], *inputs: torch.Tensor) -> Any:
        from torch_xla_ext.schedule.ordering import hold_until

        copies = [x.clone() for x in inputs]
        hold_until([*map(autograd.local, copies)], [*map(autograd.local, gradients)])
        pairs = zip(copies, inputs, strict=True)
        ctx.mark_non_differentiable(*(copy for copy, x in pairs if not x.requires_grad))
        ctx.set_materialize_grads(False)
        return tuple(copies)

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        return None, *gradients


class _Recomputed:
    """Calls a function. Every call after the first is a recomputation."""

    def __init__(self, function: Callable[..., Any], extra: int) -> None:
        self._function, self._extra = function, extra
        self._has_run = False
        # What has reached the outputs since the last call. Hooks hold this, and not the function.
        self.gradients: list[torch.Tensor] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = args[self._extra :]
        if self._has_run:
            args, kwargs = self._through_barrier(args, kwargs)
        self._has_run = True
        return self._function(*args, **kwargs)

    def _through_barrier(self, *arguments: Any) -> Any:
        # One copy for each tensor: attention, for one, asks whether its query *is* its key.
        inputs = {id(x): x for x in pytree.tree_leaves(arguments) if _is_xla(x)}
        with autograd.without_dispatch_modes():  # Selective checkpointing counts the operators.
            made = _Barrier.apply(self.gradients, *inputs.values())
        self.gradients.clear()
        return _replaced(arguments, dict(zip(inputs, made, strict=True)))


def _replaced(value: Any, copies: dict[int, torch.Tensor]) -> Any:
    """Only plain containers are rebuilt, and only if need be. Others may keep more state."""
    if type(value) in (tuple, list):
        items = [_replaced(item, copies) for item in value]
        changed = any(new is not old for new, old in zip(items, value, strict=True))
        return type(value)(items) if changed else value
    if type(value) is dict:
        values = [*value.values()]
        replaced = _replaced(values, copies)
        return value if replaced is values else dict(zip(value, replaced, strict=True))
    return copies.get(id(value), value)


@patch(
    "torch.utils.checkpoint:checkpoint",
    When.IMPORT_TORCH,
    "Keeps XLA from merging the recomputation with the forward pass, which would save no memory",
    "function",
    "CheckpointFunction _checkpoint_without_reentrant_generator",
)
def _checkpoint(original: Callable[..., Any], /, function: Any, *args: Any, **kwargs: Any) -> Any:
    inputs = [x for x in pytree.tree_leaves((args, kwargs)) if _is_xla(x)]
    if not (inputs and torch.is_grad_enabled()):
        return original(function, *args, **kwargs)
    # torch saves the random state only of the devices that it finds in the positional arguments.
    extra = [] if any(map(_is_xla, pytree.tree_leaves(args))) else inputs[:1]
    recomputed = _Recomputed(function, len(extra))
    result = original(recomputed, *extra, *args, **kwargs)
    gradients = recomputed.gradients

    def note(gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            gradients[:] = [gradient]

    for output in pytree.tree_leaves(result):
        if _is_xla(output) and output.grad_fn and not any(output is x for x in inputs):
            output.register_hook(note)
    return result
