"""After a failure, each rank's last calls are in a file that PyTorch's analyser can read."""

import ast
import collections
import datetime
import math
import os
import pickle
import re
import stat
import sys
import time

import pytest
import torch
import torch.distributed as dist

from torch_xla_ext import CollectiveError

from fault_helpers import OWN_FILES, fails, hold_the_gil
from harness import run_ranks, shared_dir

# Those of ours that the analyser accepts.
NAME = r"nccl:(all_(reduce(_barrier)?|gather|to_all)|reduce(_scatter)?|broadcast|gather|scatter)"
MESSAGE = r"nccl:(send 0->1|send 1->0|recv 0<-1|recv 1<-0)"


def load(path):
    assert stat.S_IMODE(path.lstat().st_mode) == 0o600
    record = pickle.loads(path.read_bytes())
    assert record["version"] == "2.10"
    return record


def unmatched(records):
    """Pairs the calls as the analyser does. Gives who missed a call, and its frames."""
    start = max(record["entries"][0]["record_id"] for record in records)
    calls, found = collections.defaultdict(dict), []
    for rank, record in enumerate(records):
        for entry in record["entries"]:
            group, description = entry["process_group"]
            assert record["pg_config"][group]["desc"] == description
            assert re.fullmatch(MESSAGE if entry["is_p2p"] else NAME, entry["profiling_name"])
            sides = calls[group, entry["collective_seq_id"], record["pg_config"][group]["ranks"]]
            assert rank not in sides
            if entry["record_id"] >= start:
                sides[rank] = entry
    for (_, _, members), sides in calls.items():
        members, first = set(ast.literal_eval(members)), next(iter(sides.values()), None)
        if first and members != set(sides):
            found.append((members - set(sides), first["frames"]))
        for entry in sides.values():
            name = entry["profiling_name"]
            given, taken = (math.prod(entry[key][0]) for key in ("input_sizes", "output_sizes"))
            assert name != "nccl:all_gather" or taken == given * len(members)
            assert name != "nccl:reduce_scatter" or given == taken * len(members)
            for key in ("input_sizes", "output_sizes", "input_dtypes", "output_dtypes", "state"):
                assert entry[key] == first[key] or name == "nccl:all_to_all"
    return found


def every_call(rank, world, pair):
    def each(size):
        return [torch.ones(size(peer)) for peer in range(world)]

    x, whole = torch.ones(2, 3), torch.ones(2 * world, 3)
    dist.all_reduce(x)
    dist.reduce(x, 1)
    dist.broadcast(x, 1)
    dist.all_gather_into_tensor(whole, x)
    dist.reduce_scatter_tensor(x, whole)
    for size in (lambda peer: 2, lambda peer: peer + 1):
        dist.all_gather(each(size), torch.ones(size(rank)))
        dist.reduce_scatter(torch.ones(size(rank)), each(size))
        dist.all_to_all(each(size), each(lambda _: size(rank)))  # noqa: B023
    dist.gather(torch.ones(2), each(lambda _: 2) if rank == 1 else None, 1)
    dist.scatter(torch.ones(2), each(lambda _: 2) if rank == 1 else None, 1)
    dist.all_gather_object([None] * world, "x" * rank)
    dist.broadcast_object_list([rank], 1)
    if rank == 0:  # No other rank makes this call, so it is void.
        with pytest.raises(ValueError):
            dist.all_gather_into_tensor(x, x)
    dist.barrier()
    for _ in range(3):  # The ranks make different numbers of calls.
        if rank:
            dist.all_reduce(x, group=pair)
        if rank < 2:
            (dist.send if rank else dist.recv)(x, 1 - rank)


@pytest.mark.parametrize(("size", "where"), [(2000, "world"), (30, "subgroup")])
def test_the_records_show_who_is_missing(size, where, tmp_path):
    def main(rank, world):
        pair = dist.new_group([1, 2])
        for _ in range(3):
            every_call(rank, world, pair)
        group = pair if where == "subgroup" else dist.group.WORLD
        if rank == 2 or (rank == 0 and group is pair):
            hold_the_gil()
        group.set_timeout(datetime.timedelta(seconds=2))
        file = re.escape(str(tmp_path / "new" / f"trace_{rank}"))
        fails(lambda: dist.all_reduce(torch.ones(5), group=group), [2], f"record is {file}$")
        return sys._getframe().f_lineno - 1

    (tmp_path / "new").mkdir()
    (tmp_path / "new" / "trace_1").symlink_to(bait := tmp_path / "bait")
    env = {"TORCH_FR_DUMP_TEMP_FILE": tmp_path / "new" / "trace_", "TORCH_FR_BUFFER_SIZE": size}
    line = run_ranks(main, 3, victims=[2, 0][: 1 + (where == "subgroup")], env=env)[1]
    records = [load(tmp_path / "new" / f"trace_{rank}") for rank in range(3)]
    frame = {"name": "all_reduce(cpu float32[5], SUM)", "filename": "test_flight_record.py"}
    assert unmatched(records) == [({2}, [{**frame, "line": line}])]
    assert all(min(size, 55) - 7 <= len(record["entries"]) <= size for record in records)
    assert not bait.exists()


@pytest.mark.parametrize("size", ["100", "0"])
def test_by_default_the_record_goes_to_the_private_folder(size):
    def main(rank, world):
        dist.all_reduce(torch.ones(2, 3).to("xla"))
        dist.barrier()
        if rank == 1:
            time.sleep(0.5)
            os._exit(1)
        with pytest.raises(CollectiveError) as caught:
            dist.barrier()
        named = re.findall(r"flight record is (.*)", str(caught.value))
        found = list(shared_dir().glob("xlax-*/*/*"))
        assert named == list(map(str, found)) and len(found) == (size != "0")
        for file in found:
            first = load(file)["entries"][0]
            assert (first["input_sizes"], first["input_dtypes"]) == ([[2, 3]], ["float32"])

    run_ranks(main, victims=[1], env=OWN_FILES | {"TORCH_NCCL_TRACE_BUFFER_SIZE": size})


def test_a_wrong_buffer_size_is_named():
    def main(rank, world):
        with pytest.raises(ValueError, match="TORCH_FR_BUFFER_SIZE must be a whole number"):
            dist.init_process_group("xlax")

    run_ranks(main, 1, backend=None, env={"TORCH_FR_BUFFER_SIZE": "many"})
