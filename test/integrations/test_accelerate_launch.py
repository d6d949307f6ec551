"""accelerate's own test scripts, its launchers, and the oldest supported releases."""

import importlib
import os
import sys
from pathlib import Path

import accelerate
import pytest
import torch
from accelerate.utils import gather_object
from torch.utils.data import DataLoader

from harness import ROOT, free_port, python, run, run_ranks, shared_dir

BIN = Path(sys.executable).parent
OLDEST = Path(sys.prefix, "for-tests", "accelerate")  # `make test` installs it.
TRANSFORMERS_4 = OLDEST.with_name("transformers")


def own_script(package, name, folder):
    path = package / "accelerate/test_utils/scripts" / f"{name}.py"
    return run(BIN / "xlax", "run", "-n", 2, path, cwd=folder, env={"PYTHONPATH": package}).stdout


SCRIPTS = {
    "test_ops": "testing sending tensors across devices",
    "test_sync": "gradient accumulation with optimizer and scheduler",
    "test_script": "Test reinstantiated state",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_accelerates_own_script(name, tmp_path):
    assert SCRIPTS[name] in own_script(Path(accelerate.__file__).parents[1], name, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCRIPTS)
def test_the_oldest_releases_own_script(name, tmp_path):
    assert SCRIPTS[name] in own_script(OLDEST, name, tmp_path)


def with_oldest(*arguments, folder=OLDEST):
    versions = {OLDEST: {"EXPECTED_ACCELERATE": "1.10.1"}}
    versions[TRANSFORMERS_4] = {"EXPECTED_TRANSFORMERS": "4.57.6"}
    env = {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", **versions[folder]}
    env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = 1  # The newer huggingface_hub registers a plugin.
    python("-m", "pytest", "-p", "no:cacheprovider", *arguments, cwd=ROOT, env=env, deadline=600)


@pytest.mark.slow
def test_the_oldest_release():
    with_oldest(
        "test/integrations/test_accelerate.py",
        "test/integrations/test_accelerate_loaders.py",
        "test/integrations/test_accelerate_accumulation.py",
    )


@pytest.mark.slow
def test_the_oldest_release_with_training_and_notebooks():
    with_oldest(
        "test/integrations/test_accelerate_training.py",
        "test/integrations/test_accelerate_checkpoints.py",
        "test/integrations/test_accelerate_tpu.py",
        "test/integrations/test_accelerate_fsdp.py",
        "test/integrations/test_trainer.py",
        "test/integrations/test_evaluation.py",
        f"{__file__}::test_notebook_launcher",
    )


@pytest.mark.slow
@pytest.mark.ci
def test_transformers_4():
    with_oldest("test/integrations/test_finetuning.py", "-k", "best_model", folder=TRANSFORMERS_4)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "finetuning",
        "trainer",
        "placement",
        "evaluation",
        "accelerate_checkpoints",
        "accelerate_tpu",
        "accelerate_fsdp",
    ],
)
def test_transformers_4_with_the_other_tests(name):
    with_oldest(f"test/integrations/test_{name}.py", folder=TRANSFORMERS_4)


JOB = """
import torch_xla_ext.accelerate
from accelerate import Accelerator
it = Accelerator()
it.print(it.num_processes, it.mixed_precision)
"""


def launched(folder, *flags, **settings):
    (folder / "job.py").write_text(JOB)
    command = [BIN / "accelerate", "launch", f"--main_process_port={free_port()}", *flags, "job.py"]
    return run(*command, cwd=folder, env={"HF_HOME": folder}, **settings)


@pytest.mark.slow
def test_accelerate_launch_does_not_run_one_process_for_two(tmp_path):
    done = launched(tmp_path, "--num_processes=2", code=1)
    assert "Run `xlax run -n N script.py`, or add --multi_gpu" in done.stderr and not done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(("count", "flags"), [(1, []), (2, ["--multi_gpu"])])
def test_accelerate_launch(tmp_path, count, flags):
    done = launched(tmp_path, f"--num_processes={count}", "--mixed_precision=bf16", *flags)
    assert done.stdout == f"{count} bf16\n"


@pytest.mark.slow
def test_accelerate_launch_tpu(tmp_path):
    (tmp_path / "job.py").write_text(
        "import torch_xla_ext.accelerate\n"
        "from accelerate import Accelerator\n"
        "from accelerate.utils import gather_object\n"
        "def main():\n"
        "    it = Accelerator()\n"
        "    it.print(gather_object([(it.process_index, it.local_process_index)]))\n"
    )
    command = [BIN / "accelerate", "launch", "--tpu", "--main_training_function=main", "job.py"]
    assert run(*command, cwd=tmp_path, env={"HF_HOME": tmp_path}).stdout == "[(0, 1), (1, 0)]\n"


def cell(folder):
    accelerator = accelerate.Accelerator()
    model, loader = accelerator.prepare(torch.nn.Linear(1, 1), DataLoader(range(5), 2))
    seen = [x for batch in loader for x in accelerator.gather_for_metrics(batch).tolist()]
    facts = seen, model.weight.device.type, gather_object([accelerator.local_process_index])
    (folder / f"cell{accelerator.process_index}").write_text(repr(facts))


# On Kaggle and Colab it starts ranks with torch_xla, and elsewhere with torchrun's agent.
@pytest.mark.parametrize("env", [{}, {"KAGGLE_KERNEL_RUN_TYPE": "test", "TPU_NAME": "local"}])
def test_notebook_launcher(env):
    def notebook(rank, world):
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
            del os.environ[name]
        importlib.import_module("torch_xla_ext.accelerate")
        accelerate.notebook_launcher(cell, (shared_dir(),), 2, use_port=str(free_port()))
        return [(shared_dir() / f"cell{index}").read_text() for index in range(2)]

    expected = repr(([0, 1, 2, 3, 4], "xla", [1, 0]))
    assert run_ranks(notebook, 1, backend=None, env=env) == [[expected] * 2]


def test_without_accelerate():
    def check(rank, world):
        def find_spec(name, *_):
            if name == "accelerate":
                raise ModuleNotFoundError(name=name)

        for name in [name for name in sys.modules if name.split(".")[0] == "accelerate"]:
            del sys.modules[name]
        sys.meta_path.insert(0, type("Hide", (), {"find_spec": staticmethod(find_spec)}))
        with pytest.raises(ImportError, match="pip install accelerate"):
            importlib.import_module("torch_xla_ext.accelerate")

    run_ranks(check, 1, backend=None)
