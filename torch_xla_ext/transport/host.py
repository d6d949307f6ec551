"""Runs transfers on the host, over Gloo. XLA tensors are copied down and back up.

The functions below `Host` are the host calls that the table of ops names.
"""

import datetime
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.transport import gloo
from torch_xla_ext.transport.buffers import fill, flatten, raw, room_for
from torch_xla_ext.transport.messages import Messages
from torch_xla_ext.transport.transfer import Flight, Plan, Transfer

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
_BITS = {torch.float32: torch.int32, torch.float64: torch.int64}


class GlooFlight(Flight):
    """When Gloo's `work` is done, `result()` gives the flat values for the targets."""

    notices_departures = True

    def __init__(
        self, host: "Host", transfer: Transfer, work: Any, result: Callable[[], torch.Tensor] | None
    ) -> None:
        self._host, self._transfer, self._work, self._result = host, transfer, work, result

    def wait(self, seconds: float) -> bool:
        try:
            return bool(self._work.wait(datetime.timedelta(seconds=max(seconds, 0.001))))
        except RuntimeError:  # Its own error, or just the end of this wait.
            return bool(self._work.is_completed())

    def finish(self) -> None:
        self._work.wait()
        if self._result and self._transfer.keep:
            fill(self._transfer.targets, self._result())

    def abort(self, error: CollectiveError) -> None:
        gloo.disconnect(self._host.gloo)


class Host:
    """The host route of one group. One thread at a time may start collectives."""

    def __init__(self, rank: int, size: int, messages: Messages) -> None:
        self.rank, self.size, self.messages = rank, size, messages
        self.gloo: Any = None  # The engine connects it for the first collective.

    def start(self, transfer: Transfer, plan: Plan) -> Flight:
        return transfer.on_host(self, transfer, plan)

    def close(self, *, abort: bool) -> None:
        self.messages.close()
        if abort and self.gloo is not None:
            gloo.disconnect(self.gloo)


def reduce(host: Host, transfer: Transfer, plan: Plan) -> Flight:
    """Every reduction is an all-reduce, of which a rank may keep only its slot."""
    if transfer.sources[0].is_sparse:
        return GlooFlight(host, transfer, host.gloo.allreduce(list(transfer.sources)), None)
    assert transfer.reduce_op is not None
    op, flat = transfer.reduce_op, flatten(transfer.sources)
    dtype = flat.dtype
    is_extreme = op in ("min", "max")
    if dtype == torch.bool and op == "sum":  # Gloo would add the bytes.
        op = "max"
    by_keys = is_extreme and dtype.is_floating_point  # Gloo keeps or loses a NaN by its rank.
    wider = _WIDER.get(dtype, dtype)
    if (dtype, op) == (torch.float16, "avg") or (by_keys and dtype not in _BITS):
        wider = torch.float32
    in_place = transfer.sources is transfer.targets and transfer.keep
    total = _keys(flat.to(wider), op) if by_keys else flat.to(wider, copy=not in_place)
    # Flipping the sign bit makes int64 sort as uint64 does.
    flip = _SIGN_BIT if dtype == torch.uint64 and is_extreme else None
    if flip:
        total ^= flip

    def result() -> torch.Tensor:
        mine = total.split(transfer.send)[host.rank if len(transfer.send) > 1 else 0]
        if flip:
            mine ^= flip
        if by_keys:
            mine = _flip_negatives(mine).view(wider)
        if op == "avg" and dtype.is_floating_point:
            mine = mine / host.size
        elif op == "avg":
            return torch.from_numpy(_truncated(mine.to(dtype).numpy(), host.size))
        return mine.to(dtype)

    options = c10d.options(c10d.bindings.AllreduceOptions, reduceOp=_GLOO_OPS[op])
    return GlooFlight(host, transfer, host.gloo.allreduce([total], options), result)


def broadcast(host: Host, transfer: Transfer, plan: Plan) -> Flight:
    is_root = host.rank == transfer.root
    flat = flatten(transfer.sources) if is_root else room_for(transfer.targets)
    options = c10d.options(c10d.bindings.BroadcastOptions, rootRank=transfer.root)
    return GlooFlight(host, transfer, host.gloo.broadcast([raw(flat)], options), lambda: flat)


def scatter(host: Host, transfer: Transfer, plan: Plan) -> Flight:
    sent = []
    if host.rank == transfer.root:
        sent = [[raw(part) for part in flatten(transfer.sources).split(transfer.send)]]
    room = room_for(transfer.targets)
    options = c10d.options(c10d.bindings.ScatterOptions, rootRank=transfer.root)
    return GlooFlight(host, transfer, host.gloo.scatter([raw(room)], sent, options), lambda: room)


def all_gather(host: Host, transfer: Transfer, plan: Plan) -> Flight:
    """With a root, only that rank receives."""
    mine = flatten(transfer.sources)
    if not plan.even:
        mine = torch.cat([mine, mine.new_zeros(plan.width - len(mine))])
    receives = transfer.root in (None, host.rank)
    rows = mine.new_empty((host.size if receives else 0, plan.width))
    slots = [[raw(row) for row in rows]] if receives else []
    if transfer.root is None:
        work = host.gloo.allgather(slots, [raw(mine)])
    else:
        options = c10d.options(c10d.bindings.GatherOptions, rootRank=transfer.root)
        work = host.gloo.gather(slots, [raw(mine)], options)

    def result() -> torch.Tensor:
        if plan.even:
            return rows.view(-1)
        return torch.cat([row[:size] for row, size in zip(rows, transfer.receive, strict=True)])

    return GlooFlight(host, transfer, work, result)


def all_to_all(host: Host, transfer: Transfer, plan: Plan) -> Flight:
    flat = flatten(transfer.sources)
    room = flat.new_empty(sum(transfer.receive))  # The target may be the source.
    sizes = ([n * flat.itemsize for n in side] for side in (transfer.receive, transfer.send))
    work = host.gloo.alltoall_base(raw(room), raw(flat), *sizes, c10d.bindings.AllToAllOptions())
    return GlooFlight(host, transfer, work, lambda: room)


def send(host: Host, transfer: Transfer, plan: Plan) -> Flight:
    assert transfer.root is not None
    return host.messages.send(transfer.sources[0], transfer.root, transfer.tag)


def recv(host: Host, transfer: Transfer, plan: Plan) -> Flight:
    return host.messages.receive(transfer.targets[0], transfer.root, transfer.tag, plan.message)


def _flip_negatives(bits: torch.Tensor) -> torch.Tensor:
    """Makes the bits of floats sort as the floats do. It is its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _keys(values: torch.Tensor, op: str) -> torch.Tensor:
    """Integers that sort as the floats do, and among which a NaN wins, as on the device."""
    bits = values.view(_BITS[values.dtype])
    limits = torch.iinfo(bits.dtype)
    winner = limits.max if op == "max" else limits.min
    return _flip_negatives(bits).masked_fill_(values.isnan(), winner)


def _truncated(values: Any, divisor: int) -> Any:
    """Integer division toward zero, as NCCL averages. torch cannot divide its unsigned dtypes."""
    wide = values.astype("u8" if values.dtype.kind == "u" else "i8")
    return (wide // divisor + ((wide < 0) & (wide % divisor != 0))).astype(values.dtype)
