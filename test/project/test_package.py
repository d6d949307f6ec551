"""The distribution: what an install outside the checkout holds and does, and its refusals."""

import importlib.metadata
import json
import os
import re
import shutil
import sys
import zipfile

import pytest
import torch
import torch.distributed as dist

import torch_xla_ext
from torch_xla_ext.utils.versions import installed

from harness import ROOT, on_ranks, python, run

SOURCES = ["pyproject.toml", "setup.py", "CMakeLists.txt", "MANIFEST.in", "README.md", "LICENSE"]

MAIN_JOB = """
import json, sys
import torch, torch.distributed as dist, torch_xla
import torch_xla_ext.cli.tpu._libtpu

def main(index):
    dist.init_process_group("xlax")
    rank = dist.get_rank()
    share = torch.zeros(2, dtype=torch.int64, device="xla")
    parts = list(torch.arange(4).view(2, 2).to("xla"))
    dist.scatter(share, parts if rank == 1 else None, src=1)
    back = [torch.zeros_like(share) for _ in range(2)] if rank == 0 else None
    dist.gather(share * 10, back)
    ours = {n: m.__file__ for n, m in sys.modules.copy().items() if n.startswith("torch_xla_ext")}
    files = [None, None]
    dist.all_gather_object(files, ours)
    if rank == 0:
        print(json.dumps([torch.stack(back).tolist(), files]), flush=True)
    dist.destroy_process_group()

torch_xla.launch(main, start_method="fork")
"""


def pip(*arguments):
    return python("-m", "pip", *arguments, deadline=600)


def copy_sources(folder):
    """A copy without build products, so that a build neither reads nor writes the checkout."""
    for name in ("csrc", "torch_xla_ext"):
        shutil.copytree(
            ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so", "__pycache__")
        )
    for name in SOURCES:
        shutil.copy(ROOT / name, folder)
    return folder


def install_and_run_the_main_job(requirement, folder):
    site, bare = folder / "site", folder / "bare"
    pip("install", "--no-deps", "--no-compile", "--target", site, requirement)
    # The heavy dependencies are linked in. The checkout's hook and its entry points are not.
    bare.mkdir()
    for entry in importlib.metadata.distribution("torch").locate_file("").iterdir():
        if "torch_xla_ext" not in entry.name:
            (bare / entry.name).symlink_to(entry)
    env = {"PYTHONPATH": f"{site}{os.pathsep}{bare}"}
    (folder / "job.py").write_text(MAIN_JOB)
    done = python("-S", "job.py", cwd=folder, env=env)
    gathered, files = json.loads(done.stdout.splitlines()[-1])
    assert gathered == [[0, 10], [20, 30]]
    for modules in files:
        assert {"torch_xla_ext.multicpu._bridge", "torch_xla_ext.guard._native"} <= set(modules)
        assert "torch_xla_ext.cli.tpu._libtpu" in modules
        assert [file for file in modules.values() if not file.startswith(f"{site}/")] == []


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so that a file missing there fails too."""
    source = copy_sources(tmp_path_factory.mktemp("source"))
    python("-c", "import setuptools.build_meta as b; b.build_sdist('dist')", cwd=source)
    (sdist,) = source.glob("dist/*.tar.gz")
    pip("wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "-w", source, sdist)
    (built,) = source.glob("*.whl")
    return built


@pytest.mark.slow
@pytest.mark.ci
def test_the_wheel_holds_every_module_the_types_and_the_licence(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    source = wheel.parent
    expected = {str(path.relative_to(source)) for path in source.glob("torch_xla_ext/**/*.py*")}
    assert expected - names == set()
    assert "torch_xla_ext/py.typed" in names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    assert {name.split("/")[0] for name in names if "dist-info" not in name} == {"torch_xla_ext"}


@pytest.mark.slow
@pytest.mark.ci
def test_only_the_cpu_extra_needs_jax(wheel):
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    assert [need for need in distribution.requires if "jax" in need] == [
        'jax<=0.7.2,>=0.7.1; extra == "cpu"',
        'jaxlib<=0.7.2,>=0.7.1; extra == "cpu"',
    ]


@pytest.mark.slow
@pytest.mark.ci
def test_an_installed_wheel_runs_the_main_job(wheel, tmp_path):
    install_and_run_the_main_job(wheel, tmp_path)


@pytest.mark.slow
def test_an_install_from_a_git_url_runs_the_main_job(tmp_path):
    """Takes the last commit, and builds it in isolation with the declared build requirements."""
    run("git", "clone", "-q", ROOT, tmp_path / "clone")
    install_and_run_the_main_job(f"git+file://{tmp_path}/clone", tmp_path)


def pretend_installed(**versions):
    """Make this rank's package metadata report these versions. None means not installed."""
    real = importlib.metadata.version

    def version(name):
        if (found := versions[name] if name in versions else real(name)) is None:
            raise importlib.metadata.PackageNotFoundError(name)
        return found

    importlib.metadata.version = version
    installed.cache_clear()


def assert_one_sentence(error, found, fix):
    text = str(error.value)
    assert found in text and text.endswith(f"`pip install {fix}`."), text
    assert not re.search(r"\n|\. ", text), text


@pytest.mark.parametrize(
    ("ours", "version", "series"),
    [
        ("2.9.0", "2.8.1", "2.9"),
        ("2.8.0+cpu", "2.9.0", "2.8"),
        ("2.7.1", "2.7.0", "2.9"),
        ("2.9.0", "2.10.0", "2.9"),
        ("2.9.0", None, "2.9"),
    ],
)
@on_ranks(1, backend=None)
def test_an_unsupported_torch_xla_gets_one_sentence(rank, world, ours, version, series):
    pretend_installed(torch=ours, torch_xla=version)
    for use in (
        lambda: dist.init_process_group("xlax"),
        lambda: dist.init_process_group("xlax", store=dist.HashStore(), rank=0, world_size=1),
        lambda: torch_xla_ext.fused,
        lambda: torch.ones(1, device="xla"),
    ):
        with pytest.raises(ImportError) as error:
            use()
        found = f"torch_xla {version}" if version else "no torch_xla"
        assert_one_sentence(error, found, f"'torch=={series}.*' 'torch_xla=={series}.*'")


@pytest.mark.parametrize(("version", "found"), [(None, "no jaxlib"), ("0.8.0", "jaxlib 0.8.0")])
@on_ranks(1, backend=None)
def test_a_missing_extra_gets_one_sentence(rank, world, version, found):
    pretend_installed(jax=version, jaxlib=version)
    with pytest.raises(ImportError, match="`cpu` extra") as error:
        torch.ones(1, device="xla")
    assert_one_sentence(error, found, "jax==0.7.1 jaxlib==0.7.1")


@on_ranks(backend=None, env={"PJRT_DEVICE": "CPU"})
def test_the_backend_needs_no_jax_on_another_device(rank, world):
    pretend_installed(jax=None, jaxlib=None)
    for name in [name for name in sys.modules if name.split(".")[0] in ("jax", "jaxlib")]:
        sys.modules[name] = None  # Importing it now fails.
    dist.init_process_group("xlax")
    x = torch.tensor([rank + 1.0], device="xla")
    dist.all_reduce(x)
    assert x.item() == 3
