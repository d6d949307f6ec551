"""Edits of a StableHLO module, through jax's MLIR bindings."""

from typing import Any

import numpy as np
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo


def apply(code: bytes, donors: list[int], has_reduce_scatter: bool) -> bytes:
    """Mark the arguments that may be donated, and replace each reduce-scatter."""
    with mlir.make_ir_context():
        module = ir.Module.parse(code)
        if donors:
            _mark_donors(ir.SymbolTable(module.operation)["main"], donors)
        for operation in _reduce_scatters(module) if has_reduce_scatter else ():
            with ir.InsertionPoint(operation), operation.location:
                _replace_reduce_scatter(operation)
        return bytes(mlir.module_to_bytecode(module))


def _reduce_scatters(module: Any) -> list[Any]:
    """Calls into Python for each operation of the module."""
    found = []

    def collect(operation: Any) -> Any:
        if operation.name == "stablehlo.reduce_scatter":
            found.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    return found


def _mark_donors(main: Any, donors: list[int]) -> None:
    if "arg_attrs" in main.attributes:
        marks = [{a.name: a.attr for a in ir.DictAttr(d)} for d in main.attributes["arg_attrs"]]
    else:
        marks = [{} for _ in main.arguments]
    for position in donors:
        marks[position]["jax.buffer_donor"] = ir.BoolAttr.get(True)
    main.attributes["arg_attrs"] = ir.ArrayAttr.get([ir.DictAttr.get(m) for m in marks])


def _replace_reduce_scatter(operation: Any) -> None:
    """By an all-to-all and a local reduction, which move the same bytes.

    XLA:CPU's reduce-scatter over Gloo now and then gives wrong values for parts of several MiB. It
    also shrinks its sockets' send buffers, after which other collectives stall on delayed ACKs.
    """
    [operand], [result], attributes = operation.operands, operation.results, operation.attributes
    axis = attributes["scatter_dimension"].value
    whole, size = operand.type.shape, result.type.shape[axis]
    reducer, *rest = operation.regions[0].blocks[0].operations
    if len(rest) != 1:
        raise NotImplementedError("MULTICPU needs a reduce-scatter's reducer to be one operator.")
    if 0 in whole:  # XLA drops it.
        return
    ranks, groups = whole[axis] // size, attributes["replica_groups"]
    if not len(groups):
        groups = ir.DenseIntElementsAttr.get(np.arange(ranks, dtype=np.int64)[None])
    channel = operation.opview.channel_handle
    arrived = stablehlo.AllToAllOp([operand], axis, axis, ranks, groups, channel_handle=channel)

    total = None
    for rank in range(ranks):
        start, end = [0] * len(whole), list(whole)
        start[axis], end[axis] = rank * size, (rank + 1) * size
        part = stablehlo.slice(arrived.result, start, end, [1] * len(whole))
        if total is not None:
            part = ir.Operation.create(reducer.operation.name, [result.type], [total, part]).result
        total = part
    result.replace_all_uses_with(total)
    operation.erase()
