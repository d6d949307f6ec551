"""The user's pending graph, and the collectives that have joined it.

A traced collective must execute exactly once. If a read launched only the part of the graph that
it needs, the next step would run that part again. So while collectives are pending, any read of an
XLA tensor first launches the whole graph.

The thread that traces owns this state. The autograd engine's threads take turns with it.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import c10d, xla
from torch_xla_ext.schedule import isolated

# The token that the last traced collective gave out.
_token: torch.Tensor | None = None


def has_collectives() -> bool:
    """Whether collectives are traced but not launched."""
    if _token is not None and not xla.is_pending(_token):  # `torch_xla.sync()` launched them.
        forget_collectives()
    return _token is not None


def forget_collectives() -> None:
    global _token
    if _token is not None:
        _token = None
        for name in _READS:
            delattr(torch.Tensor, name)


def flush(operands: Iterable[torch.Tensor] = ()) -> None:
    """Launch all pending work. Launching only the operands could run an `xm` collective twice."""
    for operand in operands:
        c10d.sync_view(operand)
    forget_collectives()
    xla.launch_live_tensors()


def flush_collectives() -> None:
    if has_collectives():
        flush()


@functools.cache
def _first_token() -> torch.Tensor:
    c10d.override_xla_kernel("aten::_to_cpu", _read_after_flush)
    return xla.upload(torch.tensor(False))


def trace(program: hlo.Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    for tensor in inputs:
        c10d.sync_view(tensor)
    return xla.call(program.name, isolated.computation(program), inputs)


def trace_collective(program: hlo.Collective, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Add a chained collective to the graph, after those that are already in it."""
    global _token
    follows = has_collectives()
    *outputs, token = trace(program, [*inputs, _token if _token is not None else _first_token()])
    if not follows:
        for name, method in _READS.items():
            setattr(torch.Tensor, name, method)
    _token = token
    return outputs


def _read_after_flush(read: Callable[..., Any], *args: Any) -> Any:
    """`item()`, `bool()` and every operator that falls back to the CPU come through here."""
    flush_collectives()
    return read(*args)


def _guarded(name: str, reads: Callable[..., torch.Tensor | None]) -> Callable[..., Any]:
    method = getattr(torch.Tensor, name)

    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        tensor = reads(*args, **kwargs)
        if isinstance(tensor, torch.Tensor) and xla.holds(tensor):
            c10d.sync_view(tensor)
            if xla.is_pending(tensor):
                flush_collectives()
        return method(*args, **kwargs)

    return guarded


def _itself(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return tensor


def _moved_to_cpu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor | None:
    target = args[0] if args else kwargs.get("device", kwargs.get("other"))
    return tensor if str(getattr(target, "device", target)).startswith("cpu") else None


def _copied_to_cpu(tensor: torch.Tensor, other: Any = None, *args: Any, **kwargs: Any) -> Any:
    return other if tensor.is_cpu else None


# The reads that reach no kernel of their own. They shadow torch.Tensor's inherited methods only
# while collectives are pending.
_READS = {
    "cpu": _guarded("cpu", _itself),
    "numpy": _guarded("numpy", _itself),
    "tolist": _guarded("tolist", _itself),
    "to": _guarded("to", _moved_to_cpu),
    "copy_": _guarded("copy_", _copied_to_cpu),
}
