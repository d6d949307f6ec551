"""The device's memory figures, under the names that `torch.cuda` gives them.

They count the buffers of tensors. A program's temporaries, which include a step's activations, are
in a figure that torch_xla does not pass on.
"""

from torch_xla_ext.device.index import Device, check_device
from torch_xla_ext.device.startup import init


class _Peak:
    """The runtime's peak cannot be reset. Until it rises again, the largest reading stands in."""

    def __init__(self, _rank: object) -> None:
        self._at_reset = self._largest = 0

    def reset(self, used: int, peak: int) -> None:
        self._at_reset, self._largest = peak, used

    def since_reset(self, used: int, peak: int) -> int:
        self._largest = max(self._largest, used, peak if peak > self._at_reset else 0)
        return self._largest


def _peak() -> _Peak:
    from torch_xla_ext.schedule.rank import current_rank

    return current_rank().part(_Peak)


def _read(device: Device) -> tuple[int, int, int]:
    """The bytes in use, their peak, and their limit. Under SPMD, those of the fullest device."""
    init()
    check_device(device)
    import torch_xla.runtime as xr

    from torch_xla_ext._compat import _executor, xla

    readings = []
    for name in xla.local_devices() if xr.is_spmd() else [""]:
        _executor.rename_devices(name)
        try:
            info = xla.memory_info("")
        finally:
            _executor.rename_devices("")
        readings.append((info["bytes_used"], info["peak_bytes_used"], info["bytes_limit"]))
    used, peaks, limits = zip(*readings, strict=True)
    return max(used), max(peaks), min(limits)


def memory_allocated(device: Device = None) -> int:
    """The bytes in use on the device. Work that is traced but not launched has none yet."""
    return memory_stats(device)["allocated_bytes.all.current"]


def max_memory_allocated(device: Device = None) -> int:
    """The peak of the tensors' bytes. It leaves out temporaries, such as a step's activations."""
    return memory_stats(device)["allocated_bytes.all.peak"]


# XLA keeps no cache of freed blocks, and torch_xla does not say what programs reserve.
memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def empty_cache() -> None:
    """There is no cache to empty."""


def ipc_collect() -> None:
    """No other process can hold this one's buffers."""


def reset_accumulated_memory_stats(device: Device = None) -> None:
    """`memory_stats` has no running totals."""


def reset_peak_memory_stats(device: Device = None) -> None:
    used, peak, _ = _read(device)
    _peak().reset(used, peak)


reset_max_memory_allocated = reset_peak_memory_stats


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The free bytes and all bytes."""
    used, _, limit = _read(device)
    return limit - used, limit


def memory_stats(device: Device = None) -> dict[str, int]:
    used, peak, _ = _read(device)
    amounts = {"current": used, "peak": _peak().since_reset(used, peak)}
    return {
        f"{kind}_bytes.all.{moment}": amount
        for kind in ("active", "allocated", "reserved")
        for moment, amount in amounts.items()
    }


def memory_summary(device: Device = None, abbreviated: bool = False) -> str:
    amounts = memory_allocated(device), max_memory_allocated(device), mem_get_info(device)[1]
    text = "XLA tensors: {:,.1f} MiB now, {:,.1f} MiB at the peak, of {:,.1f} MiB"
    return text.format(*(amount / 2**20 for amount in amounts))
