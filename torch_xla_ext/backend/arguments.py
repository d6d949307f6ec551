"""The checks and the descriptions of arguments that the rows of `ops.py` share."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d, xla
from torch_xla_ext.transport.transfer import Tensors, shapes

_OPS = {
    getattr(dist.ReduceOp, name.upper()): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
}


class ArgumentError(Exception):
    """Says what was expected and what came."""


def describe(tensors: Tensors) -> str:
    """Such as "float32[2, 3]" or "4 x int64[] + int64[5]"."""
    first = tensors[0]
    return _describe(xla.holds(first), first.is_sparse, first.dtype, shapes(tensors))


@functools.lru_cache(4096)
def _describe(on_xla: bool, sparse: bool, dtype: torch.dtype, dims: Sequence[Any]) -> str:
    kind = f"{'' if on_xla else 'cpu '}{'sparse ' * sparse}{str(dtype)[6:]}"
    runs = [(shape, len(list(run))) for shape, run in itertools.groupby(dims)]
    return " + ".join(f"{f'{count} x ' * (count > 1)}{kind}{list(shape)}" for shape, count in runs)


def real(tensors: Tensors, *more: Tensors, sparse: bool = False) -> list[Tensors]:
    """Check that all tensors can travel together, and view complex ones as pairs of reals."""
    lists = [tensors, *more]
    everything = list(itertools.chain(*lists))
    if not everything:
        raise ArgumentError("expected at least one tensor, got an empty list")
    first = everything[0]
    dtype, on_cpu = first.dtype, first.is_cpu
    if not (on_cpu or xla.holds(first)):
        raise ArgumentError(f"expected XLA or CPU tensors, got one on {first.device}")
    for tensor in everything:
        if tensor.dtype != dtype or not (tensor.is_cpu if on_cpu else xla.holds(tensor)):
            raise ArgumentError(
                f"expected one dtype and one device, got {first.dtype} on {first.device} and "
                f"{tensor.dtype} on {tensor.device}; convert them with .to()"
            )
        if tensor.layout != torch.strided and not (sparse and tensor.is_sparse and tensor.is_cpu):
            raise ArgumentError(f"expected dense tensors, got {tensor.layout}; use .to_dense()")
    if dtype.is_complex:
        return [[torch.view_as_real(tensor) for tensor in part] for part in lists]
    return list(map(list, lists))


def only(items: Any) -> Any:
    """ProcessGroup's methods also take a bare tensor in place of a list of one."""
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise ArgumentError(f"expected one tensor or list for this process, got {len(items)}")
    return items[0]


def inner(lists: Sequence[Any]) -> Tensors:
    """The tensors of a list of one list, which may also be empty or not nested."""
    return lists if not lists or isinstance(lists[0], torch.Tensor) else only(lists)


def root_of(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def sizes(tensors: Tensors) -> tuple[int, ...]:
    return tuple([tensor.numel() for tensor in tensors])


def reduction(opts: Any, given: Tensors, sources: Tensors) -> tuple[str, str, Tensors]:
    """The operator's name as shown, the one to run, and the sources, which it may have scaled."""
    op = getattr(opts, "reduceOp", dist.ReduceOp.SUM if opts is None else opts)
    name, dtype = _OPS[getattr(op, "op", op)], given[0].dtype
    shown = name.upper()
    if dtype.is_complex and name not in ("sum", "avg", "premul_sum"):
        raise ArgumentError(f"expected SUM or AVG for {dtype}, got {shown}")
    if dtype.is_floating_point and name in ("band", "bor", "bxor"):
        raise ArgumentError(f"expected an integer or bool dtype for {shown}, got {dtype}")
    if (dtype == torch.bool and name == "avg") or (
        name == "premul_sum" and not (dtype.is_floating_point or dtype.is_complex)
    ):
        raise ArgumentError(f"expected a floating-point dtype for {shown}, got {dtype}")
    if sources[0].is_sparse and name != "sum":
        raise ArgumentError(f"expected SUM for a sparse tensor, got {shown}")
    if name != "premul_sum":
        return shown, name, sources
    factor = c10d.premul_factor(op)
    if isinstance(factor, torch.Tensor):
        factor = factor.to(sources[0].device, sources[0].dtype).reshape(())
    return shown, "sum", [source.detach() * factor for source in sources]


class Members:
    """The ranks of a group, and the checks that depend on them. `rank` counts within the group."""

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self.rank, self.ranks, self.size = rank, ranks, len(ranks)
        self.global_rank = ranks[rank]

    def member(self, role: str, rank: int) -> str:
        """Check a root or a peer, and describe it by its global rank."""
        if not 0 <= rank < self.size:
            raise ArgumentError(
                f"expected {role} to be one of the group's {self.size} ranks, got {rank}"
            )
        return f"{role}={self.ranks[rank]}"

    def one_each(self, what: str, items: Sequence[Any]) -> None:
        if len(items) != self.size:
            raise ArgumentError(
                f"expected {what} to have one entry for each of the group's {self.size} ranks, "
                f"got {len(items)}"
            )

    def alike(self, what: str, parts: Tensors, tensor: torch.Tensor) -> None:
        self.one_each(what, parts)
        for i, part in enumerate(parts):
            if part.shape != tensor.shape:
                raise ArgumentError(
                    f"expected each tensor of {what} to have the shape {list(tensor.shape)}, "
                    f"got {list(part.shape)} at index {i}"
                )

    def own_entry(self, what: str, parts: Tensors, tensor: torch.Tensor) -> None:
        self.one_each(what, parts)
        if parts[self.rank].numel() != tensor.numel():
            raise ArgumentError(
                f"expected {what}[{self.rank}] to have the size of this rank's tensor, "
                f"{list(tensor.shape)}, got {list(parts[self.rank].shape)}"
            )

    def multiple(self, what: str, whole: torch.Tensor, part: torch.Tensor) -> None:
        if whole.numel() != self.size * part.numel():
            raise ArgumentError(
                f"expected the {what} to have {self.size} x {part.numel()} elements, a "
                f"{list(part.shape)} tensor for each rank, got {list(whole.shape)}"
            )

    def split(self, side: str, tensor: torch.Tensor, splits: Sequence[int]) -> tuple[int, ...]:
        """The slots into which these counts of rows cut the tensor."""
        if tensor.dim() == 0:
            raise ArgumentError(f"expected the {side} to have a dimension to split, got a scalar")
        rows = len(tensor)
        if not len(splits):
            if rows % self.size:
                raise ArgumentError(
                    f"expected the {side}'s {rows} rows to divide by the group's {self.size} "
                    f"ranks; pass {side}_split_sizes"
                )
            splits = [rows // self.size] * self.size
        self.one_each(f"{side}_split_sizes", splits)
        if min(splits) < 0 or sum(splits) != rows:
            raise ArgumentError(
                f"expected {side}_split_sizes to add up to the {side}'s {rows} rows with none "
                f"negative, got {list(splits)}"
            )
        return tuple([int(count) * math.prod(tensor.shape[1:]) for count in splits])
