"""Carries any bits in f32 values that come through an addition of zeros unchanged.

The TPU compiler keeps a reduce-scatter only for floats, but adding zeros to a float loses -0.0,
subnormals and NaN payloads. A float whose two lowest exponent bits differ is none of those. So each
word gives up the lower of the two, and one more float holds that bit of 16 words: 17 for 16.
"""

from torch_xla_ext.hlo.builder import TYPES, Builder, XlaOp

_PLANES = 16
_BIT = 23  # The lowest bit of the exponent.
_ONE = 0x3F800000  # 1.0, whose mantissa has room for the bits that the words gave up.


def row_multiple(type: str) -> int:
    """What the rows of a part must be a multiple of, so that each plane has whole tiles of 8."""
    return 8 * _PLANES * 32 // TYPES[type][1]


def encode(b: Builder, part: XlaOp) -> list[XlaOp]:
    """From a matrix of unsigned integers to the two f32 matrices that travel end to end."""
    width = TYPES[part.type][1]
    rows = part.dims[0] * width // 32
    words = b.convert(b.slice(part, 0, rows), "u32")
    for i in range(1, 32 // width):
        more = b.convert(b.slice(part, i * rows, rows), "u32")
        words = b.binary("or", words, b.binary("shift-left", more, i * width))

    height = rows // _PLANES
    spare = b.full("u32", (height, part.dims[1]), _ONE)
    for i in range(_PLANES):
        bit = b.binary("and", b.slice(words, i * height, height), 1 << _BIT)
        spare = b.binary("or", spare, b.binary("shift-right-logical", bit, _BIT - i))
    # Flips the bit wherever it equals the one above it.
    unlike = b.binary("xor", words, b.binary("shift-right-logical", words, 1))
    safe = b.binary("xor", words, b.binary("xor", b.binary("and", unlike, 1 << _BIT), 1 << _BIT))
    return [b.bitcast(safe, "f32"), b.bitcast(spare, "f32")]


def decode(b: Builder, floats: XlaOp, type: str) -> XlaOp:
    """The matrix that was encoded."""
    height, columns = floats.dims[0] // (_PLANES + 1), floats.dims[1]
    planes = b.reshape(b.bitcast(floats, "u32"), (_PLANES + 1, height, columns))
    safe, dims = b.slice(planes, 0, _PLANES), (_PLANES, height, columns)
    spare = b.reshape(b.slice(planes, _PLANES, 1), dims[1:])
    bits = b.binary(
        "shift-right-logical",
        b.op("broadcast", "u32", dims, spare, dimensions=(1, 2)),
        b.op("iota", "u32", dims, dimensions=0),
    )
    bit = b.binary("shift-left", b.binary("and", bits, 1), _BIT)
    words = b.binary("or", b.binary("and", safe, ~(1 << _BIT)), bit)
    words = b.reshape(words, (_PLANES * height, columns))
    shifts = range(0, 32, TYPES[type][1])
    return b.concatenate(
        [b.convert(b.binary("shift-right-logical", words, n), type) for n in shifts]
    )
