"""`xr.initialize_cache` on MULTICPU."""

import fcntl
import os

import jaxlib
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from harness import own_output, run_ranks, same
from multicpu_helpers import alone

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def without_the_cache_of_the_tests(monkeypatch):
    monkeypatch.delenv("MULTICPU_CACHE_PATH", raising=False)


def compiled_and_loaded():
    return tuple(met.counter_value(f"PersistentCache{what}") or 0 for what in ("Miss", "Hit"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def double(folder, readonly=False, prepare=lambda: None, **env):
    """Run one small program in a new process."""

    def compute():
        prepare()
        x = torch.arange(3.0).to("xla")
        xr.initialize_cache(str(folder), readonly)
        same(x * 2, [0, 2, 4])
        return compiled_and_loaded(), own_output()

    counts, output = alone(compute, **env)
    print(output)
    return counts


def layers(image, kernel):
    features = F.max_pool2d(F.conv2d(image, kernel).relu(), 2).flatten(1)
    scores = (features @ features.T).softmax(1)
    return torch.cat([scores.sort(1).values, scores.cumsum(1), scores.topk(2).values], 1)


def test_a_second_run_compiles_nothing(tmp_path):
    def job(rank, world):
        xr.initialize_cache(str(tmp_path))
        dist.init_process_group("xlax")
        rows = torch.arange(float(world**2)).view(world, world)
        x = rows[rank].to("xla")
        dist.all_reduce(largest := x.clone(), dist.ReduceOp.MAX)
        same(largest, rows[-1])
        dist.all_to_all_single(column := torch.empty_like(x), x)
        same(column, rows[:, rank])
        dist.reduce_scatter_tensor(part := x.new_empty(1), x)
        same(part, rows.sum(0)[rank : rank + 1])
        same(xm.all_reduce("sum", x), rows.sum(0))
        dist.all_gather_object(names := [None] * world, f"rank {rank}")
        assert names == [f"rank {each}" for each in range(world)]

        torch.manual_seed(rank)
        inputs = torch.randn(3, 2, 6, 6), torch.randn(4, 2, 3, 3) / 8
        step = torch_xla.compile(layers, name=f"<step at 0x{os.getpid():012x}>")
        result = step(*(each.to("xla") for each in inputs))
        torch.testing.assert_close(result.cpu(), layers(*inputs))
        assert own_output() == ""
        return compiled_and_loaded()

    first = run_ranks(job, backend=None)
    stored = contents(tmp_path)
    assert sum(compiled for compiled, _ in first) == len(stored)  # Each by one rank only.
    assert run_ranks(job, backend=None) == [(0, sum(counts)) for counts in first]
    assert contents(tmp_path) == stored
    assert sum(compiled for compiled, _ in run_ranks(job, 3, backend=None)) > 0


def test_spmd_programs_are_loaded_for_their_own_layout(tmp_path):
    def total(rank, world):
        xr.use_spmd()
        x = torch.arange(8.0).to("xla")
        xs.mark_sharding(x, xs.Mesh(list(range(4)), (4,), ("x",)), ("x",))
        same(x.sum(), 28)
        return compiled_and_loaded()[0]

    env = {"CPU_NUM_DEVICES": 4, "XLA_PERSISTENT_CACHE_PATH": tmp_path}
    compiled = [sum(run_ranks(total, world, backend=None, env=env)) for world in (1, 2, 2, 1)]
    assert compiled == [1, 2, 0, 0]


def test_a_damaged_entry_is_compiled_again(tmp_path):
    assert double(tmp_path) == (1, 0)
    [entry] = tmp_path.iterdir()
    whole = entry.read_bytes()
    assert whole.startswith(b"MULTICPU cache entry, version 1\n")
    flipped = whole[:-200] + bytes([whole[-200] ^ 1]) + whole[-199:]
    for damaged in (b"", whole[: len(whole) // 2], flipped, whole.replace(b"n 1", b"n 2", 1)):
        entry.write_bytes(damaged)
        assert double(tmp_path) == (1, 0)
    assert double(tmp_path) == (0, 1)


def test_another_compiler_does_not_load_an_entry(tmp_path):
    def another_jaxlib():
        jaxlib.__version__ += ".1"

    def another_cpu():
        from torch_xla_ext.multicpu import cache

        cache._CPU_FIELDS = "^processor.*"

    assert double(tmp_path) == (1, 0)
    assert double(tmp_path, prepare=another_jaxlib) == (1, 0)
    assert double(tmp_path, prepare=another_cpu) == (1, 0)
    assert double(tmp_path, XLA_FLAGS="--xla_cpu_enable_fast_math=true") == (1, 0)


def test_a_read_only_cache_is_left_as_it_is(tmp_path):
    assert double(tmp_path, readonly=True) == (1, 0)
    assert contents(tmp_path) == {}
    double(tmp_path)
    assert double(tmp_path, readonly=True) == (0, 1)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(b"damaged")
    assert double(tmp_path, readonly=True) == (1, 0)
    assert contents(tmp_path) == {entry.name: b"damaged"}


def test_a_folder_that_cannot_be_written_gives_a_warning(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert double(tmp_path / "file" / "cache") == (1, 0)
    assert "cannot add to the compile cache" in capsys.readouterr().out


def test_nobody_waits_for_good_for_a_frozen_writer(tmp_path):
    def impatient():
        from torch_xla_ext.multicpu import cache

        cache._TURN_SECONDS = 0.1

    double(tmp_path)
    [entry] = tmp_path.iterdir()
    entry.unlink()
    with entry.with_suffix(".lock").open("wb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert double(tmp_path, prepare=impatient) == (1, 0)
    assert list(tmp_path.iterdir()) == [entry]
