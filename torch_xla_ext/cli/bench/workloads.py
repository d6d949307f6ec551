"""Each collective as a piece of work to time, on xlax and on its peers."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
from torch.utils import _pytree as pytree

from torch_xla_ext.cli import catalog

# Each call's name in the report, and in the catalog.
TENSOR_CALLS = {
    "all_reduce": "all_reduce",
    "broadcast": "broadcast",
    "all_gather": "all_gather_into_tensor",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_to_all": "all_to_all_single",
    "scatter": "scatter",
    "gather": "gather",
}
OBJECT_CALL = "all_gather_object"


@dataclasses.dataclass
class Workload:
    run: Callable[[], object]  # Returns when the result is ready.
    is_right: Callable[[], bool]  # All ranks call it, after the first run.


def bus_factor(call: str, ranks: int) -> float:
    """busbw over algbw, as nccl-tests defines it."""
    return {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1.0}.get(call, (ranks - 1) / ranks)


def settle() -> None:
    torch_xla.sync(wait=True)
    xm.wait_device_ops()


class _FlatTrial(catalog.Trial):
    """Each tensor is flat and holds one number, so the right values take no memory or time."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.outputs: list[torch.Tensor] = []

    def data(self, *key: int, shape: Sequence[int] | None = None) -> torch.Tensor:
        number = 1.0 + sum(part * (i + 1) for i, part in enumerate(key))
        return torch.tensor(number).expand(*(shape or self.shape))

    def rows(self, count: int) -> tuple[int, ...]:
        return self.shape

    def reduced(self, *key: int, shape: Sequence[int] | None = None) -> torch.Tensor:
        return super().reduced(*key, shape=(1,)).expand(*self.shape)

    def put(self, tensor: torch.Tensor) -> torch.Tensor:
        return super().put(tensor.contiguous())

    def junk(self, shape: Sequence[int] | None = None) -> torch.Tensor:
        self.outputs.append(super().junk(shape))
        return self.outputs[-1]


def tensors(call: str, size: int, backend: str, group: Any) -> Workload:
    """`size` counts the bytes of the whole array, as in nccl-tests. Rank 0 is the root."""
    ranks, in_place = dist.get_world_size(), call in ("all_reduce", "broadcast")
    count = max(size // 4 // ranks, 1) * (ranks if in_place else 1)
    trial = _FlatTrial(shape=(count,), group=group, root=0)
    function, args, outcome = catalog.CALLS[TENSOR_CALLS[call]](trial)
    outputs = [args[0]] if in_place else trial.outputs

    def run_on_host() -> None:
        copies = {id(x): x.cpu() if in_place else torch.empty(x.shape) for x in outputs}
        function(
            *pytree.tree_map_only(
                torch.Tensor, lambda x: copies[id(x)] if id(x) in copies else x.cpu(), args
            )
        )
        for output in outputs:
            output.copy_(copies[id(output)])

    def run() -> None:
        if backend == "gloo":  # A side group works on copies on the host.
            run_on_host()
        elif backend == "xm":
            xm.all_reduce("sum", outputs)
        else:
            function(*args)
        settle()

    return Workload(run, lambda: all(torch.equal(got.cpu(), due) for got, due in outcome))


def objects(make: Callable[[int], Any], backend: str, group: Any) -> Workload:
    """Gathers `make(rank)`. For `is_right`, that must give the same on every rank."""
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def run() -> list[Any]:
        if backend == "mesh_reduce":
            return xm.mesh_reduce("bench", make(rank), list)
        gathered: list[Any] = [None] * ranks
        dist.all_gather_object(gathered, make(rank), group)
        return gathered

    return Workload(run, lambda: all(map(np.array_equal, run(), map(make, range(ranks)))))
