"""One program for each form in which a collective is lowered."""

import math
from collections.abc import Iterator
from typing import Any

from torch_xla_ext import hlo
from torch_xla_ext.hlo.builder import TYPES
from torch_xla_ext.hlo.lowering import (
    ALL_GATHER,
    BROADCAST,
    LOWERINGS,
    REDUCE_SCATTER,
    SCATTER,
    Lowering,
)
from torch_xla_ext.objects import plan


def _collective(
    lowering: Lowering, type: str, slot: tuple[int, ...], groups: Any, op: str | None, **form: bool
) -> hlo.Collective:
    whole = (len(groups[0]) * slot[0], *slot[1:])
    sides = [(whole if per_rank else slot,) for per_rank in (lowering.scatters, lowering.gathers)]
    return hlo.Collective(lowering, type, sides[0], sides[1], groups, op, **form)


def _operators(type: str) -> list[str]:
    ops = ["sum", "product", "min", "max"] + ["avg"] * (type != "pred")
    return ops + ["band", "bor", "bxor"] * ("f" not in type)


def lowerings(replicas: int) -> Iterator[tuple[str, str, hlo.Program]]:
    """Every form of program that xlax launches, with a name and an element type."""
    world = (tuple(range(replicas)),)
    strided = tuple(tuple(range(first, replicas, 2))[::-1] for first in range(2))
    groups = strided if replicas % 2 == 0 and replicas > 2 else world
    ring = math.gcd(replicas, 4)  # Large parts have forms of their own in small groups.
    rings = tuple(tuple(range(first, first + ring)) for first in range(0, replicas, ring))
    for type in TYPES:
        for kind in LOWERINGS:
            plain = "sum" if kind.reduces else None
            for op in _operators(type) if plain else [plain]:
                name = f"{kind.name} {op or ''}".strip()
                yield name, type, _collective(kind, type, (6,), world, op)
                if op in ("max", "bor"):  # These stand for the reductions that move and then fold.
                    yield f"{name}, subgroup", type, _collective(kind, type, (6,), groups, op)
            # The token is the same code for every operator.
            program = _collective(kind, type, (6,), groups, plain, chained=True)
            yield f"{kind.name}, fused subgroup", type, program
            program = _collective(kind, type, (3, 130), world, plain, shaped=True)
            yield f"{kind.name}, wide rows", type, program
        bulk = (2048 * 8 // TYPES[type][1] + 1, 128)
        yield "scatter, large", type, _collective(SCATTER, type, bulk, rings, None, shaped=True)
        if "f" in type:  # Floats that fill whole rows go as a matrix.
            program = _collective(REDUCE_SCATTER, type, (1024,), world, "sum", chained=True)
            yield "reduce_scatter, whole rows", type, program
            program = _collective(REDUCE_SCATTER, type, bulk, rings, "max", shaped=True)
            yield "reduce_scatter max, large", type, program
        if type in ("f32", "s64"):
            for kind in LOWERINGS:
                plain = "sum" if kind.reduces else None
                program = _collective(kind, type, (6,), groups, plain, chained=True, pinned=True)
                yield f"{kind.name}, in torch.compile", type, program
        yield "padding", type, hlo.Regroup(type, ((2, 3),), ((12,),), (2, 0, 4), (4, 4, 4))
        yield (
            "unpadding",
            type,
            hlo.Regroup(type, ((12,),), ((2,), (0,), (4,)), (4, 4, 4), (2, 0, 4)),
        )
        yield "conversion", type, hlo.Convert(hlo.Array("f32", (6,)), type)
    for size in sorted({*plan.BUCKETS, *plan.FRAME_BUCKETS}):
        for kind in (ALL_GATHER, BROADCAST, SCATTER):
            if kind is BROADCAST or plan.pieces(size, replicas) == [size]:
                program = _collective(kind, "u8", (size,), world, None)
                yield f"objects, {kind.name} of {size >> 10} KiB", "u8", program
