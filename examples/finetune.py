"""Fine-tune a text classifier with Trainer on all XLA devices, through an interruption.

    python examples/finetune.py [FILE] [--out FOLDER] [--interrupt-at STEP]

With no TPU this starts 2 ranks of MULTICPU. They are stopped in the middle of an epoch, and new
ones resume from the last checkpoint. The last line of the output holds the metrics on every fourth
text, which is kept out of training. They are the same with `--interrupt-at 0`, which never stops.
"""

import argparse
import json
import os
import sys
import tempfile
from pathlib import Path

if not any(Path("/dev").glob("accel*")) and not any(Path("/dev/vfio").glob("[0-9]*")):
    os.environ.setdefault("PJRT_DEVICE", "MULTICPU")

import torch
import torch_xla
import transformers
from transformers.trainer_utils import get_last_checkpoint

import torch_xla_ext.accelerate  # noqa: F401

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
TOKENS = 32  # XLA compiles once for each shape, so every text is padded or cut to this length.

Example = tuple[str, str]  # A label and a text.


class Interrupted(Exception):
    """Stands in for a preemption: the steps since the last checkpoint are lost."""


class Interrupt(transformers.TrainerCallback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args, state, control, **kwargs) -> None:
        if state.global_step == self.step:
            raise Interrupted


def compute_metrics(prediction: transformers.EvalPrediction) -> dict[str, float]:
    """Each text counts once here. Trainer's own `eval_loss` includes the last batch's filling."""
    logits, labels = torch.tensor(prediction.predictions), torch.tensor(prediction.label_ids)
    return {
        "texts": len(labels),
        "correct": int((logits.argmax(-1) == labels).sum()),
        "cross_entropy": torch.nn.functional.cross_entropy(logits, labels).item(),
    }


def finetune(_index: int, examples: list[Example], out: str, interrupt_at: int) -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    arguments = transformers.TrainingArguments(
        out,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        num_train_epochs=3,
        learning_rate=2e-4,
        save_steps=5,
        save_total_limit=1,
        dataloader_pin_memory=False,
        disable_tqdm=True,
        report_to=[],
    )
    names = sorted({label for label, _ in examples})
    transformers.set_seed(arguments.seed)  # For the weights of the new classifier layer.
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MODEL, id2label=dict(enumerate(names))
    )
    model.accepts_loss_kwargs = False  # Its loss is the mean of one rank's batch.
    rows = [
        {
            **tokenizer(text, padding="max_length", truncation=True, max_length=TOKENS),
            "labels": names.index(label),
        }
        for label, text in examples
    ]
    trainer = transformers.Trainer(
        model,
        arguments,
        train_dataset=[row for number, row in enumerate(rows) if number % 4],
        eval_dataset=rows[::4],
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        callbacks=[Interrupt(interrupt_at)],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    say = trainer.accelerator.print

    if checkpoint := get_last_checkpoint(out):
        say(f"Resuming from {Path(checkpoint).name} on {arguments.world_size} ranks")
    try:
        trainer.train(checkpoint)
    except Interrupted:
        say(f"Interrupted at step {interrupt_at}")
    else:
        trainer.save_model()
        metrics = trainer.evaluate()
        shown = {name: metrics[f"eval_{name}"] for name in ("texts", "correct", "cross_entropy")}
        say(json.dumps({"steps": trainer.state.global_step, **shown}))
    trainer.accelerator.wait_for_everyone()


def read_examples(path: Path) -> list[Example]:
    try:
        lines = path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        sys.exit(f"Cannot read {path} as UTF-8 text: {error}.")
    examples = []
    for number, line in enumerate(lines, 1):
        if line.strip() and not line.startswith("#"):
            label, _, text = line.partition("\t")
            if not (label.strip() and text.strip()):
                sys.exit(f"Expected a label, a tab and a text at {path}:{number}, got {line!r}.")
            examples.append((label.strip(), text.strip()))
    if len({label for label, _ in examples}) < 2:
        sys.exit(f"Expected texts with at least two labels in {path}.")
    return examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        default=Path(__file__).with_name("messages.tsv"),
        help="lines of a label, a tab and a text",
    )
    parser.add_argument("--out", type=Path, help="a new folder in which to keep the model")
    parser.add_argument("--interrupt-at", type=int, default=12, metavar="STEP")
    options = parser.parse_args()
    examples = read_examples(options.file)
    if options.out and options.out.exists():
        sys.exit(f"Expected a new folder for --out, but {options.out} exists.")
    with tempfile.TemporaryDirectory() as scratch:
        out = options.out or Path(scratch)
        out.mkdir(parents=True, exist_ok=True)
        torch_xla.launch(finetune, args=(examples, str(out), options.interrupt_at))
        if not (out / "model.safetensors").exists():
            torch_xla.launch(finetune, args=(examples, str(out), 0))


if __name__ == "__main__":
    main()
