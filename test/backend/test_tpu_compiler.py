"""The real TPU compiler accepts every lowering. It loads in child processes only."""

import contextlib
import json
import sys

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch_xla
import torch_xla.core.xla_model as xm
from torch.nn.parallel import DistributedDataParallel

import torch_xla_ext
from torch_xla_ext.cli import catalog
from torch_xla_ext.hlo.builder import TYPES

from harness import ROOT, compile_recorded, on_ranks, python, run_ranks, same, started

CHECK = ("-m", "torch_xla_ext.cli", "check", "--json", "--topology")
CALLS = ["broadcast", "scatter", "all_gather", "all_to_all", "all_reduce max", "reduce_scatter sum"]

# A stand-in for our lowering, which hands the reduce-scatter to the compiler as it is.
NAIVE = """
from torch_xla_ext.hlo.lowering import Collectives

Collectives.reduce = lambda self, x, op, scatter: self._collective("reduce-scatter", x, "add")
"""
PLAIN_ALL_TO_ALL = """
from torch_xla_ext.hlo.lowering import Collectives

Collectives._is_subgroup = property(lambda self: False, lambda self, value: None)
"""
WITHOUT_LIBTPU = """
from torch_xla_ext.utils import versions

real = versions.installed
versions.installed = lambda name: None if name == "libtpu" else real(name)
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


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(
    ("topology", "chips"), [("v4:2x2x1", 4), ("v5e:2x2", 4), ("v6e:16x16", 256)]
)
def test_every_lowering_compiles_for_every_dtype(checks, topology, chips):
    report = json.loads(checks[topology].communicate(timeout=900)[0])
    assert [case for case in report["cases"] if case["status"] != "ok"] == []
    assert (report["problem"], report["ok"], report["ranks"]) == (None, True, chips)
    compiled = {case["name"] for case in report["cases"]}
    assert {f"compile: {call} {type}" for call in CALLS for type in TYPES} <= compiled
    assert "compile: training step, sharded and tensor parallel bf16" in compiled
    assert "compile: objects, all_gather of 4 KiB u8" in compiled


@pytest.mark.tpu_compiler
def test_a_plain_s64_reduce_scatter_is_refused(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(NAIVE)
    only = "--only", "reduce_scatter sum s"
    done = python(*CHECK, "v5e:2x2", *only, env={"PYTHONPATH": tmp_path}, code=1)
    cases = {case["name"].split()[-1]: case for case in json.loads(done.stdout)["cases"]}
    assert (cases["s32"]["status"], cases["s64"]["status"]) == ("ok", "failed")
    assert "reduce-scatter" in cases["s64"]["detail"]


@pytest.mark.tpu_compiler
def test_an_all_to_all_in_a_subgroup_is_found_to_wait_for_all_chips(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(PLAIN_ALL_TO_ALL)
    only = "--only", "step, experts f32"
    done = python(*CHECK, "v5e:2x2", *only, env={"PYTHONPATH": tmp_path}, code=1)
    assert "a subgroup would wait for all chips" in json.loads(done.stdout)["cases"][0]["detail"]


def mixed_job(rank, world):
    pair = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    model = DistributedDataParallel(torch.nn.Sequential(*[torch.nn.Linear(8, 8)] * 2).to("xla"))
    model(xm.all_reduce("sum", torch.ones(4, 8).to("xla"))).sum().backward()
    xm.all_reduce("max", [model.module[0].weight.grad])
    torch_xla.sync()
    with torch_xla_ext.fused():
        for name in catalog.LOWERED:
            catalog.CALLS[name](next(catalog.trials(name, group=pair, dtype=torch.int64))).run()

    def both(x):
        return xm.all_reduce("sum", funcol.all_reduce(x, "sum", pair))

    same(torch.compile(both, backend="openxla")(torch.ones(1).to("xla")), [8])


@pytest.mark.tpu_compiler
def test_the_programs_of_a_real_job_compile(tmp_path):
    record = {"XLA_SAVE_TENSORS_FILE": f"{tmp_path}/rank{{rank}}", "XLA_SAVE_TENSORS_FMT": "hlo"}
    run_ranks(mixed_job, 4, env=record)
    assert compile_recorded("v5e:2x2", tmp_path.glob("rank0*")) >= 6


@pytest.mark.tpu_compiler
def test_the_compiler_sees_pinned_layouts(tmp_path):
    def mix(rank, world):
        x = xm.all_reduce("sum", torch.ones(2).to("xla"), pin_layout=False)
        xm.all_reduce("sum", x).cpu()

    record = {"XLA_SAVE_TENSORS_FILE": f"{tmp_path}/rank{{rank}}", "XLA_SAVE_TENSORS_FMT": "hlo"}
    run_ranks(mix, 4, env=record | {"MULTICPU_STRICT": 0})
    with pytest.raises(AssertionError, match="mix of layout constrained and unconstrained"):
        compile_recorded("v5e:2x2", tmp_path.glob("rank0*"))


@pytest.mark.tpu_compiler
def test_no_lowering_costs_a_tpu_more_than_the_stock_backend():
    done = python(ROOT / "benchmarks/tpu_costs.py", "--json", "v5e:2x2")
    rows = json.loads(done.stdout)
    assert len(rows) > 20
    for label, (ours, stock) in rows.items():
        assert ours["received"] <= stock["received"] * 17 / 16, label
        assert ours["temporary"] <= stock["temporary"], label


@pytest.mark.tpu_compiler
def test_an_unknown_topology_is_explained():
    report = json.loads(python(*CHECK, "v99:2x2", code=2).stdout)
    assert "such as v4:2x2x1" in report["problem"]
    assert "'v99:2x2'" in report["problem"]


def test_a_missing_libtpu_is_explained(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(WITHOUT_LIBTPU)
    report = json.loads(python(*CHECK, "v5e:2x2", env={"PYTHONPATH": tmp_path}, code=2).stdout)
    assert "pip install libtpu" in report["problem"] and not report["ok"]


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
