"""`init_process_group("xlax")` under each launcher, and what importing the package leaves alone."""

import json
import os
import time

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr

from harness import executions, free_port, on_ranks, python, run_ranks, same, shared_dir, torchrun

runtime_started = torch_xla._XLAC._xla_runtime_is_initialized

# A user's script: it imports nothing of ours, and gives the backend's name and nothing else.
JOB = """
import json, os, sys
import torch, torch.distributed as dist, torch_xla

def main(index):
    dist.init_process_group("xlax")
    rank, world = dist.get_rank(), dist.get_world_size()
    share = torch.zeros(1, device="xla")
    parts = [torch.tensor([10.0 + r], device="xla") for r in range(world)]
    dist.scatter(share, parts if rank == 0 else None)
    everyone = [None] * world
    dist.all_gather_object(everyone, [rank, share.item(), os.getpid()])
    if rank == 0:
        print(json.dumps(everyone), flush=True)
    dist.destroy_process_group()

if __name__ == "__main__":
    main(0) if sys.argv[1] == "direct" else torch_xla.launch(main, start_method=sys.argv[1])
"""


@pytest.mark.parametrize(
    ("launcher", "how", "world"),
    [
        ("torchrun", "direct", 2),
        pytest.param("python", "spawn", 2, marks=pytest.mark.slow),
        pytest.param("python", "fork", 2, marks=pytest.mark.slow),
        pytest.param("python", "direct", 1, marks=pytest.mark.slow),
    ],
)
def test_a_script_needs_no_import_and_no_other_argument(tmp_path, launcher, how, world):
    script = tmp_path / "job.py"
    script.write_text(JOB)
    done = torchrun(world, script, how) if launcher == "torchrun" else python(script, how)
    everyone = json.loads(done.stdout.splitlines()[-1])
    assert [row[:2] for row in everyone] == [[rank, 10 + rank] for rank in range(world)]
    assert len({pid for *_, pid in everyone}) == world


def check_group(world, base=0):
    """The default group works, and XLA tensors travel through the device."""
    rank = dist.get_rank()
    assert (dist.get_backend(), dist.get_world_size()) == ("xlax", world)
    x = torch.tensor([base + rank + 1.0]).to("xla")
    dist.all_reduce(x)
    same(x, [sum(base + r + 1 for r in range(world))])
    before, objects = executions(), [None] * world
    dist.all_gather_object(objects, (base, rank))
    assert objects == [(base, r) for r in range(world)]
    assert world == 1 or executions() > before


def forget_torchrun():
    names = "RANK LOCAL_RANK WORLD_SIZE LOCAL_WORLD_SIZE MASTER_ADDR MASTER_PORT"
    for name in [*names.split(), "TORCHELASTIC_RUN_ID"]:
        del os.environ[name]


def generations(index, world, init_methods):
    for generation, init_method in enumerate(init_methods):
        dist.init_process_group("xlax", init_method=init_method)
        by_launcher = init_method is None and "TORCHELASTIC_RUN_ID" in os.environ
        assert dist.get_rank() == (int(os.environ["RANK"]) if by_launcher else xr.global_ordinal())
        check_group(world, base=generation)
        dist.destroy_process_group()
        assert not dist.is_initialized()
    (shared_dir() / f"finished{index}").touch()


@pytest.mark.parametrize("first", [None, "xla://"])
@pytest.mark.parametrize("launcher", ["torchrun", "spawn", "single"])
def test_init_methods_and_recreating_the_group(launcher, first):
    world = 1 if launcher == "single" else 2
    args = (world, [first, first, "xla://", None])

    def start(rank, _):
        if launcher != "torchrun":
            forget_torchrun()
        torch_xla.launch(generations, args, "fork", debug_single_process=launcher == "single")
        ranks = [rank] if launcher == "torchrun" else range(world)
        assert all((shared_dir() / f"finished{r}").exists() for r in ranks)

    run_ranks(start, world if launcher == "torchrun" else 1, backend=None)


@on_ranks(1, backend=None)
def test_a_scheduler_sets_rank_for_the_host_that_spawns(rank, world):
    forget_torchrun()
    os.environ.update(RANK="0", WORLD_SIZE="1")
    xmp.spawn(generations, args=(2, [None]), start_method="fork")
    assert all((shared_dir() / f"finished{r}").exists() for r in range(2))


@on_ranks(4, backend=None)
def test_a_subgroup_across_two_runtimes(rank, world):
    runtime, replica = [(1, 0), (2, 1), (2, 0), (1, 1)][rank]
    saved = dict(os.environ)
    port = str(int(saved["MASTER_PORT"]) + runtime)  # On one host it only names the runtime.
    os.environ.update(RANK=str(replica), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2", MASTER_PORT=port)
    torch_xla._internal.pjrt.initialize_multiprocess(replica, 2)
    os.environ.update(saved)
    dist.init_process_group("xlax")
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    x = torch.tensor([10.0**rank]).to("xla")
    dist.all_reduce(x, group=pair)
    same(x, [[11], [1100]][rank // 2])


def one_of_two_jobs(index, job):
    dist.init_process_group("xlax")
    (shared_dir() / f"up{job}-{index}").touch()
    while len(list(shared_dir().glob("up*"))) < 4:
        time.sleep(0.01)
    check_group(2, base=100 * job)
    dist.destroy_process_group()


@on_ranks(backend=None)
def test_two_spawned_jobs_at_once(job, _):
    forget_torchrun()
    xmp.spawn(one_of_two_jobs, args=(job,), start_method="fork")


@pytest.mark.parametrize("init_method", [None, "xla://"])
def test_a_process_with_two_devices_is_refused(init_method):
    def start(rank, world):
        with pytest.raises(NotImplementedError, match=r"drives 2 devices, as on TPU v2 and v3"):
            dist.init_process_group("xlax", init_method=init_method)
        assert not dist.is_initialized()

    run_ranks(start, backend=None, env={"CPU_NUM_DEVICES": 4})


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 2})
def test_threads_of_one_process_are_refused(rank, world):
    refused = []

    def thread(index):
        with pytest.raises(NotImplementedError, match=r"drives 2 devices.* torch_xla.launch"):
            dist.init_process_group("xlax")
        refused.append(index)

    forget_torchrun()
    torch_xla._internal.pjrt.spawn_threads(thread)
    assert len(refused) == 2


@on_ranks(backend=None)
def test_a_file_group_starts_no_runtime_until_xla_tensors_come(rank, world):
    forget_torchrun()
    url = f"file://{shared_dir()}/store"
    dist.init_process_group("xlax", init_method=url, rank=rank, world_size=world)
    x, objects = torch.tensor([rank + 1.0]), [None] * world
    dist.all_reduce(x)
    dist.all_gather_object(objects, {"rank": rank})
    dist.barrier()
    assert (x.item(), objects) == (3, [{"rank": 0}, {"rank": 1}])
    assert not runtime_started()

    y = torch.tensor([rank + 1.0], device="xla") * 2
    dist.all_reduce(y)
    assert y.is_xla
    same(y, [6])
    dist.all_gather_object(objects, rank)
    assert objects == [0, 1]


@pytest.mark.parametrize("members", [[0, 1, 2], [0, 2]], ids=["all", "some"])
def test_an_xlax_subgroup_under_a_gloo_default_group(members):
    def work(rank, world):
        group = dist.new_group(members, backend="xlax")
        x, objects = torch.tensor([rank + 1.0], device="xla"), [None] * len(members)
        if rank in members:
            dist.all_reduce(x, group=group)
            dist.all_gather_object(objects, rank, group=group)
            same(x, [sum(members) + len(members)])
            assert objects == members
        host = torch.ones(1)
        dist.all_reduce(host)
        assert (dist.get_backend(), host.item()) == ("gloo", world)

    # With no group of all ranks, nothing assigns the chips, so only the lenient device starts.
    run_ranks(work, 3, backend="gloo", env={"MULTICPU_STRICT": int(len(members) == 3)})


FOOTPRINT = """
import contextlib, json, os, sys, threading
import torch, torch.distributed as dist

def sockets():
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            yield os.readlink(f"/proc/self/fd/{name}").startswith("socket:")

def footprint():
    heavy = [name for name in ("torch_xla", "jax", "jaxlib") if name in sys.modules]
    return [len(os.listdir("/proc/self/task")), threading.active_count(), sum(sockets()), heavy]

ours = sys.argv[1] == "with"
assert ("xlax" in dist.Backend.backend_list) == ours
if ours:
    import torch_xla_ext
report = {"import": footprint()}
for backend in ("gloo", "cpu:gloo", None):
    dist.init_process_group(backend, rank=0, world_size=1)
    for name, group in {"default": dist.group.WORLD, "new": dist.new_group([0])}.items():
        x, objects = torch.ones(1), [None]
        dist.all_reduce(x, group=group)
        dist.all_gather_object(objects, "a", group=group)
        dist.barrier(group)
        report[f"{backend} {name}"] = [
            type(group).__name__, group.name(), group._device_types, dist.get_backend(group),
            dist.get_backend_config(group), x.item(), objects,
        ]
    dist.destroy_process_group()
print(json.dumps(report, default=str))
"""


def footprint_report(case, autoload):
    env = {"TORCH_DEVICE_BACKEND_AUTOLOAD": autoload, "GLOO_SOCKET_IFNAME": "lo"}
    env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    return json.loads(python("-c", FOOTPRINT, case, env=env).stdout.splitlines()[-1])


@pytest.fixture(scope="module")
def with_the_package():
    return footprint_report("with", 1)


def test_importing_starts_nothing(with_the_package):
    assert with_the_package["import"][1:] == [1, 0, []]


def test_importing_leaves_gloo_alone(with_the_package):
    assert with_the_package == footprint_report("without", 0)


@on_ranks(1, backend=None)
def test_the_public_names_start_nothing(rank, world):
    import torch_xla_ext

    def footprint():
        return len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    before = footprint()
    assert all(callable(getattr(torch_xla_ext, name)) for name in torch_xla_ext.__all__)
    assert footprint() == before
    assert not runtime_started()


@on_ranks(3, backend="gloo")
def test_an_xlax_subgroup_of_a_gloo_world_needs_only_its_members(rank, world):
    pair, x = dist.new_group([0, 2], backend="xlax"), torch.ones(1)
    if rank != 1:
        dist.all_reduce(x, group=pair)
    dist.all_reduce(x)
    same(x, [5])
