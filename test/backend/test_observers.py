"""torch.profiler and CommDebugMode see xlax's calls."""

import collections
import json
import tempfile

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.parallel import DistributedDataParallel

from harness import on_shared_ranks


def every_call(group, device):
    rank, world = group.rank(), group.size()

    def ones(rows=1):
        return torch.ones(rows, 3).to(device)

    def parts():
        return [ones() for _ in range(world)]

    for _ in range(2):  # A repeat counts too.
        dist.all_reduce(ones(), group=group)
    dist.reduce(ones(), 0, group=group)
    dist.broadcast(ones(), 0, group=group)
    dist.all_gather(parts(), ones(), group=group)
    dist.all_gather_into_tensor(ones(world), ones(), group=group)
    dist.gather(ones(), None if rank else parts(), 0, group=group)
    dist.scatter(ones(), None if rank else parts(), 0, group=group)
    dist.reduce_scatter(ones(), parts(), group=group)
    dist.reduce_scatter_tensor(ones(), ones(world), group=group)
    dist.all_to_all_single(ones(world), ones(world), group=group)
    assert functional.all_reduce(ones(), "sum", group).sum().item() == 3 * world
    dist.barrier(group)


@on_shared_ranks(2)
def test_comm_debug_mode_counts_what_it_counts_on_gloo(rank, world):
    counts = []
    for group, device in ((dist.new_group(backend="gloo"), "cpu"), (dist.group.WORLD, "xla")):
        with CommDebugMode() as mode:
            every_call(group, device)
        counts.append(dict(mode.get_comm_counts()))
    assert counts[0] == counts[1] and mode.get_total_counts() == 12
    assert "c10d.allreduce_" in mode.generate_comm_debug_tracing_table(noise_level=3)
    with CommDebugMode() as mode:
        dist.all_gather_object([None] * world, "x" * 10_000)
    assert mode.get_comm_counts() == {torch.ops.c10d.allgather_: 1}


@on_shared_ranks(2)
def test_the_profiler_shows_each_call_with_its_group_shapes_and_dtype(rank, world):
    model = DistributedDataParallel(torch.nn.Linear(3, 5).to("xla"))
    with torch.profiler.profile(record_shapes=True) as profile:
        every_call(dist.group.WORLD, "xla")
        dist.broadcast_object_list(["x" * 10_000])
        (dist.recv if rank else dist.send)(torch.ones(2).to("xla"), 1 - rank)
        model(torch.ones(3).to("xla")).sum().backward()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profile.export_chrome_trace(file.name)
        with open(file.name) as trace:
            events = [e for e in json.load(trace)["traceEvents"] if e["name"].startswith("xlax:")]
    once = "reduce broadcast all_gather all_gather_into_tensor gather scatter reduce_scatter "
    once += "reduce_scatter_tensor all_to_all_single barrier broadcast_object_list "
    once += "recv" if rank else "send"
    names = collections.Counter(event["name"].removeprefix("xlax:") for event in events)
    assert names == {**dict.fromkeys(once.split(), 1), "all_reduce": 4}
    [facts] = [e["args"] for e in events if e["name"] == "xlax:all_gather_into_tensor"]
    assert facts["Input Dims"] == [[1, 3]] and facts["dtype"] == "float32"
    assert facts["Process Group Name"] == "default" and int(facts["Group size"]) == world
    assert (int(facts["In msg nelems"]), int(facts["Out msg nelems"])) == (3, 3 * world)
