"""Writes an HloModuleProto. torch_xla parses no HLO text, and a TPU user has no jaxlib."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_xla_ext.utils.protobuf import encode

# XLA's PrimitiveType value and the width in bits.
TYPES = {
    "pred": (1, 8),
    "s8": (2, 8),
    "s16": (3, 16),
    "s32": (4, 32),
    "s64": (5, 64),
    "u8": (6, 8),
    "u16": (7, 16),
    "u32": (8, 32),
    "u64": (9, 64),
    "f16": (10, 16),
    "f32": (11, 32),
    "f64": (12, 64),
    "bf16": (16, 16),
    "f8e5m2": (19, 8),
    "f8e4m3fn": (20, 8),
}
_TUPLE = 13

# Field numbers of HloInstructionProto.
_ATTRIBUTES = {
    "literal": 8,
    "parameter_number": 9,
    "tuple_index": 13,
    "dimensions": 14,
    "slice_dimensions": 17,
    "dynamic_slice_sizes": 20,
    "called_computation_ids": 38,
    "replica_groups": 49,
    "constrain_layout": 56,
    "comparison_direction": 63,
}


class Array(NamedTuple):
    type: str
    dims: tuple[int, ...] = ()

    def proto(self) -> bytes:
        rank = len(self.dims)
        layout = encode((1, reversed(range(rank))))
        return encode((2, TYPES[self.type][0]), (3, self.dims), (5, layout), (6, [0] * rank))


class XlaOp(NamedTuple):
    """An instruction whose result is an array."""

    id: int
    type: str
    dims: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.dims)


class Builder:
    """Collects the entry computation of one module. Ids are unique across the module."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._last_id = 0
        self._computations: list[bytes] = []
        self._instructions: list[bytes] = []
        self._parameters: list[bytes] = []

    def _emit(self, opcode: str, shape: bytes, operands: Sequence[int], **attributes: Any) -> int:
        self._last_id += 1
        self._instructions.append(
            encode(
                # torch_xla aborts on a name without a numeric suffix.
                (1, f"{opcode}.{self._last_id}"),
                (2, opcode),
                (3, shape),
                (35, self._last_id),
                (36, operands),
                *((_ATTRIBUTES[name], value) for name, value in attributes.items()),
            )
        )
        return self._last_id

    def op(
        self, opcode: str, type: str, dims: tuple[int, ...], *operands: XlaOp, **attributes: Any
    ) -> XlaOp:
        ids = [operand.id for operand in operands]
        return XlaOp(self._emit(opcode, Array(type, dims).proto(), ids, **attributes), type, dims)

    def parameter(self, array: Array) -> XlaOp:
        self._parameters.append(array.proto())
        return self.op("parameter", *array, parameter_number=len(self._parameters) - 1)

    def full(self, type: str, dims: tuple[int, ...], value: int) -> XlaOp:
        """An array filled with a value that fits in 32 bits."""
        literal = encode((1, Array("s32").proto()), (4, value))
        return self.fill(dims, self.convert(self.op("constant", "s32", (), literal=literal), type))

    def lookup(self, table: Sequence[int], index: XlaOp) -> XlaOp:
        """An entry of a constant table of s32."""
        dims = (len(table),)
        literal = encode((1, Array("s32", dims).proto()), (4, table))
        return self.pick(self.op("constant", "s32", dims, literal=literal), index)

    def fill(self, dims: tuple[int, ...], scalar: XlaOp) -> XlaOp:
        return self.op("broadcast", scalar.type, dims, scalar) if dims else scalar

    def convert(self, x: XlaOp, type: str) -> XlaOp:
        return x if x.type == type else self.op("convert", type, x.dims, x)

    def bitcast(self, x: XlaOp, type: str) -> XlaOp:
        return x if x.type == type else self.op("bitcast-convert", type, x.dims, x)

    def reshape(self, x: XlaOp, dims: tuple[int, ...]) -> XlaOp:
        return x if x.dims == dims else self.op("reshape", x.type, dims, x)

    def rows(self, x: XlaOp, row: tuple[int, ...] = ()) -> XlaOp:
        """As rows of this shape. By default that is flat."""
        return self.reshape(x, (x.size // math.prod(row), *row))

    def binary(self, opcode: str, x: XlaOp, y: XlaOp | int) -> XlaOp:
        y = self.full(x.type, x.dims, y) if isinstance(y, int) else y
        return self.op(opcode, x.type, x.dims, x, y)

    def compare(self, direction: str, x: XlaOp, y: XlaOp | int) -> XlaOp:
        y = self.full(x.type, x.dims, y) if isinstance(y, int) else y
        return self.op("compare", "pred", x.dims, x, y, comparison_direction=direction)

    def select(self, condition: XlaOp, chosen: XlaOp | int, otherwise: XlaOp | int) -> XlaOp:
        like = next(x for x in (chosen, otherwise) if isinstance(x, XlaOp))
        if not condition.dims:
            condition = self.fill(like.dims, condition)
        sides = [
            self.full(like.type, like.dims, x) if isinstance(x, int) else x
            for x in (chosen, otherwise)
        ]
        return self.op("select", like.type, like.dims, condition, *sides)

    def slice(self, x: XlaOp, start: int, size: int) -> XlaOp:
        """Some of the rows."""
        if size == x.dims[0]:
            return x
        spans = [(start, start + size), *((0, n) for n in x.dims[1:])]
        bounds = [encode((1, begin), (2, end), (3, 1)) for begin, end in spans]
        return self.op("slice", x.type, (size, *x.dims[1:]), x, slice_dimensions=bounds)

    def pick(self, x: XlaOp, index: XlaOp, axis: int = 0) -> XlaOp:
        """The entry at a computed index along an axis, without that axis."""
        starts = [index if i == axis else self.full("s32", (), 0) for i in range(len(x.dims))]
        dims = (*x.dims[:axis], 1, *x.dims[axis + 1 :])
        entry = self.op("dynamic-slice", x.type, dims, x, *starts, dynamic_slice_sizes=dims)
        return self.reshape(entry, (*x.dims[:axis], *x.dims[axis + 1 :]))

    def concatenate(self, parts: Sequence[XlaOp], axis: int = 0) -> XlaOp:
        parts = [part for part in parts if part.size] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        dims = list(parts[0].dims)
        dims[axis] = sum(part.dims[axis] for part in parts)
        return self.op("concatenate", parts[0].type, tuple(dims), *parts, dimensions=axis)

    def pad(self, x: XlaOp, size: int) -> XlaOp:
        """A flat array, lengthened with zeros."""
        if x.size == size:
            return x
        return self.concatenate([x, self.full(x.type, (size - x.size,), 0)])

    def _close(self, name: str, root: int, result: bytes) -> tuple[int, bytes]:
        """End the open computation; return its id and its signature."""
        self._last_id += 1
        names = [f"p{i}" for i in range(len(self._parameters))]
        signature = encode((1, self._parameters), (2, result), (3, names))
        self._computations.append(
            encode(
                (1, f"{name}.{self._last_id}"),
                (2, self._instructions),
                (4, signature),
                (5, self._last_id),
                (6, root),
            )
        )
        return self._last_id, signature

    def reducer(self, opcode: str, type: str) -> int:
        """The id of a computation that combines two scalars."""
        entry = self._instructions, self._parameters
        self._instructions, self._parameters = [], []
        root = self.binary(opcode, self.parameter(Array(type)), self.parameter(Array(type)))
        computation, _ = self._close(opcode, root.id, Array(type).proto())
        self._instructions, self._parameters = entry
        return computation

    def module(self, outputs: Sequence[XlaOp]) -> bytes:
        result = encode((2, _TUPLE), (4, [Array(x.type, x.dims).proto() for x in outputs]))
        root = self._emit("tuple", result, [x.id for x in outputs])
        entry, signature = self._close(self._name, root, result)
        name = f"{self._name}.{entry}"
        # torch_xla takes the module's id for that of its entry computation.
        return encode(
            (1, name), (2, name), (3, self._computations), (4, signature), (5, entry), (6, entry)
        )
