"""Classify each line of a text file as positive or negative, on all XLA devices.

    python examples/evaluate.py [FILE]

With no TPU this starts 2 ranks of MULTICPU. It prints one JSON object for each line, in order.
"""

import argparse
import json
import os
import sys
from pathlib import Path

if not any(Path("/dev").glob("accel*")) and not any(Path("/dev/vfio").glob("[0-9]*")):
    os.environ.setdefault("PJRT_DEVICE", "MULTICPU")

import torch
import torch.distributed as dist
import torch_xla
import transformers

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
BATCH_SIZE = 8


def classify(lines: list[str], device: torch.device) -> list[dict]:
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL).to(device).eval()
    results = []
    for start in range(0, len(lines), BATCH_SIZE):
        texts = lines[start : start + BATCH_SIZE]
        # XLA compiles once for each shape, so keep to a few.
        full = texts + [""] * (BATCH_SIZE - len(texts))
        batch = tokenizer(
            full, padding=True, pad_to_multiple_of=64, truncation=True, return_tensors="pt"
        )
        with torch.no_grad():
            scores, labels = model(**batch.to(device)).logits.softmax(-1).cpu().max(-1)
        for text, label, score in zip(texts, labels.tolist(), scores.tolist(), strict=False):
            results.append(
                {"text": text, "label": model.config.id2label[label], "score": round(score, 4)}
            )
    return results


def evaluate(_index: int, lines: list[str]) -> None:
    dist.init_process_group("xlax")
    rank, world = dist.get_rank(), dist.get_world_size()

    # Shares may differ in length: objects need no padding.
    mine = lines[len(lines) * rank // world : len(lines) * (rank + 1) // world]
    shares = [None] * world
    dist.all_gather_object(shares, classify(mine, torch_xla.device()))

    if rank == 0:
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale.
        for share in shares:
            for result in share:
                print(json.dumps(result, ensure_ascii=False), flush=True)
        print(
            f"{len(lines)} lines, split {[len(s) for s in shares]} over {world} ranks",
            file=sys.stderr,
        )
    dist.destroy_process_group()


def read_lines(path: Path) -> list[str]:
    """The lines that are not blank."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        sys.exit(f"Cannot read {path}: {error.strerror}.")
    except UnicodeDecodeError as error:
        sys.exit(f"Expected UTF-8 text in {path}, but byte {error.start} is not; save it as UTF-8.")
    return [line for line in text.split("\n") if line.strip()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "file", nargs="?", type=Path, default=Path(__file__).with_name("reviews.txt")
    )
    torch_xla.launch(evaluate, args=(read_lines(parser.parse_args().file),))
