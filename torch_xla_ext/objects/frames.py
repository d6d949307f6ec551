"""The frame that opens every object collective. A small object fits in it whole.

Layout, little-endian: CRC-32 of the rest of the first 4 KiB, as far as they are used (u32), version
(u16), flags (u16), the payload's size (u64), and then the payload's first bytes. A frame has 4 KiB,
except in a gather whose ranks have agreed on more.
"""

import struct
import zlib
from typing import NamedTuple

from torch_xla_ext.objects.payload import DamagedError, Payload

VERSION = 1
FRAME_BYTES = 4096
_HEADER = struct.Struct("<IHHQ")
HEADER_BYTES = _HEADER.size
INLINE_BYTES = FRAME_BYTES - HEADER_BYTES

FAILED = 1  # The payload is the text of the sender's error.
MORE = 2  # In a scatter: the object of some rank does not fit in its frame.
PLAIN = 4  # Loading needs only Python and NumPy. In a scatter, that holds for all objects.


class Frame(NamedTuple):
    flags: int
    size: int
    inline: memoryview


def pack(payload: Payload, flags: int, out: memoryview) -> int:
    """Returns how many bytes it has filled."""
    end = _HEADER.size + payload.read(0, out[_HEADER.size :])
    _HEADER.pack_into(out, 0, 0, VERSION, flags, payload.size)
    struct.pack_into("<I", out, 0, zlib.crc32(out[4 : min(end, FRAME_BYTES)]))
    return end


def unpack(data: memoryview, limit: int) -> Frame:
    """Check a frame before anything is allocated for the size that it claims."""
    if len(data) < FRAME_BYTES:
        raise DamagedError(f"a frame has at least {FRAME_BYTES} bytes, but {len(data)} arrived")
    checksum, version, flags, size = _HEADER.unpack_from(data)
    end = _HEADER.size + min(size, INLINE_BYTES)
    if checksum != zlib.crc32(data[4:end]):
        raise DamagedError("the frame's checksum is wrong; the ranks may be in different calls")
    if version != VERSION:
        raise DamagedError(
            f"the frame has version {version}, not {VERSION}; "
            "install the same torch_xla_ext on all hosts"
        )
    if size > (INLINE_BYTES if flags & FAILED else limit):
        raise DamagedError(f"the frame claims {size} bytes, over this rank's limit of {limit}")
    return Frame(flags, size, data[_HEADER.size : _HEADER.size + size])
