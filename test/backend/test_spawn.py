"""Workers that know only their ranks, as `torch.multiprocessing.spawn` starts them."""

import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch_xla.runtime as xr
from hypothesis import given
from hypothesis import strategies as st

from torch_xla_ext.bootstrap import addresses, chips

from harness import factory_index, free_port, on_ranks, run, same

LAUNCHERS = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"


def as_spawned(scheme="tcp"):
    """Leaves what the script would set, and returns its `init_method`."""
    for name in LAUNCHERS:
        del os.environ[name]
    if scheme == "env":
        return None
    return f"tcp://{os.environ.pop('MASTER_ADDR')}:{os.environ.pop('MASTER_PORT')}"


@pytest.mark.parametrize(
    ("scheme", "chooses"),
    [("tcp", "never"), ("env", "before"), ("tcp", "after"), ("env", "reversed"), ("tcp", "by id")],
)
@on_ranks(2, backend=None)
def test_each_worker_gets_its_chip(rank, world, scheme, chooses):
    url = as_spawned(scheme)
    local = 1 - rank if chooses in ("reversed", "by id") else rank
    if chooses in ("before", "reversed"):
        torch.xla.set_device(local)
    device_id = torch.device("xla", local) if chooses == "by id" else None
    for _ in range(2):
        dist.init_process_group("xlax", url, rank=rank, world_size=world, device_id=device_id)
        if chooses == "after":
            torch.xla.set_device(local)
        assert (xr.local_ordinal(), xr.world_size(), torch.xla.device_count()) == (local, 2, 2)
        dist.all_gather_into_tensor(
            both := torch.empty(2, device=f"xla:{factory_index(local)}"),
            torch.tensor([rank + 5.0]).to("xla"),
        )
        same(both, [5, 6])
        dist.destroy_process_group()


@on_ranks(4, backend=None, env={"CPU_NUM_DEVICES": 2})
def test_several_hosts_number_their_workers_from_0(rank, world):
    url, host = as_spawned(), rank // 2
    os.environ.update(RANK=str(host), WORLD_SIZE="2")  # A scheduler counts the hosts.
    real = addresses.host_identity()
    # Only the first question is about chips. The later ones must keep the sockets on loopback.
    mock.patch.object(addresses, "host_identity", side_effect=[host, *[real] * 9]).start()
    mock.patch("torch_xla_ext.bootstrap.stores.launched_on_one_host", return_value=True).start()
    dist.init_process_group("xlax", url, rank=rank, world_size=world)
    assert (xr.local_ordinal(), torch.xla.device_count(), xr.world_size()) == (rank % 2, 2, 4)
    dist.all_reduce(x := torch.tensor([10.0**rank], device=f"xla:{rank % 2}"))
    same(x, [1111])


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=9))
def test_the_workers_of_a_host_take_its_chips_in_order(hosts):
    places = {host: [] for host in hosts}
    for rank, host in enumerate(hosts):
        with mock.patch.dict(os.environ):
            chips.take_place(rank, hosts, [0] * len(hosts))
            places[host].append(chips.local_place())
    assert all(found == [(i, len(found)) for i in range(len(found))] for found in places.values())


@on_ranks(2, backend=None)
def test_two_workers_cannot_take_one_chip(rank, world):
    url = as_spawned()
    torch.xla.set_device(1)
    with pytest.raises(ValueError, match=r"devices \[0, 1\], but they chose \[1, 1\]"):
        dist.init_process_group("xlax", url, rank=rank, world_size=world)


@on_ranks(2, backend=None)
def test_all_hear_of_a_worker_that_opened_the_device_early(rank, world):
    url = as_spawned()
    if rank == 1:
        torch.ones(1).to("xla")
    with pytest.raises(RuntimeError, match="rank 1 used the device before init_process_group"):
        dist.init_process_group("xlax", url, rank=rank, world_size=world)


SCRIPT = """
import sys, time, torch, torch.distributed as dist

def work(rank, world, url):
    torch.accelerator.set_device_index(rank)
    dist.init_process_group(init_method=url, rank=rank, world_size=world)
    dist.all_reduce(x := torch.tensor([rank + 1.0]).to(torch.accelerator.current_accelerator()))
    assert (dist.get_backend(), x.device.type, x.item()) == ("xlax", "xla", 3)
    dist.barrier()
    if rank == 1:
        raise KeyError("no such sample")
    try:
        dist.barrier()
    except dist.DistError as error:
        print(error, flush=True)

if __name__ == "__main__":
    world = torch.accelerator.device_count()
    workers = torch.multiprocessing.spawn(work, (world, sys.argv[1]), world, join=False)
    print([process.join() or process.exitcode for process in workers.processes])
"""


@pytest.mark.slow
def test_a_script_spawns_on_the_accelerator_and_a_workers_error_reaches_the_others(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = Path(sys.executable).with_name("xlax"), "run", "--spawn", script
    out = run(*command, f"tcp://127.0.0.1:{free_port()}", env={"CPU_NUM_DEVICES": 2}).stdout
    assert "rank 1 exited after it raised KeyError: 'no such sample'" in out and "[0, 1]" in out
