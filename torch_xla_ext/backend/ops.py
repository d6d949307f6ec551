"""The table of tensor calls. A row has the call's name, its lowering, its host call, and a check.

The check is named after the ProcessGroup method that it becomes, and takes that method's arguments.
"""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

from torch_xla_ext.backend.arguments import (
    ArgumentError,
    Members,
    describe,
    inner,
    only,
    real,
    reduction,
    root_of,
    sizes,
)
from torch_xla_ext.hlo import lowering
from torch_xla_ext.transport import host
from torch_xla_ext.transport.messages import TAG_LIMIT
from torch_xla_ext.transport.transfer import Flight, Tensors, Transfer


class Checked(NamedTuple):
    detail: str  # What must be equal on all ranks.
    transfer: Transfer
    result: Any  # What the call's Work gives.
    opts: Any = None  # torch's options, which say whether the call is asynchronous.
    own: str = ""  # Shown in errors, but may differ between ranks.


class Row(NamedTuple):
    name: str  # As in torch.distributed, and as errors show it.
    lowering: lowering.Lowering | None  # None for a message, which involves only two ranks.
    on_host: Callable[..., Flight]
    check: Callable[..., Checked]


TABLE: list[Row] = []


def row(*columns: Any) -> Callable[[Callable[..., Checked]], Row]:
    def add(check: Callable[..., Checked]) -> Row:
        TABLE.append(Row._make([*columns, check]))
        return TABLE[-1]

    return add


@row("all_reduce", lowering.ALL_REDUCE, host.reduce)
def allreduce(group: Members, tensors: Any, opts: Any = None, op: Any = None) -> Checked:
    return allreduce_coalesced.check(group, [only(tensors)], op if opts is None else opts)


@row("all_reduce_coalesced", lowering.ALL_REDUCE, host.reduce)
def allreduce_coalesced(group: Members, tensors: Tensors, opts: Any = None) -> Checked:
    [targets] = real(tensors, sparse=len(tensors) == 1)
    shown, op, sources = reduction(opts, tensors, targets)
    size = (sum(sizes(targets)),)
    transfer = Transfer(sources, targets, size, size, op)
    return Checked(f"{describe(tensors)}, {shown}", transfer, tensors, opts)


@row("reduce", lowering.ALL_REDUCE, host.reduce)
def reduce(group: Members, tensors: Any, opts: Any = None, op: Any = None) -> Checked:
    tensors, root = [only(tensors)], root_of(opts)
    [targets] = real(tensors)
    shown, op, sources = reduction(op if isinstance(opts, int) else opts, tensors, targets)
    detail, size = f"{describe(tensors)}, {shown}, {group.member('dst', root)}", sizes(targets)
    transfer = Transfer(sources, targets, size, size, op, root, keep=root == group.rank)
    return Checked(detail, transfer, tensors, opts)


@row("broadcast", lowering.BROADCAST, host.broadcast)
def broadcast(group: Members, tensors: Any, opts: Any = None, root: int = 0) -> Checked:
    tensors, root = [only(tensors)], root if opts is None else root_of(opts)
    [targets] = real(tensors)
    size = sizes(targets)
    transfer = Transfer(targets, targets, size, size, root=root, keep=root != group.rank)
    return Checked(f"{describe(tensors)}, {group.member('src', root)}", transfer, tensors, opts)


@row("all_gather", lowering.ALL_GATHER, host.all_gather)
def allgather(group: Members, outputs: Any, tensors: Any, opts: Any = None) -> Checked:
    outputs = inner(outputs)
    sources, targets = real([only(tensors)], outputs)
    group.own_entry("tensor_list", targets, sources[0])
    transfer = Transfer(sources, targets, sizes(sources), sizes(targets))
    return Checked(describe(outputs), transfer, list(outputs), opts)


@row("all_gather_coalesced", lowering.ALL_GATHER, host.all_gather)
def allgather_coalesced(group: Members, outputs: Any, tensors: Any, opts: Any = None) -> Checked:
    group.one_each("output_tensor_lists", outputs)
    sources, *lists = real(tensors, *outputs)
    for part in lists:
        if sizes(part) != sizes(sources):
            raise ArgumentError(
                f"expected each output list to match the inputs, {describe(sources)}, "
                f"got {describe(part) if part else 'an empty list'}"
            )
    size = (sum(sizes(sources)),)
    transfer = Transfer(sources, [*itertools.chain(*lists)], size, size * group.size)
    return Checked(describe(tensors), transfer, [*itertools.chain(*outputs)], opts)


@row("all_gather_into_tensor", lowering.ALL_GATHER, host.all_gather)
def _allgather_base(group: Members, output: Any, tensor: Any, opts: Any = None) -> Checked:
    sources, targets = real([tensor], [output])
    group.multiple("output", output, tensor)
    transfer = Transfer(sources, targets, sizes(sources), sizes(sources) * group.size)
    return Checked(describe([tensor]), transfer, [output], opts)


@row("gather", lowering.ALL_GATHER, host.all_gather)
def gather(group: Members, outputs: Any, tensors: Any, opts: Any = None) -> Checked:
    outputs, tensors, root = inner(outputs), [only(tensors)], root_of(opts)
    detail = f"{describe(tensors)}, {group.member('dst', root)}"
    sources, targets = real(tensors, outputs)
    if keep := group.rank == root:
        group.alike("gather_list", targets, sources[0])
    else:
        targets = [*sources] * group.size
    size = sizes(sources)
    transfer = Transfer(sources, targets, size, size * group.size, root=root, keep=keep)
    return Checked(detail, transfer, list(outputs), opts)


@row("scatter", lowering.SCATTER, host.scatter)
def scatter(group: Members, tensors: Any, inputs: Any, opts: Any = None) -> Checked:
    tensors, root = [only(tensors)], root_of(opts)
    detail = f"{describe(tensors)}, {group.member('src', root)}"
    targets, sources = real(tensors, inner(inputs))
    if group.rank == root:
        group.alike("scatter_list", sources, targets[0])
    else:
        sources = [*targets] * group.size  # The same program as the root's, which ignores them.
    transfer = Transfer(sources, targets, sizes(targets) * group.size, sizes(targets), root=root)
    return Checked(detail, transfer, tensors, opts)


@row("reduce_scatter", lowering.REDUCE_SCATTER, host.reduce)
def reduce_scatter(group: Members, outputs: Any, inputs: Any, opts: Any = None) -> Checked:
    outputs, inputs = [only(outputs)], inner(inputs)
    targets, sources = real(outputs, inputs)
    group.own_entry("input_list", sources, targets[0])
    shown, op, sources = reduction(opts, inputs, sources)
    transfer = Transfer(sources, targets, sizes(sources), sizes(targets), op)
    return Checked(f"{describe(inputs)}, {shown}", transfer, outputs, opts)


@row("reduce_scatter_tensor", lowering.REDUCE_SCATTER, host.reduce)
def _reduce_scatter_base(group: Members, output: Any, tensor: Any, opts: Any = None) -> Checked:
    targets, sources = real([output], [tensor])
    group.multiple("input", tensor, output)
    shown, op, sources = reduction(opts, [tensor], sources)
    transfer = Transfer(sources, targets, sizes(targets) * group.size, sizes(targets), op)
    return Checked(f"{describe([tensor])}, {shown}", transfer, [output], opts)


@row("all_to_all", lowering.ALL_TO_ALL, host.all_to_all)
def alltoall(group: Members, outputs: Any, inputs: Any, opts: Any = None) -> Checked:
    group.one_each("input_tensor_list", inputs)
    group.one_each("output_tensor_list", outputs)
    sources, targets = real(inputs, outputs)
    return _all_to_all(Transfer(sources, targets, sizes(sources), sizes(targets)), outputs, opts)


@row("all_to_all_single", lowering.ALL_TO_ALL, host.all_to_all)
def alltoall_base(
    group: Members, output: Any, tensor: Any, receive: Any, send: Any, opts: Any = None
) -> Checked:
    sources, targets = real([tensor], [output])
    slots = group.split("input", sources[0], send), group.split("output", targets[0], receive)
    return _all_to_all(Transfer(sources, targets, *slots), [output], opts)


def _all_to_all(transfer: Transfer, result: Any, opts: Any) -> Checked:
    """Only the dtype is the same on all ranks. The agreement compares the slots in pairs."""
    kind = describe(transfer.sources[:1]).partition("[")[0]
    own = f"{describe(transfer.sources)} to {describe(transfer.targets)}".replace(kind, "")
    return Checked(kind, transfer, result, opts, own)


@row("send", None, host.send)
def send(group: Members, tensors: Any, peer: int, tag: int = 0) -> Checked:
    return _message(tensors, peer, group.member("dst", peer), tag)


@row("recv", None, host.recv)
def recv(group: Members, tensors: Any, peer: int, tag: int = 0) -> Checked:
    return _message(tensors, peer, group.member("src", peer), tag)


@row("recv", None, host.recv)
def recv_anysource(group: Members, tensors: Any, tag: int = 0) -> Checked:
    return _message(tensors, None, "any source", tag)


def _message(tensors: Any, peer: int | None, shown: str, tag: int) -> Checked:
    if not 0 <= tag < TAG_LIMIT:
        raise ArgumentError(f"expected a tag from 0 to 2**30 - 1, got {tag}")
    [ends] = real(tensors := [only(tensors)])
    transfer = Transfer(ends, ends, sizes(ends), sizes(ends), root=peer, tag=tag)
    return Checked(f"{describe(tensors)}, {shown}, tag={tag}", transfer, tensors)
