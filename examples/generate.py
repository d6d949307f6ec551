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

import torch
import torch_xla
import transformers
from accelerate import Accelerator
from torch.utils.data import DataLoader

MODEL = "google-t5/t5-small"
BATCH_SIZE = 2
MAX_NEW_TOKENS = 48
SENTENCES = [
    "The house is wonderful.",
    "Where is the train station?",
    "My brother reads a book every week.",
    "It will rain tomorrow.",
    "Thank you for your help.",
]


@torch.no_grad()
def generate(model: transformers.PreTrainedModel, batch: dict) -> torch.Tensor:
    """Greedy decoding in one shape. `model.generate` grows its tensors, so XLA would compile it
    again for every token."""
    mask, config = batch["attention_mask"], model.config
    encoded = model.get_encoder()(**batch)
    tokens = torch.full((len(mask), MAX_NEW_TOKENS + 1), config.pad_token_id)
    tokens[:, 0] = config.decoder_start_token_id
    done = torch.zeros(len(mask), dtype=torch.bool)
    for position in range(MAX_NEW_TOKENS):
        torch_xla.sync()
        logits = model(
            encoder_outputs=encoded,
            attention_mask=mask,
            decoder_input_ids=tokens.to(mask.device),
            use_cache=False,
        ).logits
        chosen = logits.argmax(-1).cpu()[:, position]
        del logits  # The next sync would compute a tensor that is still alive.
        tokens[:, position + 1] = chosen.masked_fill(done, config.pad_token_id)
        done |= chosen == config.eos_token_id
        if done.all():
            break
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sentences", nargs="*", default=SENTENCES, metavar="SENTENCE")
    sentences = parser.parse_args().sentences

    accelerator = Accelerator()
    transformers.logging.disable_progress_bar()
    with accelerator.local_main_process_first():
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    model = accelerator.prepare_model(model, evaluation_mode=True).eval()

    def collate(texts: list[str]) -> dict:
        prompts = [f"translate English to German: {text}" for text in texts]
        options = {"padding": True, "pad_to_multiple_of": 32, "truncation": True}
        return dict(tokenizer(prompts, return_tensors="pt", **options))

    translations = []
    for batch in accelerator.prepare(DataLoader(sentences, BATCH_SIZE, collate_fn=collate)):
        texts = tokenizer.batch_decode(generate(model, batch), skip_special_tokens=True)
        # This drops the repeated sentences that fill up the last step.
        translations += accelerator.gather_for_metrics(texts)

    if accelerator.is_main_process:
        sys.stdout.reconfigure(encoding="utf-8")  # JSON is UTF-8, whatever the locale.
        for sentence, translation in zip(sentences, translations, strict=True):
            print(json.dumps({"en": sentence, "de": translation}, ensure_ascii=False))
    accelerator.end_training()


if __name__ == "__main__":
    main()
