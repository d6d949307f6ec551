"""Checks each collective's arguments, and turns them into a call and a transfer."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext._compat import c10d, xla
from torch_xla_ext.schedule import graph
from torch_xla_ext.transport.transfer import Transfer

Tensors = Sequence[torch.Tensor]
# What must be equal on all ranks, what is only shown, and what to move.
Plan = tuple[str, str, Transfer]
Planner = Callable[["Arguments"], Plan]

_OPS = {
    getattr(dist.ReduceOp, name.upper()): name
    for name in ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
}


class ArgumentError(Exception):
    """Says what was expected and what came."""


def describe(tensors: Tensors) -> str:
    """Such as "float32[2, 3]" or "4 x int64[] + int64[5]"."""
    first = tensors[0]
    kind = (
        f"{'' if xla.holds(first) else 'cpu '}{'sparse ' * first.is_sparse}{str(first.dtype)[6:]}"
    )
    runs = [(shape, len(list(run))) for shape, run in itertools.groupby(t.shape for t in tensors)]
    return " + ".join(f"{f'{count} x ' * (count > 1)}{kind}{list(shape)}" for shape, count in runs)


def real(tensors: Tensors, *more: Tensors, sparse: bool = False) -> list[list[torch.Tensor]]:
    """Check that all tensors can travel together, and view complex ones as pairs of reals."""
    lists = [tensors, *more]
    everything = list(itertools.chain(*lists))
    if not everything:
        raise ArgumentError("expected at least one tensor, got an empty list")
    first = everything[0]
    if not (xla.holds(first) or first.is_cpu):
        raise ArgumentError(f"expected XLA or CPU tensors, got one on {first.device}")
    for tensor in everything:
        if tensor.dtype != first.dtype or xla.holds(tensor) != xla.holds(first):
            raise ArgumentError(
                f"expected one dtype and one device, got {first.dtype} on {first.device} and "
                f"{tensor.dtype} on {tensor.device}; convert them with .to()"
            )
        if tensor.layout != torch.strided and not (sparse and tensor.is_sparse and tensor.is_cpu):
            raise ArgumentError(f"expected dense tensors, got {tensor.layout}; use .to_dense()")
    if first.is_complex():
        return [[torch.view_as_real(tensor) for tensor in part] for part in lists]
    return [list(part) for part in lists]


def refuse_sharded(tensors: Tensors) -> None:
    if not xr.is_spmd():
        return
    tensors = [getattr(tensor, "global_tensor", tensor) for tensor in tensors]  # XLAShardedTensor
    graph.flush(tensors)  # A result's sharding is known only once it is compiled.
    if any(map(xla.is_sharded, tensors)):
        raise ArgumentError(
            "expected a tensor that this process holds whole, got one that SPMD has sharded over "
            "the devices. Its value is already global, so compute on it directly, or pass .cpu()"
        )


def _sizes(tensors: Tensors) -> tuple[int, ...]:
    return tuple([tensor.numel() for tensor in tensors])


def _reduction(op: Any, tensors: Tensors) -> str:
    name, dtype = _OPS[op.op], tensors[0].dtype
    if dtype.is_complex and name not in ("sum", "avg", "premul_sum"):
        raise ArgumentError(f"expected SUM or AVG for {dtype}, got {name.upper()}")
    if dtype.is_floating_point and name in ("band", "bor", "bxor"):
        raise ArgumentError(f"expected an integer or bool dtype for {name.upper()}, got {dtype}")
    if (dtype == torch.bool and name == "avg") or (
        name == "premul_sum" and not (dtype.is_floating_point or dtype.is_complex)
    ):
        raise ArgumentError(f"expected a floating-point dtype for {name.upper()}, got {dtype}")
    return name


def _scaled(op: Any, name: str, sources: Tensors) -> tuple[Tensors, str]:
    if name != "premul_sum":
        return sources, name
    factor = c10d.premul_factor(op)
    if isinstance(factor, torch.Tensor):
        factor = factor.to(sources[0].device, sources[0].dtype).reshape(())
    return [source.detach() * factor for source in sources], "sum"


class Arguments:
    """Each method is named after the call in torch.distributed. Roots are ranks in the group."""

    def __init__(self, rank: int, ranks: Sequence[int]) -> None:
        self._rank, self._ranks, self._size = rank, ranks, len(ranks)

    def member(self, role: str, rank: int) -> str:
        """Check a root or a peer, and describe it by its global rank."""
        if not 0 <= rank < self._size:
            raise ArgumentError(
                f"expected {role} to be one of the group's {self._size} ranks, got {rank}"
            )
        return f"{role}={self._ranks[rank]}"

    def one_each(self, what: str, items: Sequence[Any]) -> None:
        if len(items) != self._size:
            raise ArgumentError(
                f"expected {what} to have one entry for each of the group's {self._size} ranks, "
                f"got {len(items)}"
            )

    def _alike(self, what: str, parts: Tensors, tensor: torch.Tensor) -> None:
        self.one_each(what, parts)
        for i, part in enumerate(parts):
            if part.shape != tensor.shape:
                raise ArgumentError(
                    f"expected each tensor of {what} to have the shape {list(tensor.shape)}, "
                    f"got {list(part.shape)} at index {i}"
                )

    def _own_entry(self, what: str, parts: Tensors, tensor: torch.Tensor) -> None:
        self.one_each(what, parts)
        if parts[self._rank].numel() != tensor.numel():
            raise ArgumentError(
                f"expected {what}[{self._rank}] to have the size of this rank's tensor, "
                f"{list(tensor.shape)}, got {list(parts[self._rank].shape)}"
            )

    def _multiple(self, what: str, whole: torch.Tensor, part: torch.Tensor) -> None:
        if whole.numel() != self._size * part.numel():
            raise ArgumentError(
                f"expected the {what} to have {self._size} x {part.numel()} elements, a "
                f"{list(part.shape)} tensor for each rank, got {list(whole.shape)}"
            )

    def all_reduce(self, tensors: Tensors, op: Any, root: int | None = None) -> Plan:
        [targets] = real(tensors, sparse=len(tensors) == 1 and root is None)
        name = _reduction(op, tensors)
        if targets[0].is_sparse and name != "sum":
            raise ArgumentError(f"expected SUM for a sparse tensor, got {name.upper()}")
        detail = f"{describe(tensors)}, {name.upper()}"
        if root is not None:
            detail += f", {self.member('dst', root)}"
        sources, name = _scaled(op, name, targets)
        size = (sum(_sizes(targets)),)
        keep = root in (None, self._rank)
        return detail, "", Transfer("all_reduce", sources, targets, size, size, name, root, keep)

    def broadcast(self, tensors: Tensors, root: int) -> Plan:
        [targets] = real(tensors)
        size = (sum(_sizes(targets)),)
        transfer = Transfer(
            "broadcast", targets, targets, size, size, None, root, root != self._rank
        )
        return f"{describe(tensors)}, {self.member('src', root)}", "", transfer

    def all_gather(self, outputs: Tensors, tensor: torch.Tensor) -> Plan:
        sources, targets = real([tensor], outputs)
        self._own_entry("tensor_list", targets, sources[0])
        transfer = Transfer("all_gather", sources, targets, _sizes(sources), _sizes(targets))
        return describe(outputs), "", transfer

    def all_gather_coalesced(self, outputs: Sequence[Tensors], tensors: Tensors) -> Plan:
        self.one_each("output_tensor_lists", outputs)
        sources, *lists = real(tensors, *outputs)
        for part in lists:
            if _sizes(part) != _sizes(sources):
                raise ArgumentError(
                    f"expected each output list to match the inputs, {describe(sources)}, "
                    f"got {describe(part) if part else 'an empty list'}"
                )
        size, targets = sum(_sizes(sources)), list(itertools.chain(*lists))
        transfer = Transfer("all_gather", sources, targets, (size,), (size,) * self._size)
        return describe(tensors), "", transfer

    def all_gather_into_tensor(self, output: torch.Tensor, tensor: torch.Tensor) -> Plan:
        sources, targets = real([tensor], [output])
        self._multiple("output", output, tensor)
        size = _sizes(sources)
        return (
            describe([tensor]),
            "",
            Transfer("all_gather", sources, targets, size, size * self._size),
        )

    def gather(self, outputs: Tensors, tensor: torch.Tensor, root: int) -> Plan:
        detail = f"{describe([tensor])}, {self.member('dst', root)}"
        sources, targets = real([tensor], outputs)
        if keep := self._rank == root:
            self._alike("gather_list", targets, sources[0])
        else:
            targets = sources * self._size
        size = _sizes(sources)
        transfer = Transfer(
            "all_gather", sources, targets, size, size * self._size, None, root, keep
        )
        return detail, "", transfer

    def scatter(self, tensor: torch.Tensor, inputs: Tensors, root: int) -> Plan:
        detail = f"{describe([tensor])}, {self.member('src', root)}"
        targets, sources = real([tensor], inputs)
        if self._rank == root:
            self._alike("scatter_list", sources, targets[0])
        else:
            sources = targets * self._size  # The same program as the root's, which ignores them.
        size = _sizes(targets)
        return (
            detail,
            "",
            Transfer("scatter", sources, targets, size * self._size, size, None, root),
        )

    def reduce_scatter(self, output: torch.Tensor, inputs: Tensors, op: Any) -> Plan:
        targets, sources = real([output], inputs)
        self._own_entry("input_list", sources, targets[0])
        return self._reduce_scatter(inputs, sources, targets, _sizes(sources), op)

    def reduce_scatter_tensor(self, output: torch.Tensor, tensor: torch.Tensor, op: Any) -> Plan:
        targets, sources = real([output], [tensor])
        self._multiple("input", tensor, output)
        return self._reduce_scatter([tensor], sources, targets, _sizes(targets) * self._size, op)

    def _reduce_scatter(
        self, given: Tensors, sources: Tensors, targets: Tensors, send: tuple[int, ...], op: Any
    ) -> Plan:
        shown = _reduction(op, given)
        sources, name = _scaled(op, shown, sources)
        transfer = Transfer("reduce_scatter", sources, targets, send, _sizes(targets), name)
        return f"{describe(given)}, {shown.upper()}", "", transfer

    def all_to_all(self, outputs: Tensors, inputs: Tensors) -> Plan:
        self.one_each("input_tensor_list", inputs)
        self.one_each("output_tensor_list", outputs)
        sources, targets = real(inputs, outputs)
        return self._all_to_all(sources, targets, _sizes(sources), _sizes(targets))

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        receive: Sequence[int],
        send: Sequence[int],
    ) -> Plan:
        sources, targets = real([tensor], [output])
        sent = self._split("input", sources[0], send)
        return self._all_to_all(sources, targets, sent, self._split("output", targets[0], receive))

    @staticmethod
    def _all_to_all(
        sources: Tensors, targets: Tensors, send: tuple[int, ...], receive: tuple[int, ...]
    ) -> Plan:
        kind = describe(sources[:1]).partition("[")[0]
        own = f"{describe(sources)} to {describe(targets)}".replace(kind, "")
        return kind, own, Transfer("all_to_all", sources, targets, send, receive)

    def _split(self, side: str, tensor: torch.Tensor, splits: Sequence[int]) -> tuple[int, ...]:
        if tensor.dim() == 0:
            raise ArgumentError(f"expected the {side} to have a dimension to split, got a scalar")
        rows = len(tensor)
        if not len(splits):
            if rows % self._size:
                raise ArgumentError(
                    f"expected the {side}'s {rows} rows to divide by the group's {self._size} "
                    f"ranks; pass {side}_split_sizes"
                )
            splits = [rows // self._size] * self._size
        self.one_each(f"{side}_split_sizes", splits)
        if min(splits) < 0 or sum(splits) != rows:
            raise ArgumentError(
                f"expected {side}_split_sizes to add up to the {side}'s {rows} rows with none "
                f"negative, got {list(splits)}"
            )
        return tuple([int(count) * math.prod(tensor.shape[1:]) for count in splits])
