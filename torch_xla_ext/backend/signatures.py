"""Checks a call's arguments once for each signature, as a training loop repeats the same calls."""

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.backend.arguments import Members
from torch_xla_ext.backend.decision import Op
from torch_xla_ext.backend.ops import Row
from torch_xla_ext.guard.calls import Call, Operands, call_site
from torch_xla_ext.schedule.scheduler import Flush
from torch_xla_ext.transport import routing
from torch_xla_ext.transport.transfer import Transfer, shapes

# How many signatures a group remembers.
KEPT = 2048

_TENSOR_FORM = operator.attrgetter("shape", "dtype", "layout", "is_xla", "is_cpu")
_PLAIN = {int, bool, str, type(None), dist.ReduceOp.RedOpType}
_SETTINGS = {"asyncOp": "asyncOp", "rootRank": "rootRank", "reduceOp": "reduceOp.op.value"}
# For each of torch's types of options, all that a check may read of it.
_OPTION_FORMS: dict[type, Callable[[Any], Hashable]] = {
    kind: operator.attrgetter(*(path for name, path in _SETTINGS.items() if hasattr(kind, name)))
    for kind in vars(c10d.bindings).values()
    if hasattr(kind, "asyncOp")
}


class _Blank(NamedTuple):
    """An op without its tensors, and their places among the call's."""

    op: Op
    transfer: tuple[Any, ...]  # The fields after `sources` and `targets`.
    sources: list[int]
    targets: list[int]  # The same list, if the call works in place.
    result: list[int]


def _blank(op: Op, tensors: list[torch.Tensor]) -> _Blank | None:
    """None if the check has made tensors of its own, or may have read one, such as split sizes."""
    assert op.transfer is not None
    sources, targets, *rest = op.transfer
    places = {id(tensor): i for i, tensor in enumerate(tensors)}
    if len(places) < len(tensors) or places.keys() != set(map(id, [*sources, *targets])):
        return None
    if type(op.result) is not list or not places.keys() >= set(map(id, op.result)):
        return None
    picks = [[places[id(tensor)] for tensor in part] for part in (sources, targets, op.result)]
    if sources is targets:
        picks[1] = picks[0]
    return _Blank(op._replace(transfer=None, result=None), tuple(rest), *picks)


class Signatures:
    """The calls that one group has checked. Any thread may use it."""

    def __init__(self, members: Members) -> None:
        self._members = members
        # An empty list for a new signature, and later one that holds its blank.
        self._known: Callable[..., list[_Blank]] = functools.lru_cache(KEPT)(lambda *_: [])

    def op(self, row: Row, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        """The op for a call of this row. Raises if the arguments are wrong."""
        todo, tensors = [*args, *kwargs.items()], []
        signature: list[Any] = [row.check, len(args)]
        for argument in todo:  # It grows by the items of each list.
            signature.append(kind := type(argument))
            if kind is list or kind is tuple:
                signature.append(len(argument))
                todo += argument
            elif kind in _PLAIN:
                signature.append(argument)
            elif form := _OPTION_FORMS.get(kind):
                signature.append(form(argument))
            elif isinstance(argument, torch.Tensor):
                signature.append(_TENSOR_FORM(argument))
                tensors.append(argument)
            else:
                return self._check(row, args, kwargs)

        if not (known := self._known(*signature)):
            op = self._check(row, args, kwargs)
            known += filter(None, [_blank(op, tensors)])
            return op
        op, fields, source_places, target_places, result_places = known[0]
        sources = targets = [*map(tensors.__getitem__, source_places)]
        if target_places is not source_places:
            targets = [*map(tensors.__getitem__, target_places)]
        result = [*map(tensors.__getitem__, result_places)]
        call = Call(row.name, call_site(), *op.call[2:])
        return Op(call, Transfer(sources, targets, *fields), op.flush, op.route, result, *op[5:])

    def _check(self, row: Row, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Op:
        detail, transfer, result, opts, own = row.check(self._members, *args, **kwargs)
        on_xla, is_message = transfer.on_xla, row.lowering is None
        sizes = shapes(transfer.sources), shapes(transfer.targets)
        operands = Operands(transfer.sources[0].dtype, *sizes, transfer.root)
        return Op(
            Call(row.name, call_site(), detail, own, operands),
            transfer._replace(lowering=row.lowering, on_host=row.on_host),
            Flush.GRAPH if on_xla else Flush.NOTHING,
            routing.MESSAGE if is_message else None if on_xla else routing.CPU,
            result,
            getattr(opts, "asyncOp", True),
            on_xla=on_xla,
            is_message=is_message,
            proposals=None if is_message else {},
        )
