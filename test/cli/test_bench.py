"""`xlax bench` reports what it says it does. No test asserts a speed."""

import json

import pytest
import torch.distributed as dist

from harness import on_ranks, python


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """The finished process, its folder, and the JSON document in it."""
    folder = tmp_path_factory.mktemp("sweep")
    flags = ["-n", 2, "--max-bytes", 4096, "--only", "gather", "--out", folder]
    done = python("-m", "torch_xla_ext.cli", "bench", *flags)
    return done, folder, json.loads((folder / "sweep.json").read_text())


@pytest.mark.slow
def test_the_table_and_the_json_have_a_row_for_each_measurement(sweep):
    done, _, document = sweep
    rows = document["rows"]
    assert document["version"] == 1 and len(rows) == 3 * 2 * 3 == len(done.stdout.splitlines()) - 1
    assert {row["backend"] for row in rows} == {"xlax", "xla", "gloo", "mesh_reduce"}


@pytest.mark.slow
def test_each_rows_figures_are_consistent(sweep):
    *_, document = sweep
    for row in document["rows"]:
        assert row["right"]
        assert row["algbw"] == pytest.approx(row["bytes"] / row["seconds"] / 1e9)
        assert row["busbw"] == pytest.approx(row["algbw"] / 2)
        assert row["backend"] != "xlax" or row["executions"] == 1


@pytest.mark.slow
def test_the_sweep_draws_a_plot(sweep):
    _, folder, _ = sweep
    assert (folder / "sweep.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_sweep_reports_its_progress(sweep):
    done, *_ = sweep
    assert "measured all_gather, 4 KiB on 2 ranks" in done.stderr


@on_ranks(16, backend=None)
def test_host_messages_grow_with_the_logarithm_of_the_ranks(rank, world, tmp_path, monkeypatch):
    monkeypatch.delenv("LOCAL_RANK")  # No runtime is needed.
    store = dist.FileStore(str(tmp_path / "store"), world)
    dist.init_process_group("xlax", store=store, rank=rank, world_size=world)
    groups = {bits: dist.new_group(range(2**bits)) for bits in (1, 2, 3, 4)}
    dist.barrier()
    stored = (tmp_path / "store").stat().st_size
    for bits, group in groups.items():
        if rank < 2**bits:
            agreement = group.engine.guard.links.agreement
            before = agreement.messages_sent
            dist.barrier(group)
            assert agreement.messages_sent - before == bits
    assert (tmp_path / "store").stat().st_size == stored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("only", "limit"), [("Python calls", 30), ("small model", 1.2), ("corrections", 1.05)]
)
def test_one_target_is_measured_alone(only, limit, tmp_path):
    flags = "--targets", "--only", only, "--out", tmp_path
    # The strict device refuses the programs of the peer, XlaFullyShardedDataParallel.
    python("-m", "torch_xla_ext.cli", "bench", *flags, env={"MULTICPU_STRICT": 0}, deadline=600)
    document = json.loads((tmp_path / "targets.json").read_text())
    [row] = document["rows"]
    assert document["version"] == 1 and only in row["call"] and row["limit"] == limit
    assert row["ours"] > 0 and row["theirs"] > 0
