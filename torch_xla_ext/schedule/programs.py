"""The ways to run one of our programs: at once and alone, or traced into the user's graph."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch_xla.experimental.eager import eager_mode_context

from torch_xla_ext import hlo
from torch_xla_ext._compat import autograd, xla

# As many programs as torch_xla keeps by default.
_CACHED_PROGRAMS = 2048


@functools.lru_cache(_CACHED_PROGRAMS)
def _computation(program: hlo.Program) -> Any:
    return xla.computation_from_proto(program.name, program.module())


def trace(program: hlo.Program, inputs: Sequence[Any], name: str = "") -> list[torch.Tensor]:
    """Add the program to the pending graph. Its `name` is part of the graph's hash."""
    for tensor in inputs:
        autograd.sync_view(tensor)
    return xla.call(name or program.name, _computation(program), inputs)


@functools.lru_cache(_CACHED_PROGRAMS)
def _compiled(program: hlo.Program) -> tuple[bytes, list[int]]:
    """The key of the program in torch_xla's cache, and the order in which it takes its inputs."""
    with eager_mode_context(False):
        inputs = [xla.placeholder(*array) for array in program.parameters()]
        outputs = trace(program, inputs)
        try:
            position = {xla.tensor_id(tensor): i for i, tensor in enumerate(inputs)}
            order = [position[found] for found in xla.graph_parameters(outputs)[0]]
            key = xla.graph_hash(outputs)
            xla.compile_graph(outputs, [])
        finally:
            outputs.clear()  # A traceback must not keep them alive for the next flush to execute.
    return key, order


def run(program: hlo.Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Launch on CPU tensors or on XLA tensors that are not pending. Nothing is traced."""
    key, order = _compiled(program)
    try:
        return xla.run_compiled(key, [*map(inputs.__getitem__, order)])
    except (RuntimeError, ValueError) as error:
        if xla.EVICTED not in str(error):
            raise
    _compiled.cache_clear()
    key, order = _compiled(program)
    return xla.run_compiled(key, [inputs[i] for i in order])


def run_once(program: hlo.Program, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """The first output, without torch_xla's cache: `xr.initialize_cache` must be its first user."""
    with eager_mode_context(False):
        code = xla.export_graph(trace(program, inputs)[:1], xla.default_device(), [], True)
    return xla.run_exported(code, inputs)[0]
