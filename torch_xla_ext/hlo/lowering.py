"""Each collective on one flat array, in forms that both the TPU compiler and XLA:CPU accept.

The rules hold on every device, so that tests on CPUs run the programs that a TPU would. The TPU
compiler refuses a bitcast of f64, a 64-bit reduce-scatter, and any 64-bit all-reduce but a sum.
XLA:CPU has no bitwise reducers, and its max and min keep or lose a NaN by its position.
"""

from torch_xla_ext._protobuf import encode
from torch_xla_ext.hlo.builder import TYPES, Builder, Op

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
_INT32_MAX, _INT32_MIN = 2**31 - 1, -(2**31)
_LANES = 128  # The width of a TPU's tiles.


def _is_float(type: str) -> bool:
    return "f" in type


def to_bits(b: Builder, x: Op) -> Op:
    """As unsigned integers, which no compiler pass rounds, flushes or normalises. f64 stays."""
    if x.type == "f64":
        return x
    return b.convert(x, "u8") if x.type == "pred" else b.bitcast(x, f"u{TYPES[x.type][1]}")


def from_bits(b: Builder, x: Op, type: str) -> Op:
    return b.convert(x, type) if type == "pred" else b.bitcast(x, type)


class Lowering:
    """Collectives among the members of each of `groups`, which list replica ids in rank order."""

    def __init__(self, builder: Builder, groups: Groups) -> None:
        self._b = builder
        self._ranks = len(groups[0])
        self._groups = [encode((1, group)) for group in groups]

    def _collective(self, opcode: str, x: Op, size: int, reducer: str | None = None) -> Op:
        attributes: dict[str, object] = {"replica_groups": self._groups}
        if opcode != "all-reduce":
            attributes["dimensions"] = 0
        if reducer:
            attributes["called_computation_ids"] = self._b.reducer(reducer, x.type)
        if opcode == "reduce-scatter" and _is_float(x.type) and size % _LANES == 0:
            # The TPU compiler keeps this only for a matrix of floats. Of anything else it makes an
            # all-reduce and a slice, which moves twice the bytes.
            matrix = self._b.reshape(x, (x.size // _LANES, _LANES))
            part = self._b.op(opcode, x.type, (size // _LANES, _LANES), matrix, **attributes)
            return self._b.reshape(part, (size,))
        return self._b.op(opcode, x.type, (size,), x, **attributes)

    # These four take and give the result of `to_bits`.

    def all_gather(self, x: Op) -> Op:
        return self._collective("all-gather", x, x.size * self._ranks)

    def all_to_all(self, x: Op) -> Op:
        return self._collective("all-to-all", x, x.size)

    def scatter(self, x: Op, root_replica: Op, root_rank: Op) -> Op:
        b, part = self._b, x.size // self._ranks
        if x.type == "f64":  # Adding zeros would lose -0.0 and subnormals.
            rows = b.reshape(self.all_to_all(x), (self._ranks, part))
            start = root_rank, b.full("s32", (), 0)
            row = b.op(
                "dynamic-slice", "f64", (1, part), rows, *start, dynamic_slice_sizes=(1, part)
            )
            return b.reshape(row, (part,))
        if x.type == "u64":
            rows = b.reshape(x, (self._ranks, part))
            halves = [
                b.convert(h, "u32") for h in (rows, b.binary("shift-right-logical", rows, 32))
            ]
            words = b.reshape(b.concatenate(halves, axis=1), (2 * x.size,))
            mine = self.scatter(words, root_replica, root_rank)
            low, high = (b.convert(b.slice(mine, start, part), "u64") for start in (0, part))
            return b.binary("or", low, b.binary("shift-left", high, 32))
        return self._collective("reduce-scatter", self._only_on(root_replica, x), part, "add")

    def broadcast(self, x: Op, root_replica: Op, root_rank: Op) -> Op:
        if x.type in ("f64", "u64"):
            part = self.scatter(self._divisible(x), root_replica, root_rank)
            return self._b.slice(self.all_gather(part), 0, x.size)
        return self._collective("all-reduce", self._only_on(root_replica, x), x.size, "add")

    def _only_on(self, replica: Op, x: Op) -> Op:
        b = self._b
        here = b.convert(b.op("replica-id", "u32", ()), "s32")
        return b.select(b.compare("EQ", here, replica), x, 0)

    def _divisible(self, x: Op) -> Op:
        return self._b.pad(x, x.size + -x.size % self._ranks)

    def reduce(self, x: Op, op: str, *, scatter: bool) -> Op:
        """Reduce across ranks. Each rank gets the whole result, or with `scatter` its part."""
        b, type = self._b, x.type
        if type == "pred":
            op = _BOOLEAN_OPS.get(op, op)
            return b.convert(self.reduce(b.convert(x, "u8"), op, scatter=scatter), type)
        # The sum of an f16 average would overflow long before the average does.
        if type.startswith("f8") or (type == "f16" and op == "avg"):
            return b.convert(self.reduce(b.convert(x, "f32"), op, scatter=scatter), type)
        if op in ("min", "max") and _is_float(type) and type != "f64":
            return b.convert(self._extreme(b.convert(x, "f32"), op, scatter), type)

        opcode = _OPCODES[op]
        if TYPES[type][1] == 64:
            native = opcode == "add" and not scatter and type != "u64"
        else:
            native = opcode not in ("and", "or", "xor")
        if native and scatter:
            total = self._collective("reduce-scatter", x, x.size // self._ranks, opcode)
        elif native:
            total = self._collective("all-reduce", x, x.size, opcode)
        else:
            total = self._fold(self.all_to_all(self._divisible(x)), opcode)
            if not scatter:
                total = b.slice(self.all_gather(total), 0, x.size)
        return b.binary("divide", total, self._ranks) if op == "avg" else total

    def _fold(self, x: Op, opcode: str) -> Op:
        """Combine the ranks' parts, which lie end to end, by repeated halving."""
        b, part = self._b, x.size // self._ranks
        while x.size > part:
            half = x.size // part // 2 * part
            sides = b.slice(x, 0, half), b.slice(x, half, half)
            folded = b.binary(opcode, *sides)
            if _is_float(x.type) and opcode in ("minimum", "maximum"):
                for side in sides:
                    folded = b.select(b.compare("NE", side, side), side, folded)
            x = b.concatenate([folded, b.slice(x, 2 * half, x.size - 2 * half)])
        return x

    def _extreme(self, x: Op, op: str, scatter: bool) -> Op:
        """The min or max of f32, through integers that sort alike and in which a NaN wins."""
        b = self._b

        def flip_negatives(bits: Op) -> Op:
            sign = b.binary("shift-right-arithmetic", bits, 31)
            return b.binary("xor", bits, b.binary("and", sign, _INT32_MAX))

        winner = _INT32_MAX if op == "max" else _INT32_MIN
        keys = b.select(b.compare("NE", x, x), winner, flip_negatives(b.bitcast(x, "s32")))
        return b.bitcast(flip_negatives(self.reduce(keys, op, scatter=scatter)), "f32")
