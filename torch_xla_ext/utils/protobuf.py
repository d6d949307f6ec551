"""The protobuf wire format, for the few fields of XLA's messages that this package touches.

No installed package ships Python classes for XLA's protos, so the protobuf library has no schema
to work from.
"""

from collections.abc import Iterable, Iterator

Value = int | bytes | str
Field = tuple[int, Value | Iterable[Value]]

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def _varint(number: int) -> bytes:
    number &= (1 << 64) - 1
    out = bytearray()
    while number >= 0x80:
        out.append(number & 0x7F | 0x80)
        number >>= 7
    out.append(number)
    return bytes(out)


def _read_varint(data: bytes, at: int) -> tuple[int, int]:
    number = shift = 0
    while data[at] & 0x80:
        number |= (data[at] & 0x7F) << shift
        shift += 7
        at += 1
    return number | data[at] << shift, at + 1


def encode(*fields: Field) -> bytes:
    """A message from (field number, value) pairs. An iterable value makes a repeated field."""
    parts = []
    for number, values in fields:
        for value in [values] if isinstance(values, int | bytes | str) else values:
            if isinstance(value, int):
                parts += [_varint(number << 3 | _VARINT), _varint(value)]
            else:
                data = value.encode() if isinstance(value, str) else value
                parts += [_varint(number << 3 | _BYTES), _varint(len(data)), data]
    return b"".join(parts)


def _scan(message: bytes) -> Iterator[tuple[int, int | bytes, slice]]:
    """Each field's number, its value, and where the whole field lies in the message."""
    at = 0
    while at < len(message):
        start = at
        tag, at = _read_varint(message, at)
        value: int | bytes
        if tag & 7 == _VARINT:
            value, at = _read_varint(message, at)
        else:
            if tag & 7 == _BYTES:
                size, at = _read_varint(message, at)
            else:
                size = {_FIXED64: 8, _FIXED32: 4}[tag & 7]
            value, at = message[at : at + size], at + size
        yield tag >> 3, value, slice(start, at)


def submessages(message: bytes, number: int) -> list[bytes]:
    """The values of a message, string or bytes field."""
    return [value for n, value, _ in _scan(message) if n == number and isinstance(value, bytes)]


def submessage(message: bytes, number: int) -> bytes:
    """The value of a single message, string or bytes field; empty if it is unset."""
    return b"".join(submessages(message, number))


def integers(message: bytes, number: int) -> list[int]:
    """The values of an integer field, packed or not."""
    found = []
    for n, value, _ in _scan(message):
        if n != number:
            continue
        if isinstance(value, int):
            found.append(value)
            continue
        at = 0
        while at < len(value):
            item, at = _read_varint(value, at)
            found.append(item)
    return found


def integer(message: bytes, number: int) -> int:
    """The value of a single integer field; 0 if it is unset."""
    return (integers(message, number) or [0])[-1]


def replace(message: bytes, *fields: Field) -> bytes:
    """The message with new values for these fields."""
    numbers = {number for number, _ in fields}
    kept = [message[where] for n, _, where in _scan(message) if n not in numbers]
    return b"".join(kept) + encode(*fields)
