"""Makes pytest's process the warm parent from which ranks fork. It never starts a runtime."""

import os
import shutil
import tempfile

os.environ.update(
    PJRT_DEVICE="MULTICPU",
    MULTICPU_STRICT="1",
    TPU_SKIP_MDS_QUERY="1",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
)
for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "CPU_NUM_DEVICES"):
    os.environ.pop(name, None)

import hypothesis  # noqa: E402
import jax.interpreters.mlir  # noqa: E402, F401
import pytest  # noqa: E402
import torch_xla  # noqa: E402

import torch_xla_ext.backend.lifecycle  # noqa: E402, F401
from torch_xla_ext.utils import versions  # noqa: E402

pytest.register_assert_rewrite("harness")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


NO_COMPILER = "libtpu is not installed, so the TPU compiler checked nothing"


def pytest_configure(config):
    """All ranks and xdist workers of a run share a compile cache, which starts empty."""
    if "MULTICPU_CACHE_PATH" not in os.environ:
        folder = os.environ["MULTICPU_CACHE_PATH"] = tempfile.mkdtemp(prefix="xlax-programs-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    if not versions.installed("libtpu"):
        for item in items:
            if item.get_closest_marker("tpu_compiler"):
                item.add_marker(pytest.mark.skip(NO_COMPILER))


def pytest_terminal_summary(terminalreporter):
    skipped = terminalreporter.stats.get("skipped", [])
    if count := sum("tpu_compiler" in report.keywords for report in skipped):
        terminalreporter.write_sep("!", f"{count} tests did not run: {NO_COMPILER}", red=True)


@pytest.fixture(autouse=True, scope="session")
def jobs_keep_their_files_apart_from_the_users(tmp_path_factory):
    os.environ["XLAX_RUNTIME_DIR"] = str(tmp_path_factory.mktemp("runtime"))


@pytest.fixture(autouse=True)
def parent_stays_cold():
    yield
    assert not torch_xla._XLAC._xla_runtime_is_initialized(), "use XLA tensors only inside ranks"


@pytest.fixture(autouse=True, scope="module")
def shared_ranks_end_with_their_module():
    import harness  # Only after its asserts are registered for rewriting.

    yield
    harness.end_shared_ranks()
