"""The program that `xlax bench` starts. Its arguments are a JSON job and a file for the rows."""

import functools
import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch.distributed as dist
import torch_xla

from torch_xla_ext.cli.bench import large_models, targets, workloads
from torch_xla_ext.cli.bench.report import Row, size_text
from torch_xla_ext.cli.bench.timing import Clock

# It turns every byte into a Python int.
_MESH_REDUCE_BYTES = 256 << 10
_ROUND_SECONDS = 0.03
_SLOW_SECONDS = 0.5


def _contenders(call: str, size: int, groups: dict[str, Any]) -> dict[str, workloads.Workload]:
    if call != workloads.OBJECT_CALL:
        return {name: workloads.tensors(call, size, name, group) for name, group in groups.items()}
    length = max(size // dist.get_world_size(), 1)

    @functools.lru_cache(1)
    def make(rank: int) -> np.ndarray | str:
        # xm.mesh_reduce cannot load arrays.
        return (
            chr(65 + rank % 26) * length
            if size <= _MESH_REDUCE_BYTES
            else np.full(length, rank, "u1")
        )

    names = ["xlax", "gloo"] + ["mesh_reduce"] * (size <= _MESH_REDUCE_BYTES)
    return {name: workloads.objects(make, name, groups.get(name)) for name in names}


def _sweep(clock: Clock, groups: dict[str, Any], sizes: Sequence[int], only: str) -> Iterator[Row]:
    ranks = dist.get_world_size()
    for call in (name for name in (*workloads.TENSOR_CALLS, workloads.OBJECT_CALL) if only in name):
        for size in sizes:
            contenders, rows = _contenders(call, size, groups), []
            for backend, piece in contenders.items():
                row: Row = {"call": call, "ranks": ranks, "bytes": size, "backend": backend}
                row |= clock.first_call(piece.run)
                row["right"] = not clock.worst(not piece.is_right())
                rows.append(row | clock.one_call(piece.run))
            times = [row["seconds"] for row in rows]
            if max(times) < _SLOW_SECONDS:  # Otherwise that one call is the figure.
                calls = [max(1, int(_ROUND_SECONDS / seconds)) for seconds in times]
                times = clock.race([piece.run for piece in contenders.values()], calls, 5)
            del contenders, piece
            for row, seconds in zip(rows, times, strict=True):
                algbw = size / seconds / 1e9
                busbw = algbw * workloads.bus_factor(call, ranks)
                yield row | {"seconds": seconds, "algbw": algbw, "busbw": busbw}


def _rank_main(_: int, job: dict[str, Any], path: str) -> None:
    dist.init_process_group("xlax")
    groups = {
        "xlax": None,
        "xla": dist.new_group(backend="xla"),
        "gloo": dist.new_group(backend="gloo"),
    }
    clock, ranks = Clock(groups["gloo"]), dist.get_world_size()
    if job["kind"] == "large model":
        rows = large_models.measure(clock, job["only"])
    elif job["kind"] == "evaluation":
        from torch_xla_ext.cli.bench import evaluation  # It needs transformers and accelerate.

        rows = evaluation.measure(clock, job["only"])
    elif job["kind"] == "targets":
        rows = targets.measure(clock, groups, job["only"])
    else:
        rows = _sweep(clock, groups, job["sizes"], job["only"])
    for row in rows:
        if torch_xla.runtime.local_ordinal() == 0:  # All ranks have the slowest one's times.
            with open(path, "a") as file:
                print(json.dumps(row), file=file)
            if row.get("backend", "xlax") == "xlax":
                size = f", {size_text(row['bytes'])}" if "bytes" in row else ""
                print(f"measured {row['call']}{size} on {ranks} ranks", file=sys.stderr)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch_xla.launch(_rank_main, (json.loads(sys.argv[1]), sys.argv[2]), start_method="fork")
