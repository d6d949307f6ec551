"""Hashes that are equal in all processes for equal data. Saved positions depend on their values."""

import hashlib
import numbers
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from torch_xla_ext.utils import trees

# A glimpse reads this many parts of a container, elements of an array, and levels of nesting.
_PARTS, _ELEMENTS, _LEVELS = 32, 4096, 4


def spread(length: int, most: int) -> range:
    """At most `most` evenly spaced indices."""
    return range(0, length, max(1, -(-length // most)))


def indices(keys: Any) -> Any:
    """An array if they are whole numbers, since that is hashed much faster than a list."""
    try:
        return np.asarray(keys).astype(np.int64, casting="same_kind")
    except (TypeError, ValueError):
        return list(keys)


def _hash(*parts: bytes) -> bytes:
    return hashlib.sha256(b"".join(parts)).digest()[:16]


def _elements(array: torch.Tensor | np.ndarray, whole: bool) -> bytes:
    if isinstance(array, torch.Tensor):
        if array.is_nested:
            return b"".join(_elements(row, whole) for row in array.unbind())
        if array.layout != torch.strided or not array.is_cpu:
            return repr(array.shape).encode()
        array = array.dequantize() if array.is_quantized else array
    flat = array.reshape(-1)
    flat = flat if whole else flat[:: spread(len(flat), _ELEMENTS).step]
    if isinstance(flat, np.ndarray):
        return flat.tobytes()
    flat = flat.detach().resolve_conj().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().tobytes()


def _digest(value: Any, levels: int | None) -> bytes:
    """With a number of `levels` it is a glimpse."""
    if isinstance(value, np.ndarray) and value.dtype.hasobject:
        return _digest(value.tolist(), levels)
    if isinstance(value, torch.Tensor | np.ndarray):
        return _hash(_elements(value, levels is None))
    if isinstance(value, str | bytes | range | numbers.Number | os.PathLike | None):
        return _hash(repr(value).encode())
    if hasattr(type(value), "tobytes"):  # Images and buffers.
        return _hash(bytes(value.tobytes()))
    if levels == 0:
        return b""
    inner = levels and levels - 1
    if isinstance(value, list | tuple):
        picks = range(len(value)) if levels is None else spread(len(value), _PARTS)
        return _hash(*(_digest(value[i], inner) for i in picks))
    if isinstance(value, Mapping | set | frozenset):  # Their order can differ between processes.
        if levels and len(value) > _PARTS**2:
            return _digest(len(value), None)
        entries = value.items() if isinstance(value, Mapping) else ((key, None) for key in value)
        return _hash(*sorted(_digest(key, inner) + _digest(part, inner) for key, part in entries))
    if fields := trees.children(value):
        return _digest(fields, levels)
    if fields := trees.attributes(value):  # They can lead to the whole data set, or back here.
        return _digest(fields, levels or _LEVELS)
    return _hash(re.sub("0x[0-9a-f]+", "", repr(value)).encode())


def digest(value: Any) -> bytes:
    """It follows the content, and the order of lists but not that of a dict's keys."""
    return _digest(value, None)


def glimpse(value: Any) -> bytes:
    """A digest of a bounded part, which is cheap for large values too."""
    return _digest(value, _LEVELS)
