"""Runs a program at once, outside the user's graph, so that all ranks launch the same one."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import xla

# As many programs as torch_xla keeps by default.
_CACHED_PROGRAMS = 2048


@functools.lru_cache(_CACHED_PROGRAMS)
def computation(program: hlo.Program) -> Any:
    return xla.computation_from_proto(program.name, program.module())


@functools.lru_cache(_CACHED_PROGRAMS)
def _compiled(program: hlo.Program) -> tuple[bytes, list[int]]:
    """The key of the program in torch_xla's cache, and the order in which it takes its inputs."""
    with xla.lazy_mode():
        inputs = [xla.placeholder(*array) for array in program.parameters()]
        outputs = xla.call(program.name, computation(program), inputs)
    try:
        key, order = xla.graph_hash(outputs), xla.parameter_order(inputs, outputs)
        xla.compile_graph(outputs)
    finally:
        outputs.clear()  # A traceback must not keep them alive for the next flush to execute.
    return key, order


def _launch(program: hlo.Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    key, order = _compiled(program)
    return xla.run_compiled(key, [inputs[i] for i in order])


def run(program: hlo.Program, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Launch on CPU tensors or on XLA tensors that are not pending. Nothing is traced."""
    try:
        return _launch(program, inputs)
    except RuntimeError as error:
        if not xla.is_evicted(error):
            raise
    _compiled.cache_clear()
    return _launch(program, inputs)
