"""The columns of a batch or a result: the parts with one entry for each sample."""

from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

Array = torch.Tensor | np.ndarray


def name(root: str, path: tuple[Any, ...]) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def describe(array: Array, axis: int | None) -> str:
    """Such as "float32[rows, 8]"."""
    dims = ["rows" if dim == axis else str(size) for dim, size in enumerate(array.shape)]
    return f"{str(array.dtype).removeprefix('torch.')}[{', '.join(dims)}]"


def count_sequences(packed: PackedSequence) -> int:
    return int(packed.batch_sizes[0])


def unpack(packed: PackedSequence) -> list[torch.Tensor]:
    """Its sequences, on the host."""
    return [each.detach().clone() for each in unpack_sequence(packed.to("cpu"))]


def select(array: Any, axis: int, picks: list[int]) -> Any:
    """Those rows of a tensor, an array, a list or a PackedSequence."""
    if isinstance(array, PackedSequence):
        is_sorted = array.sorted_indices is None and picks == sorted(picks)
        return pack_sequence(select(unpack(array), 0, picks), is_sorted).to(array.data.device)
    if isinstance(array, list | tuple):
        return type(array)(array[i] for i in picks)
    if isinstance(array, np.ndarray):
        return array.take(picks, axis)
    if picks == list(range(len(picks))):
        return array if len(picks) == array.shape[axis] else array.narrow(axis, 0, len(picks))
    return array.index_select(axis, torch.tensor(picks, device="cpu").to(array.device))
