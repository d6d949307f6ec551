"""Rounds the lengths of sequences up, so that a few programs serve them all."""


def bucket(length: int, limit: int | None = None) -> int:
    """A power of two from 16, or `limit` if that is shorter and still holds the length."""
    size = max(16, 1 << (length - 1).bit_length())
    return max(length, min(size, limit or size))
