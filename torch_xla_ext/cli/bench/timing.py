"""Measures several pieces of work side by side. All ranks call these functions together."""

import contextlib
import ctypes
import re
import statistics
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met


def count(metric: str) -> int:
    xm.wait_device_ops()
    return int((met.metric_data(metric) or [0])[0])


def _resident(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) << 10 if found else 0


def resident_when_idle() -> int:
    """The process's memory, once the allocator has given back what is free."""
    ctypes.CDLL(None).malloc_trim(0)
    return _resident("VmRSS")


class Clock:
    def __init__(self, gloo: Any) -> None:
        """`gloo` is the group over which the ranks line up and compare figures."""
        self._gloo = gloo

    def worst(self, value: float) -> float:
        tensor = torch.tensor(float(value), dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self._gloo)
        return tensor.item()

    def time(self, run: Callable[[], object], calls: int = 1) -> float:
        """Seconds a call, on the slowest rank."""
        dist.barrier(self._gloo)
        start = time.perf_counter()
        for _ in range(calls):
            run()
        return self.worst((time.perf_counter() - start) / calls)

    def first_call(self, run: Callable[[], object]) -> dict[str, Any]:
        before = count("CompileTime")
        return {"first_seconds": self.time(run), "compiles": count("CompileTime") - before}

    def one_call(self, run: Callable[[], object]) -> dict[str, Any]:
        """With how far the process's memory rose. On MULTICPU that includes the device's."""
        ctypes.CDLL(None).malloc_trim(0)
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        memory, before = _resident("VmRSS"), count("ExecuteTime")
        seconds = self.time(run)
        peak = int(self.worst(_resident("VmHWM") - memory))
        return {
            "seconds": seconds,
            "executions": count("ExecuteTime") - before,
            "peak_bytes": peak,
        }

    def race(
        self, runs: Sequence[Callable[[], object]], calls: Sequence[int], rounds: int
    ) -> list[float]:
        """The median seconds a call of each, over alternating rounds."""
        times = [list(map(self.time, runs, calls)) for _ in range(rounds)]
        return [statistics.median(column) for column in zip(*times, strict=True)]
