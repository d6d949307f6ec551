"""Each collective as a piece of work to time, on xlax and on its peers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm

TENSOR_CALLS = (
    *("all_reduce", "broadcast", "all_gather", "reduce_scatter"),
    *("all_to_all", "scatter", "gather"),
)
OBJECT_CALL = "all_gather_object"


@dataclasses.dataclass
class Work:
    run: Callable[[], object]  # Returns when the result is ready.
    is_right: Callable[[], bool]  # After the first run.


def bus_factor(call: str, ranks: int) -> float:
    """busbw over algbw, as nccl-tests defines it."""
    return {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1.0}.get(call, (ranks - 1) / ranks)


def settle() -> None:
    torch_xla.sync(wait=True)
    xm.wait_device_ops()


def tensors(call: str, size: int, backend: str, group: Any) -> Work:
    """`size` counts the bytes of the whole array, as in nccl-tests. Rank 0 is the root."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = max(size // 4 // ranks, 1)
    everyone, total = list(range(1, ranks + 1)), ranks * (ranks + 1) // 2

    def filled(*values: int) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.float32).repeat_interleave(count)

    mine, on_root = [rank + 1], rank == 0
    # The values of each input and of each output, in blocks of `count`.
    given, due = {
        "all_reduce": ([mine * ranks], [[total] * ranks]),
        "broadcast": ([mine * ranks], [[1] * ranks]),
        "all_gather": ([mine], [everyone]),
        "reduce_scatter": ([mine * ranks], [[total]]),
        "all_to_all": ([mine * ranks], [everyone]),
        "scatter": ([[value] for value in everyone] * on_root, [mine]),
        "gather": ([mine], [[value] for value in everyone] * on_root),
    }[call]
    inputs = [filled(*values).to("xla") for values in given]
    in_place = call in ("all_reduce", "broadcast")
    outputs = inputs if in_place else [filled(*[0] * len(values)).to("xla") for values in due]
    collectives: dict[str, Callable[[Any, Any], object]] = {
        "all_reduce": lambda out, _: dist.all_reduce(out[0], group=group),
        "broadcast": lambda out, _: dist.broadcast(out[0], 0, group),
        "all_gather": lambda out, x: dist.all_gather_into_tensor(out[0], x[0], group),
        "reduce_scatter": lambda out, x: dist.reduce_scatter_tensor(out[0], x[0], group=group),
        "all_to_all": lambda out, x: dist.all_to_all_single(out[0], x[0], group=group),
        "scatter": lambda out, x: dist.scatter(out[0], x or None, 0, group),
        "gather": lambda out, x: dist.gather(x[0], out or None, 0, group),
    }

    def run() -> None:
        if backend == "gloo":  # A side group works on copies on the host.
            sent = [x.cpu() for x in inputs]
            received = sent if in_place else [torch.empty(out.shape) for out in outputs]
            collectives[call](received, sent)
            for out, value in zip(outputs, received, strict=True):
                out.copy_(value)
        elif backend == "xm":
            xm.all_reduce("sum", outputs)
        else:
            collectives[call](outputs, inputs)
        settle()

    def is_right() -> bool:
        pairs = zip(outputs, due, strict=True)
        return all(torch.equal(out.cpu(), filled(*values)) for out, values in pairs)

    return Work(run, is_right)


def objects(make: Callable[[int], Any], backend: str, group: Any) -> Work:
    """Gathers `make(rank)`, which must give the same on every rank the first time."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    first: list[Any] = []
    ran = False

    def run() -> None:
        nonlocal ran
        gathered: list[Any] = [None] * ranks
        if backend == "mesh_reduce":
            gathered = xm.mesh_reduce("bench", make(rank), list)
        else:
            dist.all_gather_object(gathered, make(rank), group)
        if not ran:
            first[:] = gathered
        ran = True

    def is_right() -> bool:
        gathered = first[:]
        first.clear()
        return all(np.array_equal(item, make(r)) for r, item in enumerate(gathered))

    return Work(run, is_right)
