"""A tiny language model for Trainer on 2 ranks, and a plain loop on the CPU to compare it with."""

import os

import tokenizers
import torch
import torch_xla.debug.metrics as met
import transformers

from accelerate_helpers import patch
from harness import compiles, executions, shared_dir

# test_accelerate_launch.py runs these tests again with an earlier release first on the path.
assert transformers.__version__ == os.environ.get("EXPECTED_TRANSFORMERS", "5.27.1")

TOKENS = torch.randint(3, 16, (8, 6), generator=torch.Generator().manual_seed(2))
# Nothing predicts the first token, yet transformers 4 counts its label when it averages the loss.
ROWS = [{"input_ids": row, "labels": row.masked_fill(torch.arange(6) == 0, -100)} for row in TOKENS]
WORDS = ["<pad>", "<s>", "</s>", *"abcdefghijklm"]


def tokenizer():
    vocabulary = {word: number for number, word in enumerate(WORDS)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<pad>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>"
    )


def texts(tokens):
    return ["".join(f" {WORDS[number]}" for number in row) for row in tokens.tolist()]


def llama(seed=0, **options):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, pad_token_id=0, tie_word_embeddings=True, use_cache=False,
        initializer_range=0.2, **options,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def arguments(kind=transformers.TrainingArguments, **changes):
    """Each step takes all 8 rows: 2 ranks, 2 rows in a batch, 2 batches."""
    patch()
    usual = {
        "per_device_train_batch_size": 2, "per_device_eval_batch_size": 2,
        "gradient_accumulation_steps": 2, "max_steps": 4, "save_strategy": "no",
        "learning_rate": 0.02, "adam_epsilon": 1e-3, "lr_scheduler_type": "constant",
        "disable_tqdm": True, "report_to": [],
    }  # fmt: skip
    return kind(str(shared_dir() / "out"), **{**usual, **changes})


def language_loss(model, tokens=TOKENS):
    return model(input_ids=tokens, labels=tokens).loss


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.02, eps=1e-3, weight_decay=0)


def trained_alone(model, steps, loss=language_loss, optimizer=None):
    """What those arguments come to in one process."""
    optimizer = optimizer or adamw(model)
    for _ in range(steps):
        loss(model).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    return model


def same_weights(actual, expected, tolerance=1e-4):
    actual, expected = (getattr(x, "state_dict", lambda x=x: x)() for x in (actual, expected))
    torch.testing.assert_close(
        dict(actual), dict(expected), rtol=tolerance, atol=tolerance, check_device=False
    )


class Costs(transformers.TrainerCallback):
    """What the last step compiled and executed."""

    def __init__(self):
        self.marks = []

    def on_step_end(self, *args, **kwargs):
        reads = [
            met.counter_value(name) or 0 for name in ("aten::_local_scalar_dense", "aten::nonzero")
        ]
        self.marks.append((compiles(), executions(), sum(reads)))

    @property
    def compiles(self):
        return self.marks[-1][0] - self.marks[-2][0]

    @property
    def executions_beyond_reads(self):
        """Each `.item()`, `bool()` or boolean index needs one execution, on any XLA backend."""
        _, executed, read = (now - then for then, now in zip(*self.marks[-2:], strict=True))
        return executed - read
