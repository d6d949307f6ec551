"""The real TPU compiler accepts every lowering. It loads in child processes only."""

import contextlib
import json
import sys

import pytest
import torch

import torch_xla_ext
from torch_xla_ext.cli import catalog
from torch_xla_ext.hlo.builder import TYPES

from harness import ROOT, on_ranks, python, started

CHECK = ("-m", "torch_xla_ext.cli", "check", "--json", "--topology")
CALLS = ["broadcast", "scatter", "all_gather", "all_to_all", "all_reduce max", "reduce_scatter sum"]

# A stand-in for our lowering, which hands the reduce-scatter to the compiler as it is.
NAIVE = """
from torch_xla_ext.hlo.lowering import Collectives

Collectives.reduce = lambda self, x, op, scatter: self._collective("reduce-scatter", x, "add")
"""


@pytest.fixture(scope="module")
def checks(request):
    """The selected topologies' checks, side by side, since each keeps only one core busy."""
    specs = [
        item.callspec.params
        for item in request.session.items
        if "topology" in item.fixturenames and item.module is request.module
    ]
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(started(sys.executable, *CHECK, name))
            for name in (spec["topology"] for spec in specs)
        }


@pytest.mark.parametrize(
    ("topology", "chips"), [("v4:2x2x1", 4), ("v5e:2x2", 4), ("v6e:16x16", 256)]
)
def test_every_lowering_compiles_for_every_dtype(checks, topology, chips):
    report = json.loads(checks[topology].communicate(timeout=900)[0])
    assert [case for case in report["cases"] if case["status"] != "ok"] == []
    assert (report["problem"], report["ok"], report["ranks"]) == (None, True, chips)
    compiled = {case["name"] for case in report["cases"]}
    assert {f"compile: {call} {type}" for call in CALLS for type in TYPES} <= compiled
    assert "compile: objects, all_gather of 4 KiB u8" in compiled


def test_a_plain_s64_reduce_scatter_is_refused(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NAIVE)
    only = "--only", "reduce_scatter sum s"
    done = python(*CHECK, "v5e:2x2", *only, env={"PYTHONPATH": tmp_path}, code=1)
    cases = {case["name"].split()[-1]: case for case in json.loads(done.stdout)["cases"]}
    assert (cases["s32"]["status"], cases["s64"]["status"]) == ("ok", "failed")
    assert "reduce-scatter" in cases["s64"]["detail"]


def test_no_lowering_costs_a_tpu_more_than_the_stock_backend():
    done = python(ROOT / "benchmarks/tpu_costs.py", "--json", "v5e:2x2")
    rows = json.loads(done.stdout)
    assert len(rows) > 20
    for label, (ours, stock) in rows.items():
        assert ours["received"] <= stock["received"] * 17 / 16, label
        assert ours["temporary"] <= stock["temporary"], label


def test_an_unknown_topology_is_explained():
    report = json.loads(python(*CHECK, "v99:2x2", code=2).stdout)
    assert "such as v4:2x2x1" in report["problem"]
    assert "'v99:2x2'" in report["problem"]


@on_ranks(3)
def test_a_reduce_scatter_of_whole_rows_is_right(rank, world):
    """For the TPU compiler's sake, these floats travel as a matrix."""
    for dtype in (torch.float32, torch.bfloat16):
        for op in ("SUM", "PRODUCT"):
            trial = catalog.Trial(dtype, shape=(4, 64), op=op)
            trial.verify(catalog.reduce_scatter(trial).run())
        trial = catalog.Trial(dtype, shape=(4, 64), op="AVG")
        with torch_xla_ext.fused():
            outcome = catalog.reduce_scatter_tensor(trial).run()
        trial.verify(outcome)
