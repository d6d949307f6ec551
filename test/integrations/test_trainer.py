"""transformers' Trainer on 2 ranks, against one CPU process with twice the batch size."""

import importlib
import json
import os
import sys
import time

import pytest
import torch
import torch_xla.core.xla_model as xm
import transformers
from transformers import Trainer, TrainingArguments

from torch_xla_ext import CollectiveError

from harness import ROOT, on_ranks, on_shared_ranks, own_output, python, run, run_ranks, shared_dir

TOKENS = torch.randint(1, 30, (24, 6), generator=torch.Generator().manual_seed(0))
ROWS = [{"input_ids": row, "labels": row.sum() % 3} for row in TOKENS]
TEXTS = [{"input_ids": row, "labels": row} for row in TOKENS]
# The last step has 2 rows, so rank 1's whole batch is padding.
EVAL_ROWS = ROWS[:10]
OPTIONS = {
    "default": {},
    "objects": {"eval_use_gather_object": True},
    "batched": {"batch_eval_metrics": True},
    "both": {"eval_use_gather_object": True, "batch_eval_metrics": True},
}


def classifier(seed=0):
    torch.manual_seed(seed)
    config = transformers.DistilBertConfig(
        vocab_size=30, dim=8, hidden_dim=8, n_layers=1, n_heads=2, num_labels=3,
        dropout=0, attention_dropout=0, seq_classif_dropout=0, initializer_range=0.5,
    )  # fmt: skip
    model = transformers.DistilBertForSequenceClassification(config)
    # It ignores `num_items_in_batch`. Unless told so, Trainer doubles its loss, under Gloo too.
    model.accepts_loss_kwargs = False
    return model


def language_model(seed=0):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=30, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0,
        resid_pdrop=0, embd_pdrop=0, attn_pdrop=0, use_cache=False,
    )  # fmt: skip
    return transformers.GPT2LMHeadModel(config)


class Metrics:
    """Sums over batches, so it serves with and without `batch_eval_metrics`."""

    def __init__(self):
        self.parts = []

    def __call__(self, prediction, compute_result=True):
        pair = prediction.predictions, prediction.label_ids
        self.parts.append([torch.as_tensor(part).cpu() for part in pair])
        if not compute_result:
            return None
        (logits, labels), self.parts = map(torch.cat, zip(*self.parts, strict=True)), []
        return {
            "rows": len(labels),
            "accuracy": (logits.argmax(-1) == labels).float().mean().item(),
            "by_position": (logits[:, 0] * torch.arange(len(labels))).mean().item(),
        }


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(EVAL_ROWS)


def arguments(folder, world, **options):
    sizes = {"per_device_train_batch_size": 4 // world, "per_device_eval_batch_size": 4 // world}
    return TrainingArguments(folder, disable_tqdm=True, **sizes, **options)


def figures(metrics):
    timings = ("runtime", "second", "time", "epoch", "flos")
    return {name: value for name, value in metrics.items() if not name.endswith(timings)}


def evaluations(folder, rank, world):
    results = {}
    for name, options in OPTIONS.items():
        trainer = Trainer(
            classifier(), arguments(folder, world, **options), compute_metrics=Metrics()
        )
        evaluated, predicted = trainer.evaluate(EVAL_ROWS), trainer.predict(ROWS[:11])
        del predicted.metrics["test_loss"]  # On any device, it includes the padding row.
        results[name] = {
            **figures(evaluated),
            **figures(predicted.metrics),
            "logits": predicted.predictions.tolist(),
            "labels": predicted.label_ids.tolist(),
        }
    trainer = Trainer(classifier(), arguments(folder, world), compute_metrics=Metrics())
    results["stream"] = figures(trainer.evaluate(Stream()))
    del results["stream"]["eval_loss"]
    return results


def training(folder, rank, world, build=classifier, rows=ROWS, resume=None, **options):
    options = {"num_train_epochs": 2, "learning_rate": 1e-2, "adam_epsilon": 1e-4, **options}
    # Ranks start from different weights, and must all take those of rank 0.
    trainer = Trainer(build(rank), arguments(folder, world, **options), None, rows, rows[:8])
    trainer.train(resume)
    trainer.save_model(f"{folder}/final")
    trainer.accelerator.wait_for_everyone()
    weights = {name: value.cpu() for name, value in trainer.model.state_dict().items()}
    saved = type(trainer.model).from_pretrained(f"{folder}/final").state_dict()
    torch.testing.assert_close(saved, weights, rtol=0, atol=0)
    return {
        "steps": trainer.state.global_step,
        "logged": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry],
        "eval_loss": trainer.evaluate()["eval_loss"],
        "weights": {name: value.tolist() for name, value in weights.items()},
    }


def classifier_training(folder, rank, world, resume=None):
    return training(folder, rank, world, resume=resume, save_steps=4, logging_steps=4)


def language_model_training(folder, rank, world):
    options = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    return training(
        folder, rank, world, language_model, TEXTS, gradient_accumulation_steps=4, **options
    )


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    """From a process without XLA, in which the import must change nothing."""
    folder = tmp_path_factory.mktemp("cpu")
    paths = os.pathsep.join(filter(None, [str(ROOT / "test"), os.environ.get("PYTHONPATH")]))
    python(__file__, folder, env={"USE_TORCH_XLA": "0", "PYTHONPATH": paths})
    return json.loads((folder / "results.json").read_text())


def on_xla(function):
    def main(rank, world):
        importlib.import_module("torch_xla_ext.accelerate")
        result = function(str(shared_dir() / "out"), rank, world)
        assert "parallel_mode" not in own_output()
        return result

    return run_ranks(main, backend=None, by_ordinal=True)


def close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_evaluation_and_prediction_equal_one_cpu_process(on_cpu):
    expected = on_cpu["evaluations"]
    assert expected["default"]["eval_rows"] == 10 and expected["default"]["test_rows"] == 11
    for results in on_xla(evaluations):
        close(results, expected)


def test_training_saving_and_resuming_equal_one_cpu_process(on_cpu):
    def train_and_resume(folder, rank, world):
        whole = classifier_training(folder, rank, world)
        return whole, classifier_training(f"{folder}2", rank, world, f"{folder}/checkpoint-8")

    assert on_cpu["classifier"]["steps"] == 12 and len(on_cpu["classifier"]["logged"]) == 3
    for whole, resumed in on_xla(train_and_resume):
        close(whole, on_cpu["classifier"])
        close(resumed, on_cpu["classifier"])


@pytest.mark.slow
def test_tied_weights_and_a_short_last_window(on_cpu):
    assert on_cpu["language_model"]["steps"] == 4
    for result in on_xla(language_model_training):
        close(result, on_cpu["language_model"])


def patched_arguments(world, **options):
    importlib.import_module("torch_xla_ext.accelerate")
    return arguments(shared_dir() / "out", world, **options)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_main_process_first_holds_the_others_back(rank, world):
    settings = patched_arguments(world)
    with settings.main_process_first():
        assert (shared_dir() / "first").exists() == (settings.local_process_index == 1)
        time.sleep(0.2)
        (shared_dir() / "first").touch()


@on_shared_ranks(backend=None, by_ordinal=True)
def test_trainer_moves_tied_parameters_in_place(rank, world):
    settings = patched_arguments(world)
    model = classifier()
    model.pre_classifier.weight = model.distilbert.transformer.layer[0].ffn.lin1.weight
    before = list(model.parameters())
    Trainer(model, settings)
    assert [id(p) for p in model.parameters()] == [id(p) for p in before]
    assert all(parameter.is_xla for parameter in before)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_saving_needs_only_one_rank(rank, world):
    settings = patched_arguments(world)
    trainer = Trainer(classifier(), settings)
    if rank == 0:
        trainer.save_model()
    trainer.accelerator.wait_for_everyone()
    saved = type(trainer.model).from_pretrained(settings.output_dir).state_dict()
    torch.testing.assert_close(saved, classifier().state_dict(), rtol=0, atol=0)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_the_users_own_rendezvous_still_works(rank, world):
    Trainer(classifier(), patched_arguments(world))
    assert xm.rendezvous("own", bytes([rank])) == [b"\0", b"\1"]
    assert (xm.rendezvous("one", b"a") if rank else xm.rendezvous("one")) == [b"", b"a"]
    assert xm.mesh_reduce("sum", torch.tensor(rank + 1, device="xla"), sum) == 3


@on_ranks(backend=None, by_ordinal=True)
def test_main_process_first_has_a_deadline(rank, world):
    settings = patched_arguments(world, ddp_timeout=5)
    Trainer(classifier(), settings).accelerator.wait_for_everyone()
    if rank == 1:
        with pytest.raises(CollectiveError) as caught, settings.main_process_first():
            pass
        assert caught.value.culprits == [0]


@on_ranks(1, backend=None, by_ordinal=True)
def test_an_unknown_trainer_fails_only_in_the_method_that_differs(rank, world):
    Trainer.evaluation_loop = lambda self, batches: None
    trainer = Trainer(classifier(), patched_arguments(world))
    trainer.save_model()
    with pytest.raises(
        ImportError, match=r"supports transformers 4.57 and 5.27, .*evaluation_loop"
    ):
        trainer.evaluate(EVAL_ROWS)


@pytest.mark.slow
def test_generation_example_equals_generate_on_the_cpu():
    xlax = [sys.executable, "-m", "torch_xla_ext.cli", "run", "-n", 2]
    lines = run(*xlax, ROOT / "examples/generate.py").stdout.splitlines()
    results = list(map(json.loads, lines))
    assert len({result["en"] for result in results}) == len(results) == 5

    def translate(rank, world):
        tokenizer = transformers.AutoTokenizer.from_pretrained("google-t5/t5-small")
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
        prompts = [f"translate English to German: {result['en']}" for result in results]
        batch = tokenizer(prompts, padding=True, return_tensors="pt")
        tokens = model.generate(**batch, max_new_tokens=48, num_beams=1)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    assert [[result["de"] for result in results]] == run_ranks(
        translate, 1, backend=None, by_ordinal=True
    )


if __name__ == "__main__":
    importlib.import_module("torch_xla_ext.accelerate")
    out = sys.argv[1]
    expected = {
        "evaluations": evaluations(out, 0, 1),
        "classifier": classifier_training(f"{out}/classifier", 0, 1),
        "language_model": language_model_training(f"{out}/language_model", 0, 1),
    }
    assert TrainingArguments(out).device.type == "cpu" and not torch.distributed.is_initialized()
    with open(f"{out}/results.json", "w") as file:
        json.dump(expected, file)
