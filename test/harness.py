"""Runs test code on real ranks, each a process or one of its two threads, with a deadline."""

import contextlib
import ctypes
import datetime
import faulthandler
import functools
import inspect
import itertools
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.runtime as xr

from torch_xla_ext._compat import torch_2_8
from torch_xla_ext.device import launching

# With TEST_LAUNCHER=launch, xlax ranks start as under `torch_xla.launch`, with no RANK.
LAUNCHER = os.environ.get("TEST_LAUNCHER", "torchrun")
ROOT = Path(__file__).parent.parent
# A deadline only ends a hang. A busy machine takes several times as long as an idle one, so give
# a test about ten times the seconds that it needs.
DEADLINE = 400
_PR_SET_PDEATHSIG = 1


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _report(function, rank, folder):
    try:
        outcome = pickle.dumps((True, function()))
    except BaseException:
        outcome = pickle.dumps((False, traceback.format_exc()))
    (folder / f"partial{rank}").write_bytes(outcome)
    (folder / f"partial{rank}").rename(folder / f"outcome{rank}")


def _rank_main(function, rank, world, folder, env, init, cores):
    os.setsid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)  # Even if pytest is killed.
    os.environ.update(
        {name: str(value).format(rank=rank, dir=folder) for name, value in env.items()}
    )
    log = os.open(folder / f"log{rank}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.stdout = sys.stderr = open(log, "w", buffering=1)  # noqa: SIM115
    logging.basicConfig(force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    faulthandler.register(signal.SIGUSR1, log)

    def main(rank):
        if init is not None:
            dist.init_process_group(**init)
            if (
                "RANK" not in os.environ and cores == 1
            ):  # The ranks have met through a program on the device.
                torch_xla.sync(wait=True)
                xm.wait_device_ops()
                met.clear_all()
        return function(rank, world)

    def report(rank):
        _report(functools.partial(main, rank), rank, folder)

    if cores == 1 and ("RANK" in os.environ or init is None):
        report(rank)
    else:  # What `torch_xla.launch` runs in each process. The strict device shifts the ordinals.
        count = world // cores
        index = (rank // cores - int(os.environ["MULTICPU_STRICT"])) % count
        try:
            launching.run_process(index, count, lambda: report(xr.global_ordinal()))
        except BaseException:
            traceback.print_exc()
            raise
    time.sleep(3600)  # A rank that left early would look like a failure to its peers.


def _collect(pids, folder, awaited, deadline):
    results, end = {}, time.monotonic() + deadline
    while waiting := [rank for rank in awaited if rank not in results]:
        if time.monotonic() > end:
            for rank in waiting:
                os.kill(pids[rank], signal.SIGUSR1)  # Prints its stack.
            time.sleep(0.5)
            pytest.fail(f"ranks {waiting} did not finish within {deadline} s", pytrace=False)
        time.sleep(0.02)
        for rank in waiting:
            if (folder / f"outcome{rank}").exists():
                passed, results[rank] = pickle.loads((folder / f"outcome{rank}").read_bytes())
                if not passed:
                    pytest.fail(f"rank {rank} failed:\n{results[rank]}", pytrace=False)
            elif ended := os.waitid(os.P_PID, pids[rank], os.WEXITED | os.WNOHANG | os.WNOWAIT):
                pytest.fail(f"rank {rank} ended with status {ended.si_status}", pytrace=False)
    return [results.get(rank) for rank in range(len(pids))]


@contextlib.contextmanager
def _forked(
    function,
    world,
    *,
    backend="xlax",
    timeout=120,
    options=None,
    env=None,
    by_ordinal=False,
    cores=1,
):
    init = backend and {
        "backend": backend,
        "timeout": datetime.timedelta(seconds=timeout),
        "pg_options": options,
    }
    launcher = {
        "RANK": "{rank}",
        "LOCAL_RANK": "{rank}",
        "WORLD_SIZE": world,
        "LOCAL_WORLD_SIZE": world,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "TORCHELASTIC_RUN_ID": "test",
        "GLOO_SOCKET_IFNAME": "lo",
        "SHARED_DIR": "{dir}",
    }
    needs_torchrun = by_ordinal or {"LOCAL_RANK", "PJRT_DEVICE"} & set(env or ())
    if cores > 1 or (LAUNCHER == "launch" and backend == "xlax" and not needs_torchrun):
        kept = "MASTER_PORT", "GLOO_SOCKET_IFNAME", "SHARED_DIR"
        launcher = {name: launcher[name] for name in kept}
    if cores > 1:
        launcher["MULTICPU_DEVICES_PER_PROCESS"] = cores
    pids = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            for rank in range(0, world, cores):
                sys.stdout.flush()
                if pid := os.fork():
                    pids += [pid] * cores
                    continue
                try:
                    if by_ordinal:  # The strict device gives RANK r the ordinal r + 1.
                        launcher["RANK"] = launcher["LOCAL_RANK"] = (rank - 1) % world
                    _rank_main(function, rank, world, folder, launcher | (env or {}), init, cores)
                finally:
                    os._exit(1)
            yield pids, folder
        finally:
            for pid in pids[::cores]:
                os.kill(pid, signal.SIGKILL)
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
            for log in sorted(folder.glob("log[0-9]*")):
                if text := log.read_text(errors="replace"):
                    print(f"--- output of rank {log.name[3:]}\n{text}")


def run_ranks(function, world=2, *, victims=(), deadline=DEADLINE, **settings):
    """Fork `world` ranks as torchrun would start them; return each `function(rank, world)`.

    With `backend=None` the function creates the group itself. `{rank}` and `{dir}`, a folder that
    the ranks share, are filled in in the values of `env`. Nobody waits for the `victims`.
    `backend`, `timeout` and `options` go to `init_process_group`. With `by_ordinal`, `rank` is the
    device's ordinal and not RANK, as under accelerate and xla://. With `cores=2`, ranks start as
    under `torch_xla.launch` on a TPU v2 or v3: each is one of the two threads of a process.
    """
    with _forked(function, world, **settings) as (pids, folder):
        return _collect(pids, folder, sorted(set(range(world)) - set(victims)), deadline)


def _as_test(test, launch):
    """What pytest calls: it asks for the arguments of `test` after the rank and the world size."""

    @functools.wraps(test)
    def wrapper(**fixtures):
        launch(functools.partial(test, **fixtures))

    parameters = list(inspect.signature(test).parameters.values())
    wrapper.__signature__ = inspect.Signature(parameters[2:])
    return wrapper


def on_ranks(world=2, **settings):
    """Turn `test(rank, world, *fixtures)` into a test that `run_ranks` runs."""
    return lambda test: _as_test(test, lambda bound: run_ranks(bound, world, **settings))


_shared_tests = []  # Filled at collection, so every forked rank has the same list.
_pools = {}


def _serve(rank, world):
    folder = shared_dir()
    _report(lambda: None, rank, folder)  # The group is up.
    for number in itertools.count():
        job = folder / f"job{number}"
        while not (job / "call").exists():
            time.sleep(0.01)
        index, arguments = pickle.loads((job / "call").read_bytes())
        os.environ["SHARED_DIR"] = str(job)
        with warnings.catch_warnings():
            _report(functools.partial(_shared_tests[index], rank, world, **arguments), rank, job)


def _pool(world, deadline, settings):
    """A generator that owns ranks, and runs on them each call that is sent to it."""
    with _forked(_serve, world, **settings) as (pids, folder):
        _collect(pids, folder, range(world), deadline)
        for number in itertools.count():
            call = yield
            (job := folder / f"job{number}").mkdir()
            (job / "partial").write_bytes(pickle.dumps(call))
            (job / "partial").rename(job / "call")
            _collect(pids, job, range(world), deadline)


def on_shared_ranks(world=2, *, deadline=DEADLINE, **settings):
    """Like `on_ranks`, but a module's tests with equal settings take turns on the same ranks.

    It saves a start-up for each test. Such a test must leave the ranks usable, must not count on
    what ran before it, and takes only arguments that pickle. A failure ends the ranks, so the next
    test gets new ones.
    """
    key = repr((world, deadline, settings))

    def decorate(test):
        index = len(_shared_tests)
        _shared_tests.append(test)

        def launch(bound):
            if (pool := _pools.pop(key, None)) is None:
                next(pool := _pool(world, deadline, settings))
            pool.send((index, bound.keywords))
            _pools[key] = pool

        return _as_test(test, launch)

    return decorate


def end_shared_ranks():
    while _pools:
        _pools.popitem()[1].close()


def shared_dir():
    return Path(os.environ["SHARED_DIR"])


def own_output():
    """What this rank has written to stdout and stderr so far."""
    return Path("/proc/self/fd/1").read_text()


def _descendants(pid):
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            for child in map(int, listing.read_text().split()):
                yield from [child, *_descendants(child)]


@contextlib.contextmanager
def started(*command, env=None, **settings):
    """A process that is killed, with all that it started, when the block ends."""
    variables = {**os.environ, **(env or {})}
    process = subprocess.Popen(
        list(map(str, command)),
        env={name: str(value) for name, value in variables.items() if value is not None},
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        text=True,
        **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **settings},
    )
    try:
        yield process
    finally:
        # torchrun puts each worker in a session of its own.
        for pid in list(_descendants(process.pid)) if process.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


def run(*command, code=0, deadline=DEADLINE, **settings):
    """Run a command to its end. A value of None in `env` unsets that variable."""
    with started(*command, **settings) as process:
        out, err = process.communicate(timeout=deadline)
    assert code in (None, process.returncode), f"exit code {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def python(*arguments, **settings):
    return run(sys.executable, *arguments, **settings)


def torchrun(world, *arguments, **settings):
    port = f"--master-port={free_port()}"
    return python(
        "-m", "torch.distributed.run", f"--nproc-per-node={world}", port, *arguments, **settings
    )


_COMPILE_RECORDED = r"""
import re, sys
from torch_xla_ext.cli.tpu.compiler import TpuCompiler

compiler = TpuCompiler(sys.argv[1])
from jaxlib import _jax

text = "".join(open(path).read() for path in sys.argv[2:])
modules = set(re.findall(r"^(HloModule .*?)^Graph Hash", text, re.S | re.M))
modules = [module for module in modules if "replica_groups=" in module]
for module in modules:
    compiler.judge(_jax.hlo_module_from_text(module).as_serialized_hlo_module_proto())
print(len(modules))
"""


def compile_recorded(topology, paths):
    """Have the TPU compiler judge the programs with collectives that XLA_SAVE_TENSORS_FILE got."""
    return int(python("-c", _COMPILE_RECORDED, topology, *paths).stdout)


def to_xla(tensor):
    """Unlike `.to("xla")`, this also takes float8."""
    return torch_xla._XLAC._xla_tensors_from_aten([tensor], ["xla:0"])[0]


def to_cpu(tensor):
    """Unlike `.cpu()`, this keeps the imaginary part of complex128."""
    if tensor.is_complex():
        return torch.view_as_complex(torch.view_as_real(tensor.detach()).cpu())
    return tensor.detach().cpu()


def same(actual, expected):
    """Assert equal shape and values. `expected` may be a nested list."""
    expected = torch.as_tensor(expected, dtype=actual.dtype)
    torch.testing.assert_close(to_cpu(actual), to_cpu(expected), rtol=0, atol=0, equal_nan=True)


def _samples(metric):
    xm.wait_device_ops()
    return (met.metric_data(metric) or [0])[0]


def compiles():
    return _samples("CompileTime")


def executions():
    return _samples("ExecuteTime")


def factory_index(local_rank):
    """The index with which a rank makes tensors. On torch 2.8 only `.to()` takes the local rank."""
    return local_rank if torch_2_8.CALLS_REPLACED_KERNELS else 0


needs_dtensor = pytest.mark.skipif(not torch_2_8.HAS_DTENSOR, reason="DTensor needs torch 2.9")


def tell(name):
    (shared_dir() / name).touch()


def hear(name):
    while not (shared_dir() / name).exists():
        time.sleep(0.01)
