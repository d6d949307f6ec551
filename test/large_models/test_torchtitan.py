"""torchtitan, as it comes from PyPI, trains its debug Llama under `xlax run`."""

import json
import os
import random
import re
import sys
from pathlib import Path

import pytest
import tokenizers

from harness import free_port, python

pytestmark = pytest.mark.slow

FOR_TESTS = Path(sys.prefix, "for-tests")
STEPS = 4


def write_inputs(folder):
    """A tokenizer, and for each rank count a folder of documents, of which each fills one sample.

    torchtitan gives each data-parallel rank one run of the file. So the documents are ordered such
    that both rank counts see the same four in each step.
    """
    words = ["<s>", "</s>", *(f"w{i}" for i in range(50))]
    model = tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "w0")
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    draw = random.Random(0)
    texts = [" ".join(draw.choices(words[2:], k=15)) for _ in range(4 * STEPS)]
    lines = [json.dumps({"text": text}) for text in texts]
    halves = [line for half in (0, 1) for i, line in enumerate(lines) if i % 4 // 2 == half]
    for ranks, ordered in [(1, lines), (4, halves)]:
        (folder / f"data{ranks}").mkdir()
        (folder / f"data{ranks}/train.json").write_text("\n".join(ordered))


def titan(folder, ranks, *flags):
    """The loss and the gradient norm of each step."""
    paths = [FOR_TESTS / "torchtitan", FOR_TESTS / "torchdata", os.environ.get("PYTHONPATH")]
    env = {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, paths))),
        "HF_HOME": folder / "cache",
        "HF_HUB_OFFLINE": 1,
    }
    done = python(
        *("-m", "torch_xla_ext.cli", "run", "--nproc-per-node", ranks),
        *("--master-port", free_port(), "-m", "torchtitan.train"),
        *("--model.name=llama3", "--model.flavor=debugmodel", f"--model.hf-assets-path={folder}"),
        *("--training.dataset=c4_test", f"--training.dataset-path={folder}/data{ranks}"),
        *("--training.seq-len=16", f"--training.steps={STEPS}", "--training.seed=0"),
        "--training.mixed-precision-param=float32",
        *("--lr-scheduler.warmup-steps=1", "--metrics.log-freq=1"),
        *("--comm.init-timeout-seconds=1200", "--comm.train-timeout-seconds=1200"),
        *("--metrics.disable-color-printing", "--checkpoint.enable", *flags),
        env=env,
        cwd=folder,
        deadline=1200,
    )
    found = re.findall(r"step: +(\d+) +loss: +(\S+) +grad_norm: +(\S+)", done.stdout + done.stderr)
    by_step = {int(step): (float(loss), float(norm)) for step, loss, norm in found}
    return [figure for step in sorted(by_step) for figure in by_step[step]]


def test_fsdp_with_tensor_parallel_has_the_losses_of_one_rank(tmp_path):
    assert (FOR_TESTS / "torchtitan").exists(), "run this with `make test-slow`"
    write_inputs(tmp_path)
    titan(tmp_path, 1, "--job.dump-folder=seed", "--checkpoint.create-seed-checkpoint")
    start = f"--checkpoint.initial-load-path={tmp_path}/seed/checkpoint/step-0"
    four = titan(
        tmp_path,
        4,
        *(start, "--job.dump-folder=four", "--training.local-batch-size=2"),
        "--parallelism.tensor-parallel-degree=2",
    )
    one = titan(tmp_path, 1, start, "--job.dump-folder=one", "--training.local-batch-size=4")
    print(one, four)
    assert len(one) == 2 * STEPS and one[-2] < one[0]
    assert four == pytest.approx(one, abs=2e-3)
