"""Turns torch_xla's HLO into the StableHLO that jaxlib compiles, restoring what that step loses."""

import functools
import re

from jaxlib import _jax

from torch_xla_ext.multicpu import rewrite
from torch_xla_ext.utils import protobuf as pb

# Field numbers in XLA's hlo.proto and xla_data.proto.
_MODULE_COMPUTATIONS, _MODULE_SIGNATURE, _MODULE_ALIASES, _MODULE_DONORS = 3, 4, 8, 18
_INSTRUCTIONS = 2
_NAME, _OPCODE, _SHAPE, _ID, _OPERANDS = 1, 2, 3, 35, 36
_ELEMENT_TYPE, _DIMENSIONS, _TUPLE_SHAPES, _LAYOUT = 2, 3, 4, 5

_COLLECTIVES = "all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute"


class _Ids:
    """Hands out unused instruction ids. They stay small, as jaxlib 0.7.2 sizes a table by them."""

    _OWN_BITS = (1 << 32) - 1  # The others may name the computation.

    def __init__(self, computations: list[bytes]) -> None:
        self._computations, self._given = computations, 0

    @functools.cached_property
    def _highest(self) -> int:
        return max(
            pb.integer(instruction, _ID) & self._OWN_BITS
            for computation in self._computations
            for instruction in pb.submessages(computation, _INSTRUCTIONS)
        )

    def beside(self, instruction: bytes) -> int:
        self._given += 1
        return pb.integer(instruction, _ID) & ~self._OWN_BITS | self._highest + self._given


def _with_scalar_indices(computation: bytes, ids: _Ids) -> bytes:
    """Reshape each dynamic slice's one-element index to a scalar, as StableHLO requires."""
    if b"dynamic-slice" not in computation and b"dynamic-update-slice" not in computation:
        return computation
    instructions = pb.submessages(computation, _INSTRUCTIONS)
    by_id = {pb.integer(instruction, _ID): instruction for instruction in instructions}
    result = []
    for instruction in instructions:
        opcode = pb.submessage(instruction, _OPCODE)
        if first_index := {b"dynamic-slice": 1, b"dynamic-update-slice": 2}.get(opcode):
            operands = pb.integers(instruction, _OPERANDS)
            for position in range(first_index, len(operands)):
                shape = pb.submessage(by_id[operands[position]], _SHAPE)
                if pb.integers(shape, _DIMENSIONS) != [1]:
                    continue
                free_id = ids.beside(instruction)
                scalar = pb.encode(
                    (_ELEMENT_TYPE, pb.integer(shape, _ELEMENT_TYPE)), (_LAYOUT, b"")
                )
                result.append(
                    pb.encode(
                        (_NAME, f"reshape.{free_id}"),
                        (_OPCODE, "reshape"),
                        (_SHAPE, scalar),
                        (_ID, free_id),
                        (_OPERANDS, operands[position]),
                    )
                )
                operands[position] = free_id
            instruction = pb.replace(instruction, (_OPERANDS, operands))
        result.append(instruction)
    return pb.replace(computation, (_INSTRUCTIONS, result))


def _with_single_operands(computation: bytes, ids: _Ids) -> bytes:
    """Make a tuple of reduce-scatters of one that has several operands, as StableHLO requires."""
    if b"reduce-scatter" not in computation:
        return computation
    result = []
    for instruction in pb.submessages(computation, _INSTRUCTIONS):
        shapes = pb.submessages(pb.submessage(instruction, _SHAPE), _TUPLE_SHAPES)
        if shapes and pb.submessage(instruction, _OPCODE) == b"reduce-scatter":
            singles: list[int] = []
            for shape, operand in zip(shapes, pb.integers(instruction, _OPERANDS), strict=True):
                singles.append(ids.beside(instruction))
                name = f"reduce-scatter.{singles[-1]}"
                fields = (_NAME, name), (_SHAPE, shape), (_ID, singles[-1]), (_OPERANDS, operand)
                result.append(pb.replace(instruction, *fields))
            kept = [(field, pb.submessage(instruction, field)) for field in (_NAME, _SHAPE)]
            instruction = pb.encode(
                *kept, (_OPCODE, "tuple"), (_ID, pb.integer(instruction, _ID)), (_OPERANDS, singles)
            )
        result.append(instruction)
    return pb.replace(computation, (_INSTRUCTIONS, result))


def _positions(entries: list[bytes], number_field: int, index_field: int) -> list[int]:
    """The argument that each entry names. Very long argument lists come as one tuple."""
    return [(pb.integers(e, index_field) or [pb.integer(e, number_field)])[0] for e in entries]


def to_stablehlo(module: bytes) -> bytes:
    ids = _Ids(given := pb.submessages(module, _MODULE_COMPUTATIONS))
    computations = [_with_scalar_indices(_with_single_operands(c, ids), ids) for c in given]
    stablehlo = _jax.mlir.hlo_to_stablehlo(pb.replace(module, (_MODULE_COMPUTATIONS, computations)))
    donors = _positions(pb.submessages(pb.submessage(module, _MODULE_DONORS), 1), 1, 2)
    has_reduce_scatter = b"reduce-scatter" in module
    if donors or has_reduce_scatter:
        return rewrite.apply(stablehlo, donors, has_reduce_scatter)
    return bytes(stablehlo)


def donated_arguments(optimized: bytes) -> list[int]:
    """The arguments whose memory a compiled module reuses for its outputs."""
    return _positions(pb.submessages(pb.submessage(optimized, _MODULE_ALIASES), 1), 2, 3)


def with_config(optimized: bytes) -> bytes:
    """The HloModuleProtoWithConfig from which torch_xla reads a program's shapes and shardings."""
    return pb.encode(
        (1, optimized), (2, pb.encode((1, pb.submessage(optimized, _MODULE_SIGNATURE))))
    )


def replica_groups(module: bytes, replicas: int) -> list[tuple[int, ...]]:
    """The sets of replicas that the module's collectives join, in order of first use."""
    if not re.search(_COLLECTIVES.encode(), module):
        return []
    found: list[tuple[int, ...]] = []
    text = _jax.XlaComputation(module).as_hlo_text()
    for line in re.findall(rf" (?:{_COLLECTIVES})\(.*", text):
        listed = re.search(r"replica_groups=\{(\{[\d,{}]*\})\}", line)
        groups = re.findall(r"\{([\d,]+)\}", listed[1]) if listed else []
        found += [tuple(map(int, group.split(","))) for group in groups] or [tuple(range(replicas))]
    return list(dict.fromkeys(found))
