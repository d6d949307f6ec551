"""SentenceTransformer gives the CPU's embeddings and metrics, in a few programs."""

import random
import sys
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch
import transformers

from accelerate_helpers import patch
from finetuning_helpers import WORDS, arguments, llama, tokenizer
from harness import compiles, on_ranks, on_shared_ranks, shared_dir

DRAW = random.Random(0)
SENTENCES = [" ".join(DRAW.choices(WORDS[3:], k=DRAW.randint(1, 30))) for _ in range(32)]


def bert():
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1,
        num_attention_heads=2, max_position_embeddings=24, initializer_range=0.5,
    )  # fmt: skip
    return transformers.BertModel(config)


def on_xla_and_cpu(rank, make=bert, side="right"):
    sys.path.insert(0, str(Path(sys.prefix, "for-tests", "sentence_transformers")))
    huggingface_hub.constants.HF_HUB_OFFLINE = True  # Its model card would look the model up.
    patch()
    from sentence_transformers import SentenceTransformer

    make().save_pretrained(folder := str(shared_dir() / f"model{rank}"))
    tokenizer().save_pretrained(folder)
    models = SentenceTransformer(folder), SentenceTransformer(folder, device="cpu")
    for model in models:
        model.tokenizer.padding_side = side
    assert [model.device.type for model in models] == ["xla", "cpu"]
    return models


@pytest.mark.parametrize(("make", "side"), [(bert, "right"), (llama, "left")])
@on_shared_ranks(1, backend=None)
def test_encode(rank, world, make, side):
    model, on_cpu = on_xla_and_cpu(rank, make, side)
    before, expected = compiles(), on_cpu.encode(SENTENCES, batch_size=4)
    assert model.encode(SENTENCES, batch_size=4) == pytest.approx(expected, abs=1e-4)
    tensor = model.encode(SENTENCES, batch_size=4, convert_to_tensor=True)
    assert tensor.device.type == "xla" and tensor.cpu().numpy() == pytest.approx(expected, abs=1e-4)
    assert compiles() - before <= 6


@pytest.mark.parametrize(("make", "side"), [(bert, "right"), (llama, "left")])
@on_shared_ranks(1, backend=None)
def test_pooling_leaves_out_only_the_prompt(rank, world, make, side):
    def encode(model):
        model.set_pooling_include_prompt(False)
        return model.encode(["c d e", "f g h i j"], prompt="a b ")

    got, expected = map(encode, on_xla_and_cpu(rank, make, side))
    assert got == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
@on_ranks(backend=None, by_ordinal=True)
def test_the_trainers_evaluators(rank, world):
    model, on_cpu = on_xla_and_cpu(rank)
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import evaluation, losses

    left, right = SENTENCES[:11], SENTENCES[11:22]
    named = lambda texts: {str(i): text for i, text in enumerate(texts)}  # noqa: E731
    relevant = {key: {key} for key in named(left)}
    evaluator = evaluation.SequentialEvaluator([
        evaluation.EmbeddingSimilarityEvaluator(left, right, [i / 11 for i in range(11)]),
        evaluation.InformationRetrievalEvaluator(named(left), named(right), relevant),
    ])  # fmt: skip
    trainer = st.SentenceTransformerTrainer(
        model,
        arguments(
            st.SentenceTransformerTrainingArguments,
            max_steps=2,
            eval_strategy="steps",
            eval_steps=2,
        ),
        datasets.Dataset.from_dict({"anchor": left, "positive": right}),
        loss=losses.MultipleNegativesRankingLoss(model),
        evaluator=evaluator,
    )
    untrained = evaluator(on_cpu)
    trainer.train()
    on_cpu.load_state_dict({name: value.cpu() for name, value in model.state_dict().items()})
    logged, expected = trainer.state.log_history[0], evaluator(on_cpu)
    assert {name: logged[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    assert expected != untrained
