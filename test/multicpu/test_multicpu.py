"""PJRT_DEVICE=MULTICPU on its own, with no xlax group. The stock CPU device is the reference."""

import ctypes
import functools
import gc
import json
import os
import signal
import time
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.distributed.spmd as xs
import torch_xla.distributed.xla_multiprocessing as xmp
import torch_xla.runtime as xr
from torch_xla._internal import pjrt

from harness import (
    free_port,
    on_ranks,
    own_output,
    python,
    run_ranks,
    same,
    shared_dir,
    to_cpu,
    to_xla,
)

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.complex64, torch.complex128]


def alone(function, **env):
    """The result of `function()` in a process of its own."""
    return run_ranks(lambda *_: function(), 1, backend=None, env=env)[0]


@functools.cache
def on_stock_cpu(function):
    return alone(function, PJRT_DEVICE="CPU")


def replicas(world=2, **settings):
    """Like `on_ranks`, for replicas that have no process group."""

    def decorate(test):
        @functools.wraps(test)
        def replica(rank, world, **fixtures):
            pjrt.initialize_multiprocess(rank, world)
            test(rank, world, **fixtures)

        return on_ranks(world, backend=None, **settings)(replica)

    return decorate


def tell(name):
    (shared_dir() / name).touch()


def hear(name):
    while not (shared_dir() / name).exists():
        time.sleep(0.01)


def every_dtype_and_shape():
    torch.manual_seed(0)
    results = {}
    for dtype in DTYPES:
        for shape in [(), (0,), (2, 0, 3), (3, 5)]:
            real = torch.rand(shape) * 10 - (0 if dtype == torch.uint8 else 5)
            host = (torch.complex(real, -2 * real) if dtype.is_complex else real).to(dtype)
            x = to_xla(host)
            results[f"{dtype} {shape}"] = [x, x * x, x + x, torch.stack([x, x]).transpose(0, -1)]
    results["strided"] = [torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[::2].to("xla") + 1]
    results["special"] = [-torch.tensor([-0.0, 0.0, torch.inf, torch.nan]).to("xla")]
    torch_xla.sync()
    return {name: [to_cpu(t) for t in tensors] for name, tensors in results.items()}


def training_run():
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(24, 3)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    inputs, labels = torch.randn(16, 2, 8).to("xla"), torch.randint(3, (16,)).to("xla")
    torch_xla.manual_seed(1)
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    return torch.tensor(losses), {name: t.cpu() for name, t in model.state_dict().items()}


def random_draws():
    torch_xla.manual_seed(7)
    return [torch.randperm(9, device="xla").cpu(), torch.rand(5, device="xla").cpu()]


def test_dtypes_and_shapes_equal_the_stock_device():
    expected = on_stock_cpu(every_dtype_and_shape)
    actual = alone(every_dtype_and_shape)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert actual["special"][0].signbit().tolist()[:3] == [False, True, True]


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_goes_in_and_out_of_a_program(dtype):
    def double():
        x = to_xla(torch.tensor([0.5, -1.5, 4.0]).to(dtype))
        return (x.float() * 2).to(dtype).cpu().float().tolist()

    assert alone(double) == [1.0, -3.0, 8.0]


@pytest.mark.parametrize(
    "env",
    [{}, {"XLA_STABLEHLO_COMPILE": 1}, {"XLA_PARAMETER_WRAPPING_THREADSHOLD": 2}],
    ids=["default", "stablehlo", "tupled"],
)
def test_training_equals_the_stock_device(env):
    losses, state = alone(training_run, **env)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close((losses, state), on_stock_cpu(training_run), rtol=1e-4, atol=1e-5)


def test_randperm_and_rand_equal_the_stock_device():
    permutation, uniform = alone(random_draws)
    assert sorted(permutation.tolist()) == list(range(9))
    torch.testing.assert_close([permutation, uniform], on_stock_cpu(random_draws), rtol=0, atol=0)


@replicas()
def test_a_launch_returns_at_once_and_a_wait_really_waits(rank, world):
    if rank == 1:
        hear("launched")
        time.sleep(0.5)  # A wait that does not wait returns during this pause.
        tell("joining")
    total = xm.all_reduce("sum", torch.tensor([rank + 1.0], device="xla"))
    torch_xla.sync()
    total = total * 2
    torch_xla.sync()
    tell("launched")
    # On any device `sync(wait=True)` waits only for the launch; this waits for the results.
    xm.wait_device_ops()
    assert (shared_dir() / "joining").exists()
    same(total, [6.0])


@on_ranks(1, backend=None)
def test_torch_compile_does_not_deadlock(rank, world):
    step = torch.compile(lambda x, w: (x @ w).tanh(), backend="openxla")
    torch.manual_seed(0)
    expected, w = torch.randn(64, 64), torch.eye(64) * 1.5
    x, device_w = expected.to("xla"), w.to("xla")
    for _ in range(200):  # More than the queue holds, with no read in between.
        x, expected = step(x, device_w), (expected @ w).tanh()
    torch.testing.assert_close(x.cpu(), expected)


def resident_bytes():
    xm.wait_device_ops()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")


@replicas()
def test_memory_is_flat_over_2000_steps(rank, world):
    total, ones = torch.zeros(1 << 14, device="xla"), torch.ones(1 << 14)
    marks = []
    for steps in (200, 2000):
        for _ in range(steps):
            total += xm.all_reduce("sum", ones.to("xla"))
            torch_xla.sync()
        marks.append((resident_bytes(), xm.get_memory_info()["bytes_used"]))
    same(total, ones * 2200 * world)
    assert marks[1][1] == marks[0][1]
    assert marks[1][0] - marks[0][0] < 8 << 20  # One leaked buffer a step would be 125 MiB.


@pytest.mark.parametrize("threshold", [3200, 1], ids=["flat", "tupled"])
def test_an_update_in_place_donates_its_buffer(threshold):
    def update():
        x, y = torch.ones(1024).to("xla") * 1, torch.ones(1024).to("xla") * 2
        torch_xla.sync()
        reads_old_x, reads_y = x * 5, y * 5
        x += y
        torch_xla._XLAC._xla_sync_multi([x], [], sync_xla_data=True)  # Leaves the readers pending.
        same(x, torch.full([1024], 3))
        same(reads_y, torch.full([1024], 10))
        with pytest.raises(RuntimeError, match="is deleted"):
            reads_old_x.cpu()

    alone(update, XLA_PARAMETER_WRAPPING_THREADSHOLD=threshold)


@on_ranks(1, backend=None)
def test_a_failed_execution_raises_on_read_and_in_its_dependents(rank, world):
    x = torch.ones(1).to("xla")
    beyond_the_address_space = x.expand(1 << 24, 1 << 24) + 1
    sibling = x + 1
    torch_xla.sync()
    del beyond_the_address_space
    dependent, independent = sibling * 2, x * 3
    for failed in (sibling, dependent):
        with pytest.raises(RuntimeError, match=r"MULTICPU execution failed.*Out of memory"):
            failed.cpu()
    same(independent, [3.0])


@replicas(4, victims=[2])
def test_a_dead_peer_raises_on_every_survivor(rank, world):
    x = torch.ones(4, device="xla")
    same(xm.all_reduce("sum", x), [4.0] * 4)
    tell(f"done{rank}")
    if rank == 2:
        for peer in range(world):
            hear(f"done{peer}")
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="MULTICPU execution failed"):
        xm.all_reduce("sum", x).cpu()
    same(x + 1, [2.0] * 4)


# The ranks fork after the imports, and leave through the interpreter's ordinary exit.
EXITS = """
import json, os, sys, time
from pathlib import Path
import jax, torch, torch_xla, torch_xla.core.xla_model as xm
from torch_xla._internal import pjrt

def main(case, rank, port):
    log = os.open(f"{case}{rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    pjrt.initialize_multiprocess(rank, 2)
    if rank == 1:
        while not Path(f"{case}-{'ended' if case == 'raises' else 'launched'}").exists():
            time.sleep(0.01)
        time.sleep(0.5)
        if case != "pending":
            return
    total = xm.all_reduce("sum", torch.ones(1, device="xla"))
    torch_xla.sync()
    Path(f"{case}-launched").touch()
    if case == "raises":
        raise KeyError("the user's own")
    if rank == 1:
        print(total.item())

ranks = {}
for case, port in zip(["pending", "abandoned", "raises"], sys.argv[1:]):
    for rank in range(2):
        if not (pid := os.fork()):
            sys.exit(main(case, rank, port))
        ranks[case, rank] = pid
report = {}
for (case, rank), pid in ranks.items():
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    Path(f"{case}-ended").touch()
    report.setdefault(case, []).append([code, Path(f"{case}{rank}").read_text()])
print(json.dumps(report))
"""


def test_quiet_start_and_clean_exit_with_a_collective_pending(tmp_path):
    done = python("-c", EXITS, *(free_port() for _ in range(3)), cwd=tmp_path, deadline=150)
    assert done.stderr == ""
    report = json.loads(done.stdout)
    assert report["pending"] == [[0, ""], [0, "2.0\n"]]
    assert report["abandoned"] == [[0, ""], [0, ""]]
    (code, output), peer = report["raises"]
    assert (code, output.splitlines()[-1], peer) == (1, 'KeyError: "the user\'s own"', [0, ""])


@replicas(4)
def test_stock_xm_collectives(rank, world):
    assert (xr.global_ordinal(), xr.world_size(), xr.process_count()) == (rank, world, world)
    rows = torch.arange(16.0).view(4, 4)
    x = rows[rank].to("xla")
    results = [
        (xm.all_reduce("sum", x), rows.sum(0)),
        (xm.all_reduce("max", x, groups=[[0, 2], [1, 3]]), rows[2 + rank % 2]),
        (xm.all_gather(x, pin_layout=False), rows.flatten()),
        (xm.all_gather(x), rows.flatten()),
        (xm.reduce_scatter("sum", x, 1.0, 0, world), rows.sum(0)[rank : rank + 1]),
        (xm.all_to_all(x, 0, 0, world), rows[:, rank]),
        (xm.collective_permute(x, [[r, (r + 1) % 4] for r in range(4)]), rows[rank - 1]),
    ]
    torch_xla.sync()
    for actual, expected in results:
        same(actual, expected)
    assert xm.mesh_reduce("ranks", rank, list) == [0, 1, 2, 3]


@on_ranks(backend=None)
def test_stock_xla_backend(rank, world):
    dist.init_process_group("xla", init_method="xla://")
    total, sent = (torch.tensor([rank + 1.0], device="xla") for _ in range(2))
    gathered = [torch.zeros(1, device="xla") for _ in range(world)]
    dist.all_gather(gathered, total)
    dist.all_reduce(total)
    dist.broadcast(sent, src=1)
    same(torch.cat([*gathered, total, sent]), [1, 2, 3, 2])


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 3})
def test_several_devices_in_one_process(rank, world):
    assert xm.get_xla_supported_devices() == ["xla:0", "xla:1", "xla:2"]
    for index in (2, 0, 1):
        x = torch.arange(3.0).to(f"xla:{index}") * index
        assert x.device.index == index
        same(x.to(f"xla:{(index + 1) % 3}") + 1, [1, index + 1, 2 * index + 1])


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 2})
def test_collectives_between_threads_are_refused(rank, world):
    def thread(index):
        with pytest.raises(RuntimeError, match="start one process for each device"):
            xm.all_reduce("sum", torch.ones(1, device="xla")).cpu()

    pjrt.initialize_multiprocess(0, 1)
    pjrt.spawn_threads(thread)


@pytest.mark.parametrize("world", [1, 2])
def test_spmd_is_right_and_quiet(world):
    def multiply(rank, world):
        xr.use_spmd()
        mesh = xs.Mesh(list(range(4)), (4,), ("x",))
        a, b = torch.arange(32.0).view(4, 8), torch.arange(16.0).view(8, 2)
        left, right = a.to("xla"), b.to("xla")
        xs.mark_sharding(left, mesh, (None, "x"))
        xs.mark_sharding(right, mesh, ("x", None))
        same(left @ right, a @ b)
        assert xr.addressable_runtime_device_count() == 4 // world
        assert own_output() == ""

    run_ranks(multiply, world, backend=None, env={"CPU_NUM_DEVICES": 4})


@pytest.mark.parametrize(
    ("count", "message"),
    [
        ("0", "at least 1, but is '0'"),
        ("two", "at least 1, but is 'two'"),
        ("3", "set it to a multiple of 2"),
    ],
)
def test_a_bad_device_count_is_an_exception(count, message):
    def start(rank, world):
        with pytest.raises(RuntimeError, match=f"CPU_NUM_DEVICES.*{message}"):
            torch.ones(1, device="xla")

    run_ranks(start, backend=None, env={"CPU_NUM_DEVICES": count})


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": -1})
def test_spawn_refuses_a_bad_device_count(rank, world):
    with pytest.raises(ValueError, match=r"CPU_NUM_DEVICES.*but is '-1'"):
        xmp.spawn(print)


@on_ranks(1, backend=None)
def test_the_profiler_writes_a_trace(rank, world):
    x = torch.ones(2, device="xla")
    xp.start_trace(str(shared_dir() / "trace"))
    with xp.Trace("our_step"):
        same(x + 1, [2, 2])
    xp.stop_trace()
    (trace,) = (shared_dir() / "trace").rglob("*.xplane.pb")
    assert b"our_step" in trace.read_bytes()
    assert "Profiler API not found" not in own_output()


def test_the_persistent_cache_does_no_harm(tmp_path):
    def compute():
        xr.initialize_cache(str(tmp_path))
        return (torch.arange(3.0).to("xla") * 2).tolist()

    assert alone(compute) == [0, 2, 4]
    assert any(tmp_path.iterdir())
    assert alone(compute) == [0, 2, 4]


def _opinfo_results(operators):
    """For each sample its outputs, or the error if the device refuses it."""
    from torch.utils._pytree import tree_leaves, tree_map_only

    warnings.simplefilter("ignore")
    results = {}
    for op in operators:
        for dtype in {torch.float32, torch.int64} & set(op.supported_dtypes("cpu")):
            torch.manual_seed(0)
            samples = list(op.sample_inputs("cpu", dtype))
            for index in sorted({0, len(samples) // 2, len(samples) - 1} if samples else ()):
                sample, name = samples[index], f"{op.full_name} {dtype} sample {index}"
                print(name, flush=True)  # Names the sample if the process aborts.
                torch_xla.manual_seed(0)
                try:
                    first, args, kwargs = tree_map_only(
                        torch.Tensor,
                        lambda t: t.to("xla"),
                        (sample.input, sample.args, sample.kwargs),
                    )
                    outputs = tree_leaves(op(first, *args, **kwargs))
                    results[name] = [to_cpu(t) for t in outputs if isinstance(t, torch.Tensor)]
                except Exception as error:
                    results[name] = str(error)[:300]
    return results


@pytest.mark.slow
@pytest.mark.parametrize("part", range(32))
def test_opinfo_samples_equal_the_stock_device(part):
    from torch.testing._internal.common_methods_invocations import op_db

    # The results of the `empty` family are undefined.
    operators = [op for op in op_db if "empty" not in op.name][part::32]
    expected, actual = (
        run_ranks(
            lambda *_: _opinfo_results(operators),
            1,
            backend=None,
            env={"PJRT_DEVICE": device},
            deadline=600,
        )[0]
        for device in ("CPU", "MULTICPU")
    )
    accepted = {name: outputs for name, outputs in expected.items() if isinstance(outputs, list)}
    assert len(accepted) > len(expected) / 2
    assert {name: actual[name] for name in accepted if isinstance(actual[name], str)} == {}
    torch.testing.assert_close(
        {name: actual[name] for name in accepted}, accepted, rtol=1e-4, atol=1e-4, equal_nan=True
    )
    print(f"{len(accepted)} samples of {len(operators)} operators are equal")


@on_ranks(2, env={"XLA_FLAGS": "--xla_dump_to={dir}/hlo{rank}"})
def test_large_reduce_scatters_are_right_every_time(rank, world):
    """XLA:CPU's own is wrong in a few runs of a hundred, so no program may be left with one."""
    x, due = torch.full((2, 4 << 20), rank + 2.0).to("xla"), torch.full((1, 4 << 20), 5.0)
    for _ in range(15):
        assert torch.equal(xm.reduce_scatter("sum", x, 1.0, 0, world).cpu(), due)
        torch_xla.sync()
    columns = torch.arange(8.0).reshape(2, 4)
    largest = xm.reduce_scatter("max", (columns - 3 * rank).to("xla"), 1.0, 1, world)
    same(largest, columns.chunk(2, 1)[rank])
    several = [torch.full((size,), rank + 2.0).to("xla") for size in (4, 6)]
    same(torch.cat(xm.reduce_scatter("sum", several, 1.0, 0, world, pin_layout=False)), [5] * 5)
    same(torch.cat(xm.all_gather(several, pin_layout=False))[[0, 4, 8, 14]], [2, 3, 2, 3])
    dumps = (shared_dir() / f"hlo{rank}").glob("*after_optimizations.txt")
    programs = "".join(dump.read_text() for dump in dumps)
    assert " all-to-all(" in programs and " reduce-scatter(" not in programs
    given = min((shared_dir() / f"hlo{rank}").glob("multicpu_*")).read_text()
    assert "version 1" in given and " reduce-scatter(" in given


@on_ranks(2, backend=None, env={"CPU_NUM_DEVICES": 4})
def test_a_reduce_scatter_under_spmd(rank, world):
    xr.use_spmd()
    xs.set_global_mesh(xs.Mesh(list(range(4)), (1, 4)))
    values = torch.arange(64.0).reshape(8, 8)
    x = xs.enable_manual_sharding(values.to("xla"), (None, None)).global_tensor
    x = torch_xla._XLAC._xla_spmd_reduce_scatter("sum", x, 1.0, 0, 4, [[0, 1, 2, 3]])
    same(xs.disable_manual_sharding(x, (1, None), (8, 8)).global_tensor, values * 4)
