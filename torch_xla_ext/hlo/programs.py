"""The whole programs that the device runs. Each is a hashable value that can write its module."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Protocol

from torch_xla_ext.hlo.builder import Array, Builder, Op
from torch_xla_ext.hlo.lowering import Groups, Lowering, from_bits, to_bits

Dims = tuple[int, ...]


class Program(Protocol):
    @property
    def name(self) -> str: ...

    def parameters(self) -> list[Array]: ...

    def module(self) -> bytes: ...

    def __hash__(self) -> int: ...


def _join(b: Builder, parts: Sequence[Op]) -> Op:
    return b.concatenate([b.reshape(part, (part.size,)) for part in parts])


def _split(b: Builder, flat: Op, shapes: Sequence[Dims]) -> list[Op]:
    parts, start = [], 0
    for dims in shapes:
        parts.append(b.reshape(b.slice(flat, start, math.prod(dims)), dims))
        start += math.prod(dims)
    return parts


@dataclasses.dataclass(frozen=True)
class Collective:
    """Lays its inputs end to end, runs one collective, and cuts the result into its outputs.

    Data travels flat, so no layout can differ between ranks. The root is an operand, so all ranks
    share one program.

    Parameters: the inputs; for scatter and broadcast, s32[2] with the root's replica id and its
    rank in the group; if `chained`, a token. Results: the outputs, then a token.

    A token is a pred that is always false, which the compiler cannot know. It is computed from the
    collective's result and feeds the next one's operand, so collectives in one graph keep their
    order.
    """

    kind: str  # all_reduce, reduce_scatter, broadcast, scatter, all_gather or all_to_all
    type: str
    inputs: tuple[Dims, ...]
    outputs: tuple[Dims, ...]
    groups: Groups
    op: str | None = None
    chained: bool = False

    @property
    def name(self) -> str:
        return f"xlax_{self.kind}"

    @property
    def rooted(self) -> bool:
        return self.kind in ("broadcast", "scatter")

    def parameters(self) -> list[Array]:
        arrays = [Array(self.type, dims) for dims in self.inputs]
        return arrays + [Array("s32", (2,))] * self.rooted + [Array("pred")] * self.chained

    def module(self) -> bytes:
        b = Builder(self.name)
        lowering = Lowering(b, self.groups)
        parameters = [b.parameter(array) for array in self.parameters()]
        inputs = parameters[: len(self.inputs)]
        flat = _join(b, inputs if self.op else [to_bits(b, x) for x in inputs])
        if self.chained:
            flat = from_bits(b, b.select(parameters[-1], 0, to_bits(b, flat)), flat.type)
            if self.kind == "reduce_scatter":
                # It may run on a matrix, whose layout must not depend on this rank's graph.
                flat = b.op("opt-barrier", flat.type, flat.dims, flat)

        if self.op:
            flat = lowering.reduce(flat, self.op, scatter=self.kind == "reduce_scatter")
        elif self.rooted:
            root = [b.reshape(b.slice(parameters[len(inputs)], i, 1), ()) for i in range(2)]
            flat = getattr(lowering, self.kind)(flat, *root)
        else:
            flat = getattr(lowering, self.kind)(flat)

        if self.chained:
            # Keeps the collective whole on a rank that uses only part of its result.
            flat = b.op("opt-barrier", flat.type, flat.dims, flat)
            first = to_bits(b, b.reshape(b.slice(flat, 0, 1), ()))
            token = b.binary("and", parameters[-1], b.compare("NE", first, 0))
        else:
            token = b.full("pred", (), 0)
        outputs = [from_bits(b, x, self.type) for x in _split(b, flat, self.outputs)]
        return b.module([*outputs, token])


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
