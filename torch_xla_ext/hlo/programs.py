"""The whole programs that the device runs. Each is a hashable value that can write its module."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from torch_xla_ext.hlo.builder import Array, Builder, XlaOp
from torch_xla_ext.hlo.lowering import LANES, Collectives, Groups, Lowering, from_bits, to_bits

Dims = tuple[int, ...]


def _join(b: Builder, parts: Sequence[XlaOp], row: Dims = ()) -> XlaOp:
    return b.concatenate([b.rows(part, row) for part in parts])


def _split(b: Builder, whole: XlaOp, shapes: Sequence[Dims], row: Dims = ()) -> list[XlaOp]:
    whole, parts, start = b.rows(whole, row), [], 0
    for dims in shapes:
        count = math.prod(dims) // math.prod(row)
        parts.append(b.reshape(b.slice(whole, start, count), dims))
        start += count
    return parts


class Collective(NamedTuple):
    """Lays its inputs end to end, runs one collective, and cuts the result into its outputs.

    The root is an operand, so ranks with equal shapes share one program. If they are known to,
    `shaped` lets data keep its rows. Otherwise it travels flat, so that no layout can differ
    between ranks, which on a TPU costs a copy on each side.

    Parameters: the inputs; for scatter and broadcast, s32[2] with the root's replica id and its
    rank in the group; if `chained`, a token. Results: the outputs, then a token.

    A token is a pred that is always false, which the compiler cannot know. It is computed from the
    collective's result and feeds the next one's operand, so collectives in one graph keep their
    order.
    """

    lowering: Lowering
    type: str
    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    groups: Groups
    op: str | None = None
    chained: bool = False
    shaped: bool = False
    pinned: bool = False

    @property
    def name(self) -> str:
        return f"xlax_{self.lowering.name}"

    def parameters(self) -> list[Array]:
        arrays = [Array(self.type, dims) for dims in self.inputs]
        return arrays + [Array("s32", (2,))] * self.lowering.rooted + [Array("pred")] * self.chained

    def _row(self) -> Dims:
        """The shape of a row, such that each array and each rank's part has whole rows."""
        row = self.inputs[0][1:] if self.shaped else ()
        sizes = [math.prod(dims) for dims in self.inputs + self.outputs]
        if self.lowering.scatters:
            sizes.append(sum(sizes[: len(self.inputs)]) // len(self.groups[0]))
        wide = row and all(row) and row[-1] >= LANES  # A TPU would pad narrower rows.
        return row if wide and math.gcd(*sizes) % math.prod(row) == 0 else ()

    def module(self) -> bytes:
        return self._write(Collectives(Builder(self.name), self.groups, self.pinned))

    def _write(self, collectives: Collectives) -> bytes:
        b, row, lowering = collectives.builder, self._row(), self.lowering
        parameters = [b.parameter(array) for array in self.parameters()]
        inputs = parameters[: len(self.inputs)]
        data = _join(b, inputs if lowering.reduces else [to_bits(b, x) for x in inputs], row)
        if self.chained:
            data = from_bits(b, b.select(parameters[-1], 0, to_bits(b, data)), data.type)
            if lowering.scatters and not lowering.gathers:
                # It may run on a matrix, whose layout must not depend on this rank's graph.
                data = b.op("opt-barrier", data.type, data.dims, data)

        extras: list[object] = [self.op] if lowering.reduces else []
        if lowering.rooted:
            extras += [b.reshape(b.slice(parameters[len(inputs)], i, 1), ()) for i in range(2)]
        data = lowering.emit(collectives, data, *extras)

        if self.chained:
            # Keeps the collective whole on a rank that uses only part of its result.
            data = b.rows(data)
            data = b.op("opt-barrier", data.type, data.dims, data)
            first = to_bits(b, b.reshape(b.slice(data, 0, 1), ()))
            token = b.binary("and", parameters[-1], b.compare("NE", first, 0))
        else:
            token = b.full("pred", (), 0)
        outputs = [from_bits(b, x, self.type) for x in _split(b, data, self.outputs, row)]
        return b.module([*outputs, token])


@functools.cache
def only_all_reduces(lowering: Lowering, type: str, op: str | None) -> bool:
    """Whether all its collectives are all-reduces, in a group of any size and on any shape."""
    if lowering.scatters or lowering.gathers:
        return False
    program = Collective(lowering, type, ((2,),), ((2,),), ((0, 1),), op)
    program._write(collectives := Collectives(Builder(program.name), program.groups))
    return collectives.opcodes == {"all-reduce"}


@dataclasses.dataclass(frozen=True)
class Regroup:
    """A local program that pads uneven parts to one width, or takes the padding off again.

    The inputs, end to end, are cut into slots of the sizes `before`. Each is padded or trimmed to
    its size in `after`, and the whole is cut into the outputs.
    """

    type: str
    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    name = "xlax_regroup"

    def parameters(self) -> list[Array]:
        return [Array(self.type, dims) for dims in self.inputs]

    def module(self) -> bytes:
        b = Builder(self.name)
        flat = _join(b, [to_bits(b, b.parameter(array)) for array in self.parameters()])
        slots = _split(b, flat, [(size,) for size in self.before])
        resized = [
            b.pad(b.slice(slot, 0, min(size, slot.size)), size)
            for slot, size in zip(slots, self.after, strict=True)
        ]
        outputs = _split(b, b.concatenate(resized), self.outputs)
        return b.module([from_bits(b, x, self.type) for x in outputs])


@dataclasses.dataclass(frozen=True)
class Convert:
    """A local program that changes an array's type."""

    array: Array
    type: str

    name = "xlax_convert"

    def parameters(self) -> list[Array]:
        return [self.array]

    def module(self) -> bytes:
        b = Builder(self.name)
        return b.module([b.convert(b.parameter(self.array), self.type)])


Program = Collective | Regroup | Convert
