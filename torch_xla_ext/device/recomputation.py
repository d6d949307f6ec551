"""Makes activation checkpointing save memory on XLA, and repeat the device's random draws.

The compiler would see that the recomputation equals the forward pass, and keep the activations of
that. So the values of its inputs pass an optimization barrier. The gradient that it serves passes
the same barrier, which keeps it from running before that gradient exists.

The function gets the very tensors that torch gives it. Only the lazy value beneath each is
exchanged, so attributes, classes, aliases and version counters are as on any other device.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule import ordering


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _on_xla(value: Any) -> list[torch.Tensor]:
    """The XLA tensors in a value, each once. For a wrapper such as DTensor, those that it holds."""
    parts = (part for tensor in _tensors(value) for part in autograd.unwrapped(tensor))
    return [*{id(part): part for part in parts if xla.has_value(part)}.values()]


@contextlib.contextmanager
def _behind_barrier(inputs: Any, gradients: list[torch.Tensor]) -> Iterator[None]:
    """Within the block, the compiler takes the inputs for new values."""
    exchanged = []
    # Selective checkpointing counts the operators, and a subclass may act on them.
    with torch.no_grad(), autograd.without_dispatch_modes(), autograd.without_torch_function():
        if not xla.functionalizes():  # An exchange would cut a view off from its base.
            xla.optimization_barrier(_on_xla((inputs, gradients)))
        elif tensors := _on_xla(inputs):
            copies = [tensor.clone() for tensor in tensors]
            ordering.hold_until(copies, _on_xla(gradients))
            for tensor, copy in zip(tensors, copies, strict=True):
                value, spare = autograd.from_functional(tensor), tensor.new_empty(0)
                xla.replace_value(spare, value)
                xla.replace_value(value, copy)
                exchanged.append((value, spare, xla.tensor_id(value)))
            del copies, copy
    gradients.clear()
    try:
        yield
    finally:
        # Otherwise a weight or a batch would become one more result of the step's program.
        for value, spare, copy_id in reversed(exchanged):
            if xla.tensor_id(value) == copy_id:  # FSDP2 exchanges values too.
                xla.replace_value(value, spare)


class _Recomputed:
    """Calls a function. Every call after the first is a recomputation."""

    def __init__(self, function: Callable[..., Any], extra: int) -> None:
        self._function, self._extra = function, extra
        self._has_run = False
        # What has reached the outputs since the last call. Hooks hold this, and not the function.
        self.gradients: list[torch.Tensor] = []

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        args = args[self._extra :]
        if not self._has_run:
            self._has_run = True
            return self._function(*args, **kwargs)
        with _behind_barrier((args, kwargs), self.gradients):
            return self._function(*args, **kwargs)


def _hides_the_device(args: Any, kwargs: Any) -> bool:
    """torch restores the random state and autocast only for a device that it finds in `args`.

    A function may also reach XLA tensors by keyword, by closure, inside an object or by a move.
    """
    tensors = _tensors(args)
    if not all(tensor.is_cpu for tensor in tensors):
        return False
    if _on_xla(kwargs):
        return True
    return not torch.cuda.is_initialized() and bool(not tensors or xla.tensors_made())


@patch(
    "torch.utils.checkpoint:checkpoint",
    when.IMPORT_TORCH_XLA,
    "Keeps XLA from merging the recomputation with the forward pass, which would save no memory",
    "function",
    "CheckpointFunction _checkpoint_without_reentrant_generator",
)
def _checkpoint(original: Callable[..., Any], /, function: Any, *args: Any, **kwargs: Any) -> Any:
    if not (xla.runtime_started() and torch.is_grad_enabled()) or torch.compiler.is_compiling():
        return original(function, *args, **kwargs)
    needs_device = _hides_the_device(args, kwargs)
    if not (needs_device or _on_xla((args, kwargs))):
        return original(function, *args, **kwargs)
    with autograd.without_dispatch_modes():
        extra = [torch.empty(0, device="xla")] if needs_device else []
    recomputed = _Recomputed(function, len(extra))
    result = original(recomputed, *extra, *args, **kwargs)
    gradients, inputs = recomputed.gradients, _tensors((args, kwargs))

    def note(gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            gradients[:] = [gradient]

    with autograd.without_torch_function():
        for output in _tensors(result):
            if output.grad_fn and xla.holds(output) and not any(output is x for x in inputs):
                output.register_hook(note)
    return result
