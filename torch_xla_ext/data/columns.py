"""The columns of a batch or a result: the parts with one entry for each sample."""

from typing import Any

import numpy as np
import torch

Array = torch.Tensor | np.ndarray


def name(root: str, path: tuple[Any, ...]) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def describe(array: Array, axis: int | None) -> str:
    """Such as "float32[rows, 8]"."""
    dims = ["rows" if dim == axis else str(size) for dim, size in enumerate(array.shape)]
    return f"{str(array.dtype).removeprefix('torch.')}[{', '.join(dims)}]"


def select(array: Any, axis: int, picks: list[int]) -> Any:
    if isinstance(array, np.ndarray):
        return array.take(picks, axis)
    if picks == list(range(len(picks))):
        return array if len(picks) == array.shape[axis] else array.narrow(axis, 0, len(picks))
    return array.index_select(axis, torch.tensor(picks, device="cpu").to(array.device))
