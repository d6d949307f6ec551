"""lm-eval on 2 ranks gives the scores of one CPU process. The model and the tasks are local."""

import json
import os
import random
import sys
from pathlib import Path

import pytest
import torch
import transformers

from accelerate_helpers import patch, start
from finetuning_helpers import WORDS, llama, tokenizer
from harness import ROOT, compiles, python, run, run_ranks

LM_EVAL = Path(sys.prefix, "for-tests", "lm_eval")  # `make test` installs it.


def sentence(draw, longest):
    return " ".join(draw.choices(WORDS[3:], k=draw.randint(1, longest)))


def saved(folder, make=lambda: llama(max_position_embeddings=24)):
    def save(rank, world):
        make().save_pretrained(folder / "model")
        tokenizer().save_pretrained(folder / "model")

    run_ranks(save, 1, backend=None)
    return str(folder / "model")


def t5():
    torch.manual_seed(0)
    sizes = {"vocab_size": 16, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


def scores(harness):
    from lm_eval.api.instance import Instance

    draw = random.Random(0)
    pairs = [(sentence(draw, 30), " " + sentence(draw, 4)) for _ in range(24)]
    pairs += [("a b", " c"), ("a b", " d")]  # These share one row of logits.
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    return [float(x) for answer in harness.loglikelihood(requests) for x in answer]


@pytest.mark.parametrize(
    ("kind", "batch_size"),
    [
        ("causal", 5),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [("causal", "auto"), ("seq2seq", 5)]),
    ],
)
def test_requests_of_many_lengths_need_few_programs(tmp_path, kind, batch_size):
    folder = saved(tmp_path, t5) if kind == "seq2seq" else saved(tmp_path)

    def check(rank, world):
        sys.path.insert(0, str(LM_EVAL))
        patch()
        from lm_eval.models.huggingface import HFLM

        options = {"batch_size": batch_size, "max_batch_size": 5}
        harness = HFLM(folder, device="cuda:0", **options)  # Its command line's default.
        on_cpu = HFLM(folder, device="cpu", **options)
        assert (harness.model.device.type, on_cpu.model.device.type) == ("xla", "cpu")
        assert scores(harness) == pytest.approx(scores(on_cpu), abs=1e-4)
        assert compiles() <= 8

    run_ranks(check, 1, backend=None)


@pytest.mark.slow
def test_generated_answers_need_few_programs(tmp_path):
    folder = saved(tmp_path)

    def check(rank, world):
        sys.path.insert(0, str(LM_EVAL))
        patch()
        from lm_eval.api.instance import Instance
        from lm_eval.models.huggingface import HFLM

        draw, options = random.Random(0), {"until": ["c"], "max_gen_toks": 6}
        requests = [
            Instance("generate_until", {}, (sentence(draw, 18), options), 0) for _ in range(16)
        ]
        answers = HFLM(folder, batch_size=2).generate_until(requests)
        assert answers == HFLM(folder, batch_size=2, device="cpu").generate_until(requests)
        assert compiles() <= 8

    run_ranks(check, 1, backend=None)


def test_ranks_follow_the_launcher_and_not_the_ordinals(tmp_path):
    folder = saved(tmp_path)

    def check(rank, world):
        sys.path.insert(0, str(LM_EVAL))
        start()
        from lm_eval.models.huggingface import HFLM

        harness = HFLM(folder)
        assert (harness.rank, harness.world_size) == (rank, 2)
        assert harness.all_gather(torch.tensor(rank).to(harness.device)).tolist() == [0, 1]
        return harness.gather_object({"rank": rank})

    assert run_ranks(check, backend=None) == [[{"rank": 0}, {"rank": 1}], None]


TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
    },
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_target": "text"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["c"], "max_gen_toks": 4},
    },
}


@pytest.mark.slow
def test_its_command_line(tmp_path):
    draw = random.Random(1)
    rows = [
        {"text": sentence(draw, 30), "choices": [sentence(draw, 3) for _ in range(3)], "answer": 1}
        for _ in range(11)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    data = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": "rows.jsonl"}}}
    for name, task in TASKS.items():
        whole = {"task": name, "test_split": "test", "doc_to_text": "text", **data, **task}
        (tmp_path / f"{name}.yaml").write_text(json.dumps(whole))
    command = [
        "-m", "lm_eval", "--model_args", f"pretrained={saved(tmp_path)}", "--include_path", ".",
        "--tasks", ",".join(TASKS), "--batch_size", 3, "--log_samples", "--output_path",
    ]  # fmt: skip
    paths = os.pathsep.join([str(LM_EVAL), os.environ.get("PYTHONPATH", str(ROOT))])
    env = {"PYTHONPATH": paths, "HF_HOME": tmp_path / "home", "HF_HUB_OFFLINE": 1}
    python(*command, "cpu", "--device", "cpu", cwd=tmp_path, env={**env, "USE_TORCH_XLA": 0})
    xlax = Path(sys.executable).with_name("xlax")
    log = run(xlax, "run", "-n", 2, *command, "xla", cwd=tmp_path, env=env).stderr
    assert all(f"Building contexts for choose on rank {rank}" in log for rank in range(2))

    def report(name):
        (path,) = tmp_path.glob(f"{name}/*/results*.json")
        found = json.loads(path.read_text())["results"]
        (path,) = tmp_path.glob(f"{name}/*/samples_write*")
        for sample in map(json.loads, path.read_text().splitlines()):
            found["write"][sample["doc_id"]] = sample["filtered_resps"][0]
        return {(task, key): x for task, values in found.items() for key, x in values.items()}

    expected = report("cpu")
    close = {k: pytest.approx(x, rel=1e-4) for k, x in expected.items() if isinstance(x, float)}
    assert report("xla") == expected | close
