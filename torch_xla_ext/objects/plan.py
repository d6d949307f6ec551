"""How to move the bytes that do not fit in a frame. All ranks work out the same plan.

Pieces come in a few fixed sizes, so a job compiles only a few programs, and device memory does not
grow with the objects.
"""

import bisect
import itertools
from collections.abc import Sequence

BUCKETS = (4 << 10, 32 << 10, 256 << 10, 2 << 20)
# A gather is the common call, so it has more sizes. Each has room for a power of two and a header.
GATHER_BUCKETS = (*BUCKETS[:2], *((1 << bit) + (4 << 10) for bit in range(17, 22)))
# An object that fits in its first frame is copied once less.
FRAME_BUCKETS = (*GATHER_BUCKETS, (4 << 20) + (4 << 10))
# The most that one execution may hold on a device, across all ranks' pieces.
DEVICE_BYTES = 128 << 20
# One execution costs about as much time as moving this many bytes.
_LAUNCH_BYTES = 128 << 10


def pieces(size: int, ranks: int = 1, sizes: Sequence[int] = BUCKETS) -> list[int]:
    """Bucket sizes that cover `size` bytes, when a device holds one piece from each of `ranks`."""
    buckets = [b for b in sizes if b * ranks <= DEVICE_BYTES] or sizes[:1]
    whole, rest = divmod(size, buckets[-1])
    best = min(buckets, key=lambda bucket: -(-rest // bucket) * (bucket + _LAUNCH_BYTES))
    return [buckets[-1]] * whole + [best] * -(-rest // best)


def first_frame(smallest: int, largest: int, ranks: int) -> int:
    """The size of a gather's first frame, if its frames would need this range of bytes.

    It is large enough for all of them, unless that would pad the smallest much.
    """
    wanted = largest if largest <= 2 * smallest + _LAUNCH_BYTES // ranks else smallest
    if wanted <= BUCKETS[0]:
        return BUCKETS[0]
    buckets = FRAME_BUCKETS if wanted <= FRAME_BUCKETS[-1] else GATHER_BUCKETS
    return pieces(wanted, ranks, buckets)[0]


def shared_size(sizes: Sequence[int]) -> int:
    """How many bytes of each rank's payload should travel together, padded to one width.

    What a rank has beyond that is broadcast by itself. A shared byte is moved once for each rank
    and a broadcast byte twice, so one large object among small ones is not padded for them all.
    """
    ordered = sorted(sizes)
    totals = [0, *itertools.accumulate(ordered)]

    def cost(level: int) -> int:
        first = bisect.bisect_right(ordered, level)
        beyond = len(ordered) - first
        excess = totals[-1] - totals[first] - beyond * level
        return len(ordered) * level + 2 * excess + (beyond + (level > 0)) * 2 * _LAUNCH_BYTES

    return min([*reversed(ordered), 0], key=cost)
