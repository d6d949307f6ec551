"""The patch series in upstream/, applied to copies of the installed packages."""

import collections
import functools
import importlib.metadata
import re
import shutil
from pathlib import Path

import pytest

from harness import ROOT, free_port, python, run

PACKAGES = {"pytorch-xla": Path("torch_xla"), "accelerate": Path("src/accelerate")}

# Runs a series' test file. Ranks fork from this process, so they import nothing slow.
RUN_TESTS = """
import importlib, os, sys, unittest
import jax.interpreters.mlir

package, module = map(importlib.import_module, sys.argv[1:])
assert package.__file__.startswith(os.getcwd()), package.__file__
sys.modules["torch_xla_ext.backend.lifecycle"] = None  # Creating an xlax group would now fail.

def dump_programs():
    path = f"hlo/{test.id().rpartition('.')[2]}-{os.getpid()}"
    os.environ.update(XLA_SAVE_TENSORS_FILE=path, XLA_SAVE_TENSORS_FMT="hlo")

os.mkdir("hlo")
os.register_at_fork(after_in_child=dump_programs)
for suite in unittest.defaultTestLoader.loadTestsFromModule(module):
    for test in suite:
        result = test.run()
        verdict = "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"
        print(*(text for _, text in result.errors + result.failures), file=sys.stderr)
        print("@@", test.id().rpartition(".")[2], verdict, file=sys.stderr, flush=True)
"""

# Prints the test and the TPU compiler's verdict for each program with a collective that was saved.
COMPILE_FOR_TPU = r"""
import pathlib, re, sys
from torch_xla_ext.cli.tpu.compiler import TpuCompiler

compiler = TpuCompiler("v5e:2x2")
from jaxlib import _jax

tests = {}
for path in map(pathlib.Path, sys.argv[1:]):
    for module in re.findall(r"^(HloModule .*?)^Graph Hash", path.read_text(), re.S | re.M):
        if "replica_groups=" in module:
            name = f"{path.parts[-3]}/{path.name.partition('-')[0]}"
            tests.setdefault(module, set()).add(name)
for module, names in tests.items():
    try:
        compiler.judge(_jax.hlo_module_from_text(module).as_serialized_hlo_module_proto())
        verdict = "accepted"
    except RuntimeError as error:
        verdict = " ".join(str(error).split())
    for name in names:
        print(name, verdict)
"""


def installed(name):
    return Path(importlib.metadata.distribution(name).locate_file(name))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("upstream")
    python(ROOT / "upstream/build.py", folder)
    return folder


def checkout(built, series, folder, *, fixed):
    """A copy of the installed package with the series' tests, and with its fixes if `fixed`."""
    package = PACKAGES[series]
    shutil.copytree(installed(package.name), folder / package)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    env = {"GIT_CONFIG_GLOBAL": "/dev/null", "GIT_DIR": None, "GIT_INDEX_FILE": None}
    run(*git, "init", env=env)
    run(*git, "add", "*.py", env=env)
    run(*git, "commit", "-m", "Base", env=env)
    only = [] if fixed else ["--include=test*"]
    run(*git, "am", *only, *sorted((built / series).glob("*.patch")), env=env)
    return folder


def run_tests(series, folder, ranks):
    """Each test's verdict and output, by name."""
    (file,) = folder.glob("test*/**/test_*.py")
    package = PACKAGES[series]
    env = {
        "PYTHONPATH": f"{folder / package.parent}:{file.parent}",
        "CPU_NUM_DEVICES": ranks,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
    }
    log = python("-c", RUN_TESTS, package.name, file.stem, env=env, cwd=folder).stderr
    found = re.findall(r"(.*?)^@@ (\w+) (\w+)$", log, re.DOTALL | re.MULTILINE)
    return {name: (verdict, output) for output, name, verdict in found}


@pytest.fixture(scope="module")
def tried(built, tmp_path_factory):
    """Runs a series' tests once. Gives their folder, and their verdicts before and after it."""

    @functools.cache
    def run_series(series):
        folder = tmp_path_factory.mktemp(series)
        before = run_tests(series, checkout(built, series, folder / "before", fixed=False), 4)
        after = run_tests(series, checkout(built, series, folder / "after", fixed=True), 4)
        return folder, before, after

    return run_series


def check_series(tried, series, faults):
    """Each test fails before the series, with the message in `faults`, and passes after it."""
    _, before, after = tried(series)
    assert before.keys() == after.keys() == faults.keys()
    for name, fault in faults.items():
        verdict, output = before[name]
        assert verdict == "failed" and re.search(fault, output), f"{name}:\n{output}"
        verdict, output = after[name]
        assert verdict == "passed", f"{name}:\n{output}"


def tpu_verdicts(*paths):
    """For each test, as in "after/test_broadcast", what the TPU compiler says of its programs."""
    verdicts = collections.defaultdict(set)
    for line in python("-c", COMPILE_FOR_TPU, *paths).stdout.splitlines():
        name, _, verdict = line.partition(" ")
        verdicts[name].add(verdict)
    return verdicts


@pytest.mark.slow
def test_pytorch_xla_series(tried):
    faults = {
        "test_broadcast_overwrites_nan": "Greatest absolute difference: nan",
        "test_reduce_in_subgroup": "both pinned and unpinned",
        "test_gather_in_subgroup": "are not equal|IndexError|must run the same program",
        "test_all_to_all_in_subgroup": "split_count",
        "test_scatter_64_bit_and_0d": "Value out of range|must run the same program",
        "test_scatter_in_subgroup": "are not equal|'shape' do not match|must run the same program",
        "test_barrier_waits": "left the barrier before",
        "test_object_collectives": "Expected XLA tensor",
    }
    check_series(tried, "pytorch-xla", faults)


@pytest.mark.slow
@pytest.mark.tpu_compiler
def test_pytorch_xla_series_compiles_for_a_tpu(tried):
    folder, *_ = tried("pytorch-xla")
    saved = [*folder.glob("before/hlo/test_scatter_64*"), *folder.glob("after/hlo/*")]
    verdicts = tpu_verdicts(*saved)
    assert any("X64" in verdict for verdict in verdicts.pop("before/test_scatter_64_bit_and_0d"))
    for verdict in verdicts.pop("after/test_all_to_all_in_subgroup"):  # PR.md names this limit.
        assert verdict == "accepted" or verdict.startswith("a subgroup would wait for all chips")
    assert len(verdicts) == 7 and set().union(*verdicts.values()) == {"accepted"}, verdicts


@pytest.mark.slow
def test_accelerate_series(tried):
    faults = {
        "test_gather_object": "NotImplementedError",
        "test_broadcast_object_list": "UnpicklingError",
        "test_broadcast": "are not equal",
        "test_gather_for_metrics_drops_padding": r"gathered \d+ of 35 samples",
        "test_second_pass_leaves_first_running": r"ended after \d+ of 60 steps",
        "test_accumulation_syncs_on_last_batch": "synced at steps",
    }
    check_series(tried, "accelerate", faults)


@pytest.mark.slow
@pytest.mark.tpu_compiler
def test_accelerate_series_compiles_for_a_tpu(tried):
    folder, *_ = tried("accelerate")
    verdicts = tpu_verdicts(*folder.glob("after/hlo/*"))
    assert {"after/test_gather_object", "after/test_broadcast"} <= verdicts.keys()
    assert set().union(*verdicts.values()) == {"accepted"}, verdicts


@pytest.mark.parametrize(("series", "columns"), [("pytorch-xla", 80), ("accelerate", 119)])
def test_series_is_ready_to_send(built, series, columns):
    description = (built / series / "PR.md").read_text()
    assert "Nothing was run on a TPU" in description and "TorchTPU" in description
    assert importlib.metadata.version(PACKAGES[series].name) in description
    for patch in (built / series).glob("*.patch"):
        added = re.findall(r"^\+(?!\+\+|from )(.*)", patch.read_text(), re.MULTILINE)
        assert 0 < len(added) < 150
        assert [line for line in added if len(line) > columns or "torch_xla_ext" in line] == []


@pytest.mark.parametrize("series", PACKAGES)
def test_no_upstream_code_is_committed(built, series):
    def long_lines(paths):
        lines = {line.strip() for path in paths for line in path.read_text().splitlines()}
        return {line for line in lines if len(line) > 40 and not re.match("import |from ", line)}

    package = PACKAGES[series]
    patches = "".join(path.read_text() for path in (built / series).glob("*.patch"))
    changed = re.findall(rf"^--- a/{package}/(.*)", patches, re.MULTILINE)
    theirs = long_lines(installed(package.name) / name for name in changed)
    ours = long_lines((ROOT / "upstream" / series).glob("*.py"))
    assert theirs and ours and not theirs & ours


def test_build_names_what_it_cannot_find(tmp_path):
    copy = shutil.copytree(ROOT / "upstream", tmp_path / "upstream")
    (copy / "pytorch-xla/0_stale.py").write_text(
        '"""Subject"""\n'
        "# -- file torch_xla/distributed/xla_backend.py\n"
        "# -- replace ProcessGroupXla.renamed\n"
    )
    error = python(copy / "build.py", tmp_path / "out", code=1).stderr
    assert "`renamed` of `ProcessGroupXla.renamed`, but found 0" in error
    assert "torch_xla==2.9.0" in error and not (tmp_path / "out").exists()
