"""examples/finetune.py, against an uninterrupted run and against its own model on the CPU."""

import json
import runpy

import pytest
import torch

from harness import ROOT, python, run_ranks

SCRIPT = ROOT / "examples" / "finetune.py"


def metrics_on_the_cpu(folder):
    import transformers

    examples = runpy.run_path(str(SCRIPT))["read_examples"](SCRIPT.with_name("messages.tsv"))[::4]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    logits = torch.cat([model(**tokenizer(x, return_tensors="pt")).logits for _, x in examples])
    names = list(model.config.id2label.values())
    labels = torch.tensor([names.index(label) for label, _ in examples])
    return {
        "texts": len(examples),
        "correct": int((logits.argmax(-1) == labels).sum()),
        "cross_entropy": torch.nn.functional.cross_entropy(logits, labels).item(),
    }


@pytest.mark.slow
def test_the_resumed_run_reports_exact_metrics(tmp_path):
    *notes, last = python(SCRIPT, "--out", tmp_path / "out", deadline=900).stdout.splitlines()
    assert notes == ["Interrupted at step 12", "Resuming from checkpoint-10 on 2 ranks"]
    assert python(SCRIPT, "--interrupt-at", 0, deadline=900).stdout.splitlines() == [last]
    (expected,) = run_ranks(lambda *_: metrics_on_the_cpu(tmp_path / "out"), 1, backend=None)
    assert json.loads(last) == pytest.approx({"steps": 21, **expected}, abs=1e-4)
    assert expected["texts"] == 19 and expected["correct"] >= 16


def test_reading_the_file(tmp_path):
    def read(rank, world):
        read_examples, file = runpy.run_path(str(SCRIPT))["read_examples"], tmp_path / "data.tsv"
        with pytest.raises(SystemExit, match=r"Cannot read .*data.tsv"):
            read_examples(file)
        file.write_bytes("# note\r\na\tcafé\r\n\r\nb\tx\ty".encode("utf-8-sig"))
        assert read_examples(file) == [("a", "café"), ("b", "x\ty")]
        for text, words in {"a\tx\nb y": r"data.tsv:2, got 'b y'", "a\tx": "two labels"}.items():
            file.write_text(text)
            with pytest.raises(SystemExit, match=words):
                read_examples(file)

    run_ranks(read, 1, backend=None)
