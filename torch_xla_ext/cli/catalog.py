"""Every tensor collective with its known answer. `xlax check`, `xlax bench` and the tests use it.

All ranks' inputs come from one seed, so each rank works out the right result by itself.
"""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from torch_xla_ext._compat import xla
from torch_xla_ext.transport.buffers import flatten, raw

DTYPES = [
    *(torch.float32, torch.bfloat16, torch.float16, torch.float64),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128),
    *(torch.bool, torch.int8, torch.int16, torch.int32, torch.int64),
    *(torch.uint8, torch.uint16, torch.uint32, torch.uint64),
]
_INTEGER_OPS: dict[str, np.ufunc] = {
    "SUM": np.add,
    "AVG": np.add,
    "PRODUCT": np.multiply,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "BAND": np.bitwise_and,
    "BOR": np.bitwise_or,
    "BXOR": np.bitwise_xor,
}


def operators(dtype: torch.dtype) -> list[str]:
    """The names of the ReduceOps that apply."""
    if dtype.is_complex:
        return ["SUM", "AVG"]
    if dtype.is_floating_point:
        return ["SUM", "AVG", "PRODUCT", "MIN", "MAX"]
    return [op for op in _INTEGER_OPS if not (dtype == torch.bool and op == "AVG")]


def _pairs(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return raw(flatten([_pairs(tensor.cpu())]))


def _numbers(tensor: torch.Tensor) -> torch.Tensor:
    return _pairs(tensor.cpu()).double()


# Each tensor that a call wrote or had to leave alone, with its right value.
Outcome = list[tuple[torch.Tensor, torch.Tensor]]


class Sample(NamedTuple):
    """A call that is ready to be made."""

    function: Callable[..., object]
    args: tuple[Any, ...]
    outcome: Outcome

    def run(self) -> Outcome:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            self.function(*self.args)
        return self.outcome


@dataclasses.dataclass
class Trial:
    """The arguments of one call."""

    dtype: torch.dtype = torch.float32
    shape: tuple[int, ...] = (2, 3)
    on_xla: bool = True
    group: Any = None
    root: int = -1  # An index into the group's ranks.
    op: str | None = None
    seed: int = 0
    # A TPU holds f64 as two f32, so only other devices keep all of its bit patterns.
    full_f64: bool = False

    def __post_init__(self) -> None:
        self.rank, self.size = dist.get_rank(self.group), dist.get_world_size(self.group)
        self.ranks = dist.get_process_group_ranks(self.group or dist.group.WORLD)
        self.root %= self.size
        self.src = self.ranks[self.root]
        self.everyone = range(self.size)

    def data(self, *key: int, shape: Sequence[int] | None = None) -> torch.Tensor:
        """Random bits, NaNs included. Floats that get reduced are small, so that order is moot."""
        shape = self.shape if shape is None else shape
        random, count = np.random.default_rng([self.seed, *key]), math.prod(shape)
        inexact = self.dtype.is_floating_point or self.dtype.is_complex
        if self.dtype == torch.bool:
            return torch.from_numpy(random.integers(2, size=count) == 1).reshape(shape)
        if inexact and (self.op or (self.dtype.to_real() == torch.float64 and not self.full_f64)):
            values = random.choice([-2.0, -1.0, 1.0, 2.0], (2, count))
            if self.op:  # In a large group, most ranks add nothing.
                values[random.random((2, count)) > 4 / self.size] = self.op == "PRODUCT"
            mixed = values[0] + 1j * values[1] if self.dtype.is_complex else values[0]
            return torch.from_numpy(mixed).to(self.dtype).reshape(shape)
        raw = random.integers(256, size=(count + 1) * self.dtype.itemsize, dtype=np.uint8)
        return torch.from_numpy(raw).view(self.dtype)[:count].reshape(shape)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self.on_xla:
            return tensor.clone()
        is_float8 = self.dtype.is_floating_point and self.dtype.itemsize == 1
        return xla.upload(tensor) if is_float8 else tensor.to("xla")

    def junk(self, shape: Sequence[int] | None = None) -> torch.Tensor:
        """An output tensor, whose old contents must not matter."""
        return self.put(self.data(self.size, self.rank, 1, shape=shape))

    def rows(self, count: int) -> tuple[int, ...]:
        """The shape for an uneven part."""
        return (count % 3, *self.shape)

    @property
    def reduce_op(self) -> Any:
        return getattr(dist.ReduceOp, self.op or "SUM")

    def reduced(self, *key: int, shape: Sequence[int] | None = None) -> torch.Tensor:
        """The reduction of every rank's `data(rank, *key)`."""
        parts = [self.data(rank, *key, shape=shape) for rank in self.everyone]
        inexact = self.dtype.is_floating_point or self.dtype.is_complex
        wide = torch.complex128 if self.dtype.is_complex else torch.float64
        stack = np.stack([(part.to(wide) if inexact else part).numpy() for part in parts])
        total = np.asarray(_INTEGER_OPS[self.op or "SUM"].reduce(stack, 0, dtype=stack.dtype))
        if self.op == "AVG" and inexact:
            total = np.asarray(total / self.size)
        elif self.op == "AVG":  # Toward zero.
            exact = [abs(n) // self.size * (1 if n > 0 else -1) for n in total.reshape(-1).tolist()]
            total = np.array(exact, total.dtype).reshape(total.shape)
        return torch.from_numpy(total).to(self.dtype)

    def verify(self, outcome: Outcome) -> None:
        for actual, expected in outcome:
            if self.op and (self.dtype.is_floating_point or self.dtype.is_complex):
                error = 2 * torch.finfo(self.dtype).eps if self.op == "AVG" else 0
                right = torch.allclose(_numbers(actual), _numbers(expected), max(error, 1e-6), 0)
            else:  # By way of the device, since torch_xla's download quiets a float16 NaN.
                right = torch.equal(_bytes(actual), _bytes(self.put(expected)))
            if not right or actual.shape != expected.shape:
                raise AssertionError(
                    f"rank {dist.get_rank()} expected {_numbers(expected).flatten()[:6].tolist()} "
                    f"but got {_numbers(actual).flatten()[:6].tolist()} in {self}"
                )


def broadcast(t: Trial) -> Sample:
    x = t.put(t.data(t.rank))
    return Sample(dist.broadcast, (x, t.src, t.group), [(x, t.data(t.root))])


def scatter(t: Trial) -> Sample:
    out = t.junk()
    parts = [t.put(t.data(r)) for r in t.everyone] if t.rank == t.root else None
    return Sample(dist.scatter, (out, parts, t.src, t.group), [(out, t.data(t.rank))])


def gather(t: Trial) -> Sample:
    x = t.put(t.data(t.rank))
    outs = [t.junk() for _ in t.everyone] if t.rank == t.root else None
    outcome = [(x, t.data(t.rank))] + [(out, t.data(r)) for r, out in enumerate(outs or [])]
    return Sample(dist.gather, (x, outs, t.src, t.group), outcome)


def all_gather(t: Trial, uneven: bool = False) -> Sample:
    parts = [t.data(r, shape=t.rows(r + 1) if uneven else None) for r in t.everyone]
    outs = [t.junk(part.shape) for part in parts]
    args = outs, t.put(parts[t.rank]), t.group
    return Sample(dist.all_gather, args, list(zip(outs, parts, strict=True)))


def all_gather_into_tensor(t: Trial) -> Sample:
    whole = torch.cat([t.data(r, shape=t.rows(1)) for r in t.everyone])
    out, x = t.junk(whole.shape), t.put(whole.chunk(t.size)[t.rank])
    return Sample(dist.all_gather_into_tensor, (out, x, t.group), [(out, whole)])


def all_gather_coalesced(t: Trial) -> Sample:
    parts = [[t.data(r, 0), t.data(r, 1, shape=(5,))] for r in t.everyone]
    outs = [[t.junk(x.shape) for x in pair] for pair in parts]
    args = outs, [t.put(x) for x in parts[t.rank]], t.group
    outcome = [(outs[r][i], parts[r][i]) for r in t.everyone for i in range(2)]
    return Sample(dist.all_gather_coalesced, args, outcome)


def all_to_all(t: Trial, uneven: bool = False, single: bool = False) -> Sample:
    def part(source: int, target: int) -> torch.Tensor:
        return t.data(source, target, shape=t.rows(source + 2 * target + 1 if uneven else 1))

    sent, due = [part(t.rank, r) for r in t.everyone], [part(r, t.rank) for r in t.everyone]
    if single:
        whole = torch.cat(due)
        out, x = t.junk(whole.shape), t.put(torch.cat(sent))
        splits = ([len(x) for x in side] if uneven else None for side in (due, sent))
        return Sample(dist.all_to_all_single, (out, x, *splits, t.group), [(out, whole)])
    outs = [t.junk(x.shape) for x in due]
    args = outs, [t.put(x) for x in sent], t.group
    return Sample(dist.all_to_all, args, list(zip(outs, due, strict=True)))


def send_and_recv(t: Trial) -> Sample:
    def trade(*messages: dist.P2POp) -> None:
        for work in dist.batch_isend_irecv(list(messages)):
            work.wait()

    out, after, before = t.junk(), (t.rank + 1) % t.size, (t.rank - 1) % t.size
    sending = dist.P2POp(dist.isend, t.put(t.data(t.rank)), t.ranks[after], t.group)
    receiving = dist.P2POp(dist.irecv, out, t.ranks[before], t.group)
    return Sample(trade, (sending, receiving), [(out, t.data(before))])


def all_reduce(t: Trial) -> Sample:
    x = t.put(t.data(t.rank))
    return Sample(dist.all_reduce, (x, t.reduce_op, t.group), [(x, t.reduced())])


def all_reduce_coalesced(t: Trial) -> Sample:
    xs = [t.put(t.data(t.rank, 0)), t.put(t.data(t.rank, 1, shape=(5,)))]
    outcome = [(xs[0], t.reduced(0)), (xs[1], t.reduced(1, shape=(5,)))]
    return Sample(dist.all_reduce_coalesced, (xs, t.reduce_op, t.group), outcome)


def reduce(t: Trial) -> Sample:
    x = t.put(t.data(t.rank))
    outcome = [(x, t.reduced())] if t.rank == t.root else []
    return Sample(dist.reduce, (x, t.src, t.reduce_op, t.group), outcome)


def reduce_scatter(t: Trial, uneven: bool = False) -> Sample:
    shapes = [t.rows(r + 1) if uneven else t.shape for r in t.everyone]
    out, due = t.junk(shapes[t.rank]), t.reduced(t.rank, shape=shapes[t.rank])
    parts = [t.put(t.data(t.rank, r, shape=shapes[r])) for r in t.everyone]
    return Sample(dist.reduce_scatter, (out, parts, t.reduce_op, t.group), [(out, due)])


def reduce_scatter_tensor(t: Trial) -> Sample:
    shape = t.rows(1)
    whole, out = torch.cat([t.data(t.rank, r, shape=shape) for r in t.everyone]), t.junk(shape)
    x = t.put(whole)
    outcome = [(out, t.reduced(t.rank, shape=shape)), (x, whole)]
    return Sample(dist.reduce_scatter_tensor, (out, x, t.reduce_op, t.group), outcome)


MOVES: dict[str, Callable[[Trial], Sample]] = {
    "broadcast": broadcast,
    "scatter": scatter,
    "gather": gather,
    "all_gather": all_gather,
    "all_gather, uneven": functools.partial(all_gather, uneven=True),
    "all_gather_into_tensor": all_gather_into_tensor,
    "all_gather_coalesced": all_gather_coalesced,
    "all_to_all": all_to_all,
    "all_to_all, uneven": functools.partial(all_to_all, uneven=True),
    "all_to_all_single": functools.partial(all_to_all, single=True),
    "all_to_all_single, uneven": functools.partial(all_to_all, uneven=True, single=True),
    "send and recv": send_and_recv,
}
REDUCTIONS: dict[str, Callable[[Trial], Sample]] = {
    "all_reduce": all_reduce,
    "all_reduce_coalesced": all_reduce_coalesced,
    "reduce": reduce,
    "reduce_scatter": reduce_scatter,
    "reduce_scatter, uneven": functools.partial(reduce_scatter, uneven=True),
    "reduce_scatter_tensor": reduce_scatter_tensor,
}
CALLS = MOVES | REDUCTIONS
# One call for each lowering.
LOWERED = ("broadcast", "scatter", "all_gather", "all_to_all", "all_reduce", "reduce_scatter")
# The other reductions share these two's lowerings.
_EVERY_OPERATOR = ("all_reduce", "reduce_scatter")


def trials(name: str, **settings: Any) -> Iterator[Trial]:
    """The trials that cover one call with these settings."""
    ops: Sequence[str | None] = [None] if name in MOVES else ["SUM"]
    if name in _EVERY_OPERATOR:
        ops = operators(settings.get("dtype", torch.float32))
    return (Trial(op=op, **settings) for op in ops)


def verify(name: str, **settings: Any) -> None:
    """All calls come before any comparison, so a wrong value leaves the ranks in step."""
    for trial, outcome in [(t, CALLS[name](t).run()) for t in trials(name, **settings)]:
        trial.verify(outcome)
