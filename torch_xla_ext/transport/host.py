"""Runs transfers on the host, over Gloo. XLA tensors are copied down and back up."""

import datetime
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d, xla
from torch_xla_ext.transport.transfer import Transfer, store

_GLOO_OPS = {
    "sum": dist.ReduceOp.SUM,
    "avg": dist.ReduceOp.SUM,
    "product": dist.ReduceOp.PRODUCT,
    "min": dist.ReduceOp.MIN,
    "max": dist.ReduceOp.MAX,
    "band": dist.ReduceOp.BAND,
    "bor": dist.ReduceOp.BOR,
    "bxor": dist.ReduceOp.BXOR,
}
# The dtypes that Gloo cannot reduce, and what stands in for them.
_WIDER = {
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float8_e4m3fn: torch.float32,
    torch.float8_e5m2: torch.float32,
}
_SIGN_BIT = -(2**63)


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The tensors end to end on the CPU. For one dense CPU tensor this is a view of it."""
    tensors = xla.download(tensors) if xla.holds(tensors[0]) else tensors
    parts = [tensor.detach().resolve_neg().contiguous().view(-1) for tensor in tensors]
    flat = parts[0] if len(parts) == 1 else torch.cat(parts)
    return flat.as_strided((flat.numel(),), (1,))  # A single element may have any stride.


def fill(targets: Sequence[torch.Tensor], flat: torch.Tensor) -> None:
    """Cut a flat CPU tensor into the targets."""
    parts = flat.split([target.numel() for target in targets])
    values = [part.view(target.shape) for part, target in zip(parts, targets, strict=True)]
    if xla.holds(targets[0]):
        values = [xla.upload(value, targets[0].device) for value in values]
    elif len(targets) == 1 and flat.data_ptr() == targets[0].data_ptr():
        return  # Gloo wrote in place.
    store(targets, values)


def room_for(targets: Sequence[torch.Tensor]) -> torch.Tensor:
    """A flat CPU tensor to receive into: the target itself if that is possible."""
    first = targets[0]
    if len(targets) == 1 and first.is_cpu and first.is_contiguous() and not first.is_neg():
        return flatten(targets)
    return torch.empty(sum(target.numel() for target in targets), dtype=first.dtype, device="cpu")


def raw(flat: torch.Tensor) -> torch.Tensor:
    """As bytes, which Gloo can move whatever the dtype."""
    return flat.view(torch.uint8)


class HostFlight:
    def __init__(self, work: Any, land: Callable[[], None]) -> None:
        self._work, self._land = work, land

    def wait(self, seconds: float) -> bool:
        try:
            return bool(self._work.wait(datetime.timedelta(seconds=max(seconds, 0.001))))
        except RuntimeError:  # Its own error, or just the end of this wait.
            return bool(self._work.is_completed())

    def finish(self) -> None:
        self._work.wait()
        self._land()


class Host:
    """The host route of one group. One thread at a time may start transfers."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._rank, self._size = gloo.rank(), gloo.size()

    def start(self, transfer: Transfer) -> HostFlight:
        if transfer.sources[0].is_sparse:
            work = self._gloo.allreduce(list(transfer.sources))
            return HostFlight(work, lambda: None)
        begin = self._reduce if transfer.op else getattr(self, f"_{transfer.kind}")
        work, result = begin(transfer)
        return HostFlight(work, lambda: fill(transfer.targets, result()) if transfer.keep else None)

    def _reduce(self, transfer: Transfer) -> tuple[Any, Callable[[], torch.Tensor]]:
        assert transfer.op is not None
        op, flat = transfer.op, flatten(transfer.sources)
        dtype = flat.dtype
        if dtype == torch.bool and op == "sum":  # Gloo would add the bytes.
            op = "max"
        wider = torch.float32 if (dtype, op) == (torch.float16, "avg") else _WIDER.get(dtype, dtype)
        in_place = transfer.sources is transfer.targets and transfer.keep
        total = flat.to(wider, copy=not in_place)
        # Flipping the sign bit makes int64 sort as uint64 does.
        flip = _SIGN_BIT if dtype == torch.uint64 and op in ("min", "max") else None
        if flip:
            total ^= flip

        def result() -> torch.Tensor:
            mine = total.split(transfer.send)[
                self._rank if transfer.kind == "reduce_scatter" else 0
            ]
            if flip:
                mine ^= flip
            if op == "avg" and dtype.is_floating_point:
                mine = mine / self._size
            elif op == "avg":
                return torch.from_numpy(_truncated(mine.to(dtype).numpy(), self._size))
            return mine.to(dtype)

        options = c10d.collective_options("Allreduce", reduceOp=_GLOO_OPS[op])
        return self._gloo.allreduce([total], options), result

    def _broadcast(self, transfer: Transfer) -> tuple[Any, Callable[[], torch.Tensor]]:
        is_root = self._rank == transfer.root
        flat = flatten(transfer.sources) if is_root else room_for(transfer.targets)
        options = c10d.collective_options("Broadcast", rootRank=transfer.root)
        return self._gloo.broadcast([raw(flat)], options), lambda: flat

    def _scatter(self, transfer: Transfer) -> tuple[Any, Callable[[], torch.Tensor]]:
        sent = []
        if self._rank == transfer.root:
            sent = [[raw(part) for part in flatten(transfer.sources).split(transfer.send)]]
        room = room_for(transfer.targets)
        options = c10d.collective_options("Scatter", rootRank=transfer.root)
        return self._gloo.scatter([raw(room)], sent, options), lambda: room

    def _all_gather(self, transfer: Transfer) -> tuple[Any, Callable[[], torch.Tensor]]:
        mine = flatten(transfer.sources)
        if not transfer.is_even:
            mine = torch.cat([mine, mine.new_zeros(transfer.width - len(mine))])
        rows = mine.new_empty((self._size if transfer.keep else 0, transfer.width))
        slots = [[raw(row) for row in rows]] if transfer.keep else []
        if transfer.root is None:
            work = self._gloo.allgather(slots, [raw(mine)])
        else:
            options = c10d.collective_options("Gather", rootRank=transfer.root)
            work = self._gloo.gather(slots, [raw(mine)], options)
        if transfer.is_even:
            return work, lambda: rows.view(-1)
        return work, lambda: torch.cat([r[:n] for r, n in zip(rows, transfer.receive, strict=True)])

    def _all_to_all(self, transfer: Transfer) -> tuple[Any, Callable[[], torch.Tensor]]:
        flat = flatten(transfer.sources)
        room = flat.new_empty(sum(transfer.receive))  # The target may be the source.
        receive, send = (
            [n * flat.itemsize for n in side] for side in (transfer.receive, transfer.send)
        )
        options = c10d.collective_options("AllToAll")
        return self._gloo.alltoall_base(raw(room), raw(flat), receive, send, options), lambda: room


def _truncated(values: Any, divisor: int) -> Any:
    """Integer division toward zero, as NCCL averages. torch cannot divide its unsigned dtypes."""
    wide = values.astype("u8" if values.dtype.kind == "u" else "i8")
    return (wide // divisor + ((wide < 0) & (wide % divisor != 0))).astype(values.dtype)
