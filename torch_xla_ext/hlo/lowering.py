"""Each collective along an array's rows, in forms that both the TPU compiler and XLA:CPU accept.

A result has the right elements in the right order, in whatever shape was cheapest.

The rules hold on every device, so that tests on CPUs run the programs that a TPU would. The TPU
compiler refuses a bitcast of f64, a 64-bit reduce-scatter, and any 64-bit all-reduce but a sum.
XLA:CPU has no bitwise reducers, and its max and min keep or lose a NaN by its position.

The TPU compiler keeps a reduce-scatter only for a matrix of floats, in a group that lies along one
ring of chips. Of any other it makes an all-reduce and a slice, which moves twice the bytes.

On a TPU an all-to-all waits for every chip of the slice, whatever its groups. So only the group of
all replicas uses one, and a smaller group gathers.
"""

import dataclasses
from collections.abc import Callable

from torch_xla_ext.hlo import carrier
from torch_xla_ext.hlo.builder import TYPES, Builder, XlaOp
from torch_xla_ext.utils.protobuf import encode

Groups = tuple[tuple[int, ...], ...]

_OPCODES = {
    "sum": "add",
    "avg": "add",
    "product": "multiply",
    "min": "minimum",
    "max": "maximum",
    "band": "and",
    "bor": "or",
    "bxor": "xor",
}
_BOOLEAN_OPS = {"sum": "max", "bor": "max", "product": "min", "band": "min"}
LANES = 128  # The width of a TPU's tiles.
_RING_RANKS = 16  # The longest ring of a slice of 256 chips.
# Below this size of a rank's part, padding would cost much of what a reduce-scatter saves.
_BULK_BYTES = 256 << 10


def _is_float(type: str) -> bool:
    return "f" in type


def to_bits(b: Builder, x: XlaOp) -> XlaOp:
    """As unsigned integers, which no compiler pass rounds, flushes or normalises. f64 stays."""
    if x.type == "f64":
        return x
    return b.convert(x, "u8") if x.type == "pred" else b.bitcast(x, f"u{TYPES[x.type][1]}")


def from_bits(b: Builder, x: XlaOp, type: str) -> XlaOp:
    return b.convert(x, type) if type == "pred" else b.bitcast(x, type)


class Collectives:
    """Collectives among the members of each of `groups`, which list replica ids in rank order.

    If they are `pinned`, the compiler keeps their operands' layouts, as it does for `xm`'s.
    """

    def __init__(self, builder: Builder, groups: Groups, pinned: bool = False) -> None:
        self.builder = builder
        self.opcodes: set[str] = set()  # Those of the collectives written so far.
        self._groups, self._pinned = groups, pinned
        self._ranks, self._is_subgroup = len(groups[0]), len(groups) > 1

    def _collective(self, opcode: str, x: XlaOp, reducer: str | None = None) -> XlaOp:
        self.opcodes.add(opcode)
        attributes: dict[str, object] = {"replica_groups": [encode((1, g)) for g in self._groups]}
        if self._pinned:
            attributes["constrain_layout"] = 1
        if opcode != "all-reduce":
            attributes["dimensions"] = 0
        if reducer:
            attributes["called_computation_ids"] = self.builder.reducer(reducer, x.type)
        rows = x.dims[0] * self._ranks if opcode == "all-gather" else x.dims[0]
        rows = rows // self._ranks if opcode == "reduce-scatter" else rows
        return self.builder.op(opcode, x.type, (rows, *x.dims[1:]), x, **attributes)

    def _reduce_scatter(self, x: XlaOp, opcode: str) -> XlaOp:
        if _is_float(x.type) and len(x.dims) == 1 and x.size // self._ranks % LANES == 0:
            x = self.builder.rows(x, (LANES,))
        return self._collective("reduce-scatter", x, opcode)

    def _is_bulk(self, x: XlaOp) -> bool:
        """Whether it pays to recast these parts so that a TPU moves each byte only once.

        A pair would save only half of one link's load, and on CPUs lose a third of its speed.
        """
        part_bytes = x.size // self._ranks * TYPES[x.type][1] // 8
        return 2 < self._ranks <= _RING_RANKS and part_bytes >= _BULK_BYTES

    def _replica(self) -> XlaOp:
        return self.builder.convert(self.builder.op("replica-id", "u32", ()), "s32")

    def _part(self, x: XlaOp, rank: XlaOp) -> XlaOp:
        """One rank's part of a flat array."""
        return self.builder.pick(self.builder.rows(x, (x.size // self._ranks,)), rank)

    # These four take and give the result of `to_bits`.

    def all_gather(self, x: XlaOp) -> XlaOp:
        return self._collective("all-gather", x)

    def all_to_all(self, x: XlaOp) -> XlaOp:
        if not self._is_subgroup:
            return self._collective("all-to-all", x)
        b, size = self.builder, self._ranks
        ranks = sorted((replica, i) for group in self._groups for i, replica in enumerate(group))
        me = b.lookup([rank for _, rank in ranks], self._replica())
        parts = b.reshape(self.all_gather(x), (size, size, x.dims[0] // size, *x.dims[1:]))
        return b.reshape(b.pick(parts, me, axis=1), x.dims)

    def scatter(self, x: XlaOp, root_replica: XlaOp, root_rank: XlaOp) -> XlaOp:
        b = self.builder
        if x.type == "f64":  # Adding zeros would lose -0.0 and subnormals.
            return self._part(self.all_to_all(b.rows(x)), root_rank)
        if x.type == "u64":
            words = self._to_words(b.rows(x, (x.size // self._ranks,)))
            return self._from_words(self.scatter(words, root_replica, root_rank))
        if self._is_bulk(x):
            return self._scatter_as_floats(x, root_replica)
        return self._reduce_scatter(self._only_on(root_replica, x), "add")

    def _to_words(self, rows: XlaOp) -> XlaOp:
        """For each row of u64, its low halves and then its high halves."""
        b = self.builder
        halves = [b.convert(h, "u32") for h in (rows, b.binary("shift-right-logical", rows, 32))]
        return b.rows(b.concatenate(halves, axis=1))

    def _from_words(self, row: XlaOp) -> XlaOp:
        b, size = self.builder, row.size // 2
        low, high = (b.convert(b.slice(b.rows(row), start, size), "u64") for start in (0, size))
        return b.binary("or", low, b.binary("shift-left", high, 32))

    def _scatter_as_floats(self, x: XlaOp, root_replica: XlaOp) -> XlaOp:
        b, size, multiple = self.builder, x.size // self._ranks, carrier.row_multiple(x.type)
        fits = x.dims[-1] % LANES == 0 and size % (multiple * x.dims[-1]) == 0
        columns, rows = x.dims[-1] if fits else LANES, x.dims[0] // self._ranks
        padding, pieces = -size % (multiple * columns), []
        for rank in range(self._ranks):
            part = b.slice(x, rank * rows, rows)
            if padding:
                part = b.pad(b.rows(part), size + padding)
            pieces += carrier.encode(b, b.rows(part, (columns,)))
        floats = b.concatenate([self._only_on(root_replica, piece) for piece in pieces])
        mine = carrier.decode(b, self._reduce_scatter(floats, "add"), x.type)
        return b.slice(b.rows(mine), 0, size) if padding else mine

    def broadcast(self, x: XlaOp, root_replica: XlaOp, root_rank: XlaOp) -> XlaOp:
        b = self.builder
        if x.type == "u64":
            words = self._to_words(b.rows(x, (x.size,)))
            return self._from_words(self.broadcast(words, root_replica, root_rank))
        if x.type == "f64" and self._is_subgroup:
            return self._part(self.all_gather(b.rows(x)), root_rank)
        if x.type == "f64":
            part = self.scatter(self._divisible(x), root_replica, root_rank)
            return b.slice(self.all_gather(part), 0, x.size)
        total = self._collective("all-reduce", self._only_on(root_replica, x), "add")
        # The select changes no value. Without it, a TPU casts the bits back into a second buffer.
        return self._only_on(root_replica, x, total)

    def _only_on(self, replica: XlaOp, x: XlaOp, elsewhere: XlaOp | int = 0) -> XlaOp:
        b = self.builder
        return b.select(b.compare("EQ", self._replica(), replica), x, elsewhere)

    def _divisible(self, x: XlaOp) -> XlaOp:
        return self.builder.pad(self.builder.rows(x), x.size + -x.size % self._ranks)

    def reduce_scatter(self, x: XlaOp, op: str) -> XlaOp:
        return self.reduce(x, op, scatter=True)

    def reduce(self, x: XlaOp, op: str, *, scatter: bool = False) -> XlaOp:
        """Reduce across ranks. Each rank gets the whole result, or with `scatter` its part."""
        b, type = self.builder, x.type
        if type == "pred":
            op = _BOOLEAN_OPS.get(op, op)
            return b.convert(self.reduce(b.convert(x, "u8"), op, scatter=scatter), type)
        # The sum of an f16 average would overflow long before the average does.
        if type.startswith("f8") or (type == "f16" and op == "avg"):
            return b.convert(self.reduce(b.convert(x, "f32"), op, scatter=scatter), type)
        if op in ("min", "max") and _is_float(type) and type != "f64":
            return self._extreme(x, op, scatter)

        opcode = _OPCODES[op]
        if TYPES[type][1] == 64:
            native = opcode == "add" and not scatter and type != "u64"
        else:
            native = opcode not in ("and", "or", "xor")
        if native and scatter:
            total = self._reduce_scatter(x, opcode)
        elif native:
            total = self._collective("all-reduce", x, opcode)
        elif self._is_subgroup and not scatter:
            total = self._fold(self.all_gather(x), opcode)
        else:
            total = self._fold(self.all_to_all(self._divisible(x)), opcode)
            if not scatter:
                total = b.slice(self.all_gather(total), 0, x.size)
        return b.binary("divide", total, self._ranks) if op == "avg" else total

    def _fold(self, x: XlaOp, opcode: str) -> XlaOp:
        """Combine the ranks' parts, which lie end to end, by repeated halving."""
        b, part = self.builder, x.dims[0] // self._ranks
        while x.dims[0] > part:
            half = x.dims[0] // part // 2 * part
            sides = b.slice(x, 0, half), b.slice(x, half, half)
            folded = b.binary(opcode, *sides)
            if _is_float(x.type) and opcode in ("minimum", "maximum"):
                for side in sides:
                    folded = b.select(b.compare("NE", side, side), side, folded)
            x = b.concatenate([folded, b.slice(x, 2 * half, x.dims[0] - 2 * half)])
        return x

    def _extreme(self, x: XlaOp, op: str, scatter: bool) -> XlaOp:
        """The min or max of floats, through integers that sort alike and in which a NaN wins."""
        b, width = self.builder, TYPES[x.type][1]
        greatest = 2 ** (width - 1) - 1

        def flip_negatives(bits: XlaOp) -> XlaOp:
            sign = b.binary("shift-right-arithmetic", bits, width - 1)
            return b.binary("xor", bits, b.binary("and", sign, greatest))

        winner = greatest if op == "max" else -greatest - 1
        keys = b.select(b.compare("NE", x, x), winner, flip_negatives(b.bitcast(x, f"s{width}")))
        # On a longer ring an all-to-all loads each link more than an all-reduce does.
        short_ring = not self._is_subgroup and self._ranks <= _RING_RANKS // 2
        if scatter and short_ring and self._is_bulk(x):
            best = self._fold(self.all_to_all(keys), _OPCODES[op])
        else:
            best = self.reduce(keys, op, scatter=scatter)
        return b.bitcast(flip_negatives(best), x.type)


@dataclasses.dataclass(frozen=True, eq=False)
class Lowering:
    """`emit(collectives, data, ...)` writes a collective's instructions and returns its result."""

    name: str
    emit: Callable[..., XlaOp]
    reduces: bool = False  # `emit` also gets the operator, and the data in its own type.
    rooted: bool = False  # `emit` also gets the root's replica id and its rank in the group.
    scatters: bool = False  # The data has one part for each rank.
    gathers: bool = False  # So has the result.


LOWERINGS = (
    BROADCAST := Lowering("broadcast", Collectives.broadcast, rooted=True),
    SCATTER := Lowering("scatter", Collectives.scatter, rooted=True, scatters=True),
    ALL_GATHER := Lowering("all_gather", Collectives.all_gather, gathers=True),
    ALL_TO_ALL := Lowering("all_to_all", Collectives.all_to_all, scatters=True, gathers=True),
    ALL_REDUCE := Lowering("all_reduce", Collectives.reduce, reduces=True),
    REDUCE_SCATTER := Lowering(
        "reduce_scatter", Collectives.reduce_scatter, reduces=True, scatters=True
    ),
)
