"""Describes calls as PyTorch's flight recorder does. Native code keeps and writes them."""

import contextlib
import math
import os
import pickle
from collections.abc import Sequence
from typing import Any

from torch_xla_ext.guard import _native, jobs
from torch_xla_ext.guard.calls import Operands, printable
from torch_xla_ext.utils import settings

_SIZE_VARIABLES = "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE"
_PREFIX_VARIABLES = "TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"
# The analyser refuses any other name. Ours start with these, the barrier aside.
_NAMES = [
    "all_reduce",
    "all_gather",
    "all_to_all",
    "reduce_scatter",
    "reduce",
    "broadcast",
    "gather",
    "scatter",
]
# It checks the size of just the first tensor in these.
_FLAT = "all_gather", "reduce_scatter", "all_to_all"


def buffer_size() -> int:
    name = next((name for name in _SIZE_VARIABLES if name in os.environ), None)
    return settings.integer(name, 0) if name else 2000


def path(job: str, rank: int) -> str:
    """Where this rank's record goes. Empty if nowhere."""
    prefix = next(filter(None, map(os.environ.get, _PREFIX_VARIABLES)), None)
    with contextlib.suppress(OSError):
        if buffer_size() and prefix:
            os.makedirs(os.path.dirname(file := os.path.abspath(f"{prefix}{rank}")), exist_ok=True)
            return file
        if buffer_size():
            return str(jobs.folder(create=True) / job / f"rank_{rank}")
    return ""


def whereabouts(activity: _native.Activity) -> str:
    """A last line for an error, if there is a record."""
    file = printable(os.fsdecode(activity.saved()))
    return file and f"\nThis rank's flight record is {file}"


def _pickled(value: Any) -> bytes:
    """Only the opcodes that build it, which can then be part of a larger pickle."""
    return pickle.dumps(value, 2)[2:-1]


def _sizes(name: str, known: str, operands: Operands | None) -> list[list[list[int]]]:
    """Those of the inputs and the outputs. Zero where the analyser would see a false mismatch."""
    if operands is None:
        return [[[0]], [[0]]]
    sides = operands.inputs, operands.outputs
    slots = {"reduce_scatter": sides[0], "all_gather": sides[1]}.get(name, ())
    if len(set(map(math.prod, slots))) > 1:
        return [[[0]], [[0]]]
    if known in _FLAT:
        return [[[sum(map(math.prod, side))]] for side in sides]
    return [list(map(list, side)) for side in sides]


class Streams:
    """One group's collectives, and its messages.

    The analyser expects every member of a group in each call. So the messages from one rank to
    another count as a group of those two.
    """

    def __init__(self, id: str, label: str, rank: int, ranks: Sequence[int]) -> None:
        self._id, self._label, self._me, self._ranks = id, label, ranks[rank], ranks
        self._streams: dict[str, _native.Stream] = {}
        self.group = self._stream(id, ranks)

    def _stream(self, id: str, ranks: Sequence[int]) -> _native.Stream:
        if id not in self._streams:
            config = {"name": id, "desc": self._label, "ranks": str(list(ranks))}
            self._streams[id] = _native.Stream(id, printable(self._label), _pickled(config))
        return self._streams[id]

    def kind(self, name: str, detail: str, own: str, operands: Operands | None) -> _native.Kind:
        id, ranks = self._id, self._ranks
        known = next(filter(name.startswith, _NAMES), "all_reduce_barrier")
        if operands and name in ("send", "recv"):
            ends = self._me, self._me if operands.peer is None else ranks[operands.peer]
            source, target = ends if name == "send" else ends[::-1]
            id, ranks = f"{id} {source}->{target}", sorted(set(ends))
            arrow = "->" if name == "send" else "<-"
            known = f"{name} {ranks.index(ends[0])}{arrow}{ranks.index(ends[1])}"
        inputs, outputs = _sizes(name, known, operands)
        dtype = str(operands.dtype).removeprefix("torch.") if operands else "uint8"
        entry = {
            "process_group": (id, self._label),
            "profiling_name": f"nccl:{known}",
            "is_p2p": id != self._id,
            "state": "scheduled",
            "input_sizes": inputs,
            "output_sizes": outputs,
            "input_dtypes": [dtype] * len(inputs),
            "output_dtypes": [dtype] * len(outputs),
        }
        text = printable(f"{name}({', '.join(filter(None, [detail, own]))})")
        return _native.Kind(self._stream(id, ranks), text, _pickled(entry), id != self._id)
