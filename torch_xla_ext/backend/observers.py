"""Shows a call to `torch.profiler` and to `CommDebugMode`.

On other backends both see an operator of `torch.ops.c10d`. A ProcessGroup in Python never gets
there, and a kernel of ours for those operators would slow every call.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from torch_xla_ext._compat import autograd
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.transport.transfer import Transfer

# The operator of each call that `CommDebugMode` counts.
_OPERATORS = {
    "all_gather": "allgather_",
    "all_gather_coalesced": "allgather_coalesced_",
    "all_gather_into_tensor": "_allgather_base_",
    "all_gather_object": "allgather_",
    "all_reduce": "allreduce_",
    "all_reduce_coalesced": "allreduce_coalesced_",
    "all_to_all": "alltoall_",
    "all_to_all_single": "alltoall_base_",
    "broadcast": "broadcast_",
    "broadcast_object_list": "broadcast_",
    "gather": "gather_",
    "gather_object": "gather_",
    "reduce": "reduce_",
    "reduce_scatter": "reduce_scatter_",
    "reduce_scatter_tensor": "_reduce_scatter_base_",
    "scatter": "scatter_",
    "scatter_object_list": "scatter_",
}


class _Operator:
    """Passes for an operator with `CommDebugMode`, which calls it. It does nothing."""

    def __init__(self, name: str) -> None:
        self._overloadpacket = getattr(torch.ops.c10d, name)

    def __call__(self) -> None:
        pass

    def __str__(self) -> str:
        return str(self._overloadpacket.default)


def _count(name: str) -> None:
    debug = sys.modules.get("torch.distributed.tensor.debug._comm_mode")
    for mode in autograd.dispatch_modes() if debug and name in _OPERATORS else ():
        if isinstance(mode, debug.CommDebugMode):  # type: ignore[union-attr]
            mode.__torch_dispatch__(_Operator(_OPERATORS[name]), ())


@contextlib.contextmanager
def observed(
    name: str, guard: Guard, transfer: Transfer | None = None, *, functional: bool = False
) -> Iterator[None]:
    """Around a whole call. A `functional` one is an operator, and has been counted as that."""
    if not functional:
        _count(name)
    sources = list(transfer.sources) if transfer else []
    # The keys are those of NCCL's events, which tools that analyse traces look for.
    facts: dict[str, Any] = {
        "Collective name": name,
        "Process Group Name": guard.label,
        "Group size": len(guard.peers.ranks),
        "Rank": guard.peers.rank,
    }
    if transfer:
        facts["dtype"] = str(sources[0].dtype).removeprefix("torch.")
        facts["In msg nelems"], facts["Out msg nelems"] = sum(transfer.send), sum(transfer.receive)
    with autograd.profiler_event(f"xlax:{name}", sources, facts):
        yield
