"""examples/evaluate.py on 2 ranks, against the same model in one plain CPU process."""

import json
import runpy

import pytest
import torch

from harness import ROOT, python, run_ranks

SCRIPT = ROOT / "examples" / "evaluate.py"
MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ASCII_LOCALE = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": 0, "PYTHONUTF8": 0}


def classify_one_by_one(lines):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).eval()
    results = []
    for text in lines:
        with torch.no_grad():
            score, label = model(**tokenizer(text, return_tensors="pt")).logits[0].softmax(0).max(0)
        results.append((text, model.config.id2label[label.item()], score.item()))
    return results


@pytest.mark.slow
def test_each_line_comes_once_and_in_order_with_the_plain_result(tmp_path):
    reviews = SCRIPT.with_name("reviews.txt").read_text().splitlines()
    # More than a batch on each rank, a repeated line, and lines that the model is unsure of.
    lines = [*reviews, reviews[0], *(f'Seat {n}: "so-so", 日本' for n in range(11))]
    file = tmp_path / "lines.txt"
    file.write_text("\n".join(lines) + "\n\n")
    (expected,) = run_ranks(lambda *_: classify_one_by_one(lines), 1, backend=None)

    done = python(SCRIPT, file, env=ASCII_LOCALE, encoding="utf-8")

    assert "19 lines, split [9, 10] over 2 ranks" in done.stderr
    assert [json.loads(line) for line in done.stdout.splitlines()] == [
        {"text": text, "label": label, "score": pytest.approx(score, abs=2e-4)}
        for text, label, score in expected
    ]
    assert {label for _, label, _ in expected} == {"POSITIVE", "NEGATIVE"}


def test_reading_the_file(tmp_path):
    def read(rank, world):
        read_lines, file = runpy.run_path(str(SCRIPT))["read_lines"], tmp_path / "lines.txt"
        with pytest.raises(SystemExit, match=r"Cannot read .*lines.txt: No such file"):
            read_lines(file)
        for encoding in ("utf-8", "utf-8-sig"):
            file.write_bytes("café\r\n \r\nlast".encode(encoding))
            assert read_lines(file) == ["café", "last"]
        for encoding, byte in [("latin-1", 3), ("utf-16", 0)]:
            file.write_bytes("café".encode(encoding))
            with pytest.raises(SystemExit, match=f"byte {byte} is not; save it as UTF-8"):
                read_lines(file)

    run_ranks(read, 1, backend=None)
