"""Translate sentences into German with T5 on all XLA devices, and gather the strings.

    xlax run -n 2 examples/generate.py [SENTENCE ...]

It prints one JSON object for each sentence, in order. The first import is all that an accelerate
script needs, and `xlax run` even supplies that.
"""

import torch_xla_ext.accelerate  # noqa: F401

# isort: split
import argparse
import json
import sys

import transformers
from accelerate import Accelerator
from accelerate.utils import gather_object

MODEL = "google-t5/t5-small"
BATCH_SIZE = 2
SENTENCES = [
    "The house is wonderful.",
    "Where is the train station?",
    "My brother reads a book every week.",
    "It will rain tomorrow.",
    "Thank you for your help.",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES, metavar="SENTENCE")
    sentences = parser.parse_args().sentences

    accelerator = Accelerator()
    transformers.logging.disable_progress_bar()
    with accelerator.local_main_process_first():
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL).to(accelerator.device)

    translations = []
    with accelerator.split_between_processes(sentences) as share:
        prompts = [f"translate English to German: {sentence}" for sentence in share]
    for start in range(0, len(prompts), BATCH_SIZE):
        batch = tokenizer(prompts[start : start + BATCH_SIZE], padding=True, return_tensors="pt")
        tokens = model.generate(**batch.to(model.device), max_new_tokens=48)
        translations += tokenizer.batch_decode(tokens.cpu(), skip_special_tokens=True)
    translations = gather_object(translations)

    if accelerator.is_main_process:
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale.
        for sentence, translation in zip(sentences, translations, strict=True):
            print(json.dumps({"en": sentence, "de": translation}, ensure_ascii=False))
    accelerator.end_training()


if __name__ == "__main__":
    main()
