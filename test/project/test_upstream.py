"""The patch series in upstream/, applied to copies of the installed packages."""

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
    os.environ["XLA_FLAGS"] = f"--xla_dump_hlo_as_text --xla_dump_to=hlo/{os.getpid()}"

os.register_at_fork(after_in_child=dump_programs)
for suite in unittest.defaultTestLoader.loadTestsFromModule(module):
    for test in suite:
        result = test.run()
        verdict = "skipped" if result.skipped else "passed" if result.wasSuccessful() else "failed"
        print(*(text for _, text in result.errors + result.failures), file=sys.stderr)
        print("@@", test.id().rpartition(".")[2], verdict, file=sys.stderr, flush=True)
"""

# Prints the TPU compiler's verdict on each HLO file, for a 2x2 v5e slice. It needs no TPU.
COMPILE_FOR_TPU = """
import pathlib, sys
import libtpu, numpy
from jaxlib import _jax, xla_client

xla_client.load_pjrt_plugin_dynamically("tpu", libtpu.get_library_path())
xla_client.initialize_pjrt_plugin("tpu")
chips = xla_client.make_tfrt_tpu_c_api_device_topology("v5e:2x2")._make_compile_only_devices()
options = _jax.CompileOptions()
options.num_replicas = len(chips)
options.device_assignment = _jax.DeviceAssignment.create(numpy.array([[c.id] for c in chips]))
for path in sys.argv[1:]:
    module = _jax.hlo_module_from_text(pathlib.Path(path).read_text())
    program = _jax.mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto())
    try:
        chips[0].client.compile(program, xla_client.DeviceList(tuple(chips)), options)
        print("accepted")
    except _jax.XlaRuntimeError as error:
        print("refused:", *str(error).split())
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


def check_series(built, series, folder, ranks, faults):
    """Each test fails before the series, with the message in `faults`, and passes after it."""
    before = run_tests(series, checkout(built, series, folder / "before", fixed=False), ranks)
    after = run_tests(series, checkout(built, series, folder / "after", fixed=True), ranks)
    assert before.keys() == after.keys() == faults.keys()
    for name, fault in faults.items():
        verdict, output = before[name]
        assert verdict == "failed" and re.search(fault, output), f"{name}:\n{output}"
        verdict, output = after[name]
        assert verdict == "passed", f"{name}:\n{output}"


def programs(folder, pattern):
    """One file for each distinct program that the ranks compiled and that matches `pattern`."""
    texts = {path.read_text(): path for path in folder.glob("hlo/*/*before_optimizations.txt")}
    return [path for text, path in texts.items() if re.search(pattern, text)]


def test_pytorch_xla_series(built, tmp_path):
    faults = {
        "test_broadcast_overwrites_nan": "Greatest absolute difference: nan",
        "test_reduce_in_subgroup": "are not equal",
        "test_gather_in_subgroup": "are not equal|IndexError",
        "test_all_to_all_in_subgroup": "split_count",
        "test_scatter_64_bit_and_0d": "Value out of range",
        "test_scatter_in_subgroup": "are not equal|'shape' do not match",
        "test_barrier_waits": "left the barrier before",
        "test_object_collectives": "Expected XLA tensor",
    }
    check_series(built, "pytorch-xla", tmp_path, 4, faults)

    stock = programs(tmp_path / "before", r"= [sf]64\S+ reduce-scatter\(")
    patched = programs(tmp_path / "after", r" (all-reduce|all-gather|all-to-all|reduce-scatter)\(")
    assert stock and programs(tmp_path / "after", r"s64.* all-to-all\(")
    env = {
        "TPU_SKIP_MDS_QUERY": 1,
        "TPU_ACCELERATOR_TYPE": "v5litepod-4",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": 1,
    }
    verdicts = python("-c", COMPILE_FOR_TPU, *stock, *patched, env=env).stdout.splitlines()
    assert all("X64" in verdict for verdict in verdicts[: len(stock)]), verdicts
    assert verdicts[len(stock) :] == ["accepted"] * len(patched)


def test_accelerate_series(built, tmp_path):
    faults = {
        "test_gather_object": "NotImplementedError",
        "test_broadcast_object_list": "UnpicklingError",
        "test_broadcast": "are not equal",
        "test_gather_for_metrics_drops_padding": r"gathered \d+ of 19 samples",
        "test_second_pass_leaves_first_running": r"ended after \d+ of 60 steps",
        "test_accumulation_syncs_on_last_batch": "synced at steps",
    }
    check_series(built, "accelerate", tmp_path, 2, faults)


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
