"""Carries the uint8 arrays of an object collective over one of an engine's routes."""

import abc

import numpy as np
import torch

from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.schedule.reads import Read
from torch_xla_ext.transport.device import Device
from torch_xla_ext.transport.routing import Route
from torch_xla_ext.transport.transfer import Transfer

_NOTHING = np.empty(0, np.uint8)


class _Wire(abc.ABC):
    def __init__(self, engine: Engine, call: Call) -> None:
        self.rank, self.size = engine.rank, len(engine.ranks)
        self._engine, self._call = engine, call

    @abc.abstractmethod
    def _move(
        self, kind: str, data: np.ndarray, size: int, root: int | None, keep: bool
    ) -> np.ndarray:
        """Run one collective on a flat array. Its result has `size` bytes."""

    def all_gather(self, row: np.ndarray, keep: bool) -> np.ndarray:
        rows = self._move("all_gather", row, self.size * len(row), None, keep)
        return rows.reshape(-1, len(row))

    def broadcast(self, row: np.ndarray, root: int, keep: bool) -> np.ndarray:
        return self._move("broadcast", row, len(row), root, keep)

    def scatter(self, rows: np.ndarray, root: int) -> np.ndarray:
        return self._move("scatter", rows.reshape(-1), rows.shape[1], root, True)


class DeviceWire(_Wire):
    def __init__(self, engine: Engine, call: Call, route: Route) -> None:
        super().__init__(engine, call)
        self._device = Device(route)

    def _move(
        self, kind: str, data: np.ndarray, size: int, root: int | None, keep: bool
    ) -> np.ndarray:
        result, scalar = self._device.exchange_bytes(kind, torch.from_numpy(data), (size,), root)
        read = Read(result if keep else scalar)
        self._engine.land(self._call, read, on_device=True)
        return read.value.numpy() if keep else _NOTHING


class HostWire(_Wire):
    def _move(
        self, kind: str, data: np.ndarray, size: int, root: int | None, keep: bool
    ) -> np.ndarray:
        result = np.empty(size, np.uint8)
        width = min(len(data), size)
        send, receive = (width,) * (len(data) // width), (width,) * (size // width)
        ends = [torch.from_numpy(data)], [torch.from_numpy(result)]
        transfer = Transfer(kind, *ends, send, receive, root=root)
        self._engine.land(self._call, self._engine.host.start(transfer), on_device=False)
        return result
