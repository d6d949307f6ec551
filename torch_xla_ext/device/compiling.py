"""Which backend `torch.compile` picks, and how it records a graph that it then replays."""

import collections
import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch_xla
import torch_xla.debug.metrics as met
from torch.utils._pytree import tree_leaves

from torch_xla_ext._compat import dynamo, xla
from torch_xla_ext.device import when
from torch_xla_ext.device.seeding import state_kept
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank

_BRIDGE = "torch_xla._dynamo.dynamo_bridge"
_NOTES = "Notes that `torch.compile` will replay the collectives and draws that it is tracing"


@contextlib.contextmanager
def _recording() -> Iterator[None]:
    scheduler = current_rank().scheduler
    if not (before := scheduler.recording):
        scheduler.flush_collectives()
    scheduler.recording = True
    try:
        with state_kept():
            yield
    finally:
        scheduler.recording = before


def _with_own_buffers(arguments: Sequence[Any]) -> list[Any]:
    """The arguments, with a copy in the place of each one whose buffer may be another's too.

    torch_xla knows an input by the id of one tensor that holds its buffer. It would take any other
    holder for that input or for a constant. Scalars of equal value all share one buffer.
    """
    torch_xla.sync(reset_scope=False)
    tensors = [x for x in arguments if isinstance(x, torch.Tensor) and xla.holds(x)]
    xla.graph_parameters(tensors)  # A tensor may claim its buffer when a graph first uses it.
    owners = {id(x): xla.graph_parameters([x])[0] for x in tensors}
    uses = collections.Counter(map(xla.tensor_id, tensors))

    def is_sole_holder(x: torch.Tensor) -> bool:
        own = xla.tensor_id(x)
        return x.dim() > 0 and uses[own] == 1 and owners[id(x)] == [own]

    return [x.clone() if id(x) in owners and not is_sole_holder(x) else x for x in arguments]


def _fallbacks() -> collections.Counter[str]:
    return collections.Counter({op: met.counter_value(op) for op in met.executed_fallback_ops()})


@patch(
    f"{_BRIDGE}:extract_compiled_graph", when.IMPORT_TORCH_XLA, _NOTES, "xla_model", on_import=True
)
def _compile(original: Original, *args: Any, **kwargs: Any) -> Any:
    with _recording():
        return original(*args, **kwargs)


@patch(
    f"{_BRIDGE}:extract_graph_helper",
    when.IMPORT_TORCH_XLA,
    f"{_NOTES}. Keeps inputs that share a buffer apart, where later calls got stale values",
    "xla_model",
    "xla_args",
    on_import=True,
)
def _record(original: Original, xla_model: Any, *args: Any, **kwargs: Any) -> Any:
    with _recording():
        xla_model.xla_args = _with_own_buffers(xla_model.xla_args)
        before = _fallbacks()
        recorded = original(xla_model, *args, **kwargs)
    # Only with static shapes does torch_xla leave such operators out of the graph.
    if on_cpu := _fallbacks() - before:
        names = ", ".join(on_cpu).replace("aten::geometric_", "A random draw")  # See sampling.py.
        raise NotImplementedError(
            f"{names} runs on the CPU, so this torch.compile graph would repeat its "
            "first result for ever. Compile with dynamic=False."
        )
    return recorded


@patch(
    "torch:_TorchCompileInductorWrapper.__call__",
    when.XLAX_JOB,
    "The default backend hands a graph with XLA tensors to `openxla`, where inductor would fail",
    "self model_ inputs_",
)
def _default_backend(original: Original, inductor: Any, graph: Any, inputs: Any) -> Any:
    # A graph may make its XLA tensors itself.
    values = [inputs, [node.meta.get("example_value") for node in graph.graph.nodes]]
    if any(isinstance(x, torch.Tensor) and x.device.type == "xla" for x in tree_leaves(values)):
        return dynamo.backend("openxla")(graph, inputs)
    return original(inductor, graph, inputs)
