"""Trainer's evaluation gives the CPU's results, one for each row, and stops compiling."""

import pytest
import torch
import transformers

from finetuning_helpers import arguments
from harness import compiles, on_shared_ranks


class Compiles(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []

    def on_prediction_step(self, *args, **kwargs):
        self.seen.append(compiles())


class Triple(torch.nn.Module):
    def forward(self, x, labels):
        return {"loss": (x.sum(1) - labels).mean(), "y": 3 * x}


@pytest.mark.parametrize("options", [{}, {"eval_do_concat_batches": False}])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_100_batches_stop_compiling(rank, world, options):
    x = torch.arange(2.0 * 399).view(-1, 2)
    rows = [{"x": row, "labels": row[0]} for row in x]
    trainer = transformers.Trainer(Triple(), arguments(**options), callbacks=[note := Compiles()])
    got = trainer.predict(rows)
    joined = lambda parts: torch.cat([*map(torch.tensor, parts if options else [parts])])  # noqa: E731
    assert joined(got.predictions).equal(3 * x) and joined(got.label_ids).equal(x[:, 0])
    assert len(note.seen) == 100 and compiles() == note.seen[2], note.seen


def t5():
    torch.manual_seed(3)
    config = transformers.T5Config(
        vocab_size=32, d_model=16, d_kv=4, d_ff=8, num_layers=1, num_heads=2,
        decoder_start_token_id=0, initializer_factor=3.0, tie_word_embeddings=False,
    )  # fmt: skip
    return transformers.T5ForConditionalGeneration(config).eval()


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_seq2seq_generates_one_prediction_for_each_row(rank, world, beams):
    tokens = torch.randint(2, 32, (23, 5), generator=torch.Generator().manual_seed(0))
    rows = [{"input_ids": row, "labels": row[:3]} for row in tokens]
    args = arguments(
        transformers.Seq2SeqTrainingArguments, predict_with_generate=True,
        generation_max_length=8, generation_num_beams=beams,
    )  # fmt: skip
    trainer = transformers.Seq2SeqTrainer(t5(), args, callbacks=[note := Compiles()])
    got = trainer.predict(rows)

    def words(rows):  # Without what pads them.
        return [[token for token in row if token > 1] for row in rows.tolist()]

    expected = words(t5().generate(tokens, max_length=8, num_beams=beams))
    assert words(got.predictions) == expected and len({*map(tuple, expected)}) > 1
    assert words(got.label_ids) == tokens[:, :3].tolist()
    assert compiles() == note.seen[1], note.seen
