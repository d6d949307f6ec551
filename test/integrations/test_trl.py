"""TRL with its defaults, bf16 and gradient checkpointing, against a plain loop on the CPU."""

import copy

import datasets
import peft
import pytest
import torch
from accelerate.utils import gather_object
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from accelerate_helpers import start
from finetuning_helpers import (
    TOKENS,
    Costs,
    arguments,
    llama,
    same_weights,
    texts,
    tokenizer,
    trained_alone,
)
from harness import on_shared_ranks, shared_dir

END = torch.full((len(TOKENS), 1), 2)


def run(kind, config, columns, lora, **options):
    """The trainer after 3 steps, what its last step cost, and a copy of the model from before."""
    llama().save_pretrained(folder := shared_dir() / "model")  # Only rank 0 writes.
    torch.distributed.barrier()
    trainer = kind(
        str(folder),
        args=config,
        train_dataset=datasets.Dataset.from_dict(columns),
        processing_class=tokenizer(),
        peft_config=peft.LoraConfig(r=2, target_modules="all-linear") if lora else None,
        callbacks=[costs := Costs()],
        **options,
    )
    before = {name: value.cpu() for name, value in trainer.model.state_dict().items()}
    trainer.train()
    model = llama()
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear"))
    model.load_state_dict(before)
    return trainer, costs, model


def configured(kind, **changes):
    # Plain SGD, since Adam would blow bfloat16's rounding up to a whole step.
    usual = {"max_steps": 3, "logging_steps": 1, "optim": "sgd", "learning_rate": 0.5}
    return arguments(kind, **{**usual, **changes})


def check(trainer, model, loss):
    first, losses = copy.deepcopy(model), []

    def recorded(model):
        losses.append(loss(model))
        return losses[-1]

    trained_alone(model, 3, recorded, torch.optim.SGD(model.parameters(), 0.5))
    logged = [entry["loss"] for entry in trainer.state.log_history[:3]]
    assert logged == pytest.approx([each.item() for each in losses], abs=0.01)
    assert all(parameter.dtype == torch.float32 for parameter in trainer.model.parameters())

    def moved(end):
        pairs = zip(end.parameters(), first.parameters(), strict=True)
        return torch.cat([(a.detach().cpu() - b).flatten() for a, b in pairs])

    assert (moved(trainer.model) - moved(model)).norm() < 0.05 * moved(model).norm()


@pytest.mark.parametrize("lora", [True, pytest.param(False, marks=pytest.mark.slow)])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_sft(rank, world, lora):
    trainer, costs, model = run(SFTTrainer, configured(SFTConfig), {"text": texts(TOKENS)}, lora)
    tokens = torch.cat([TOKENS, END], 1)
    check(trainer, model, lambda model: model(input_ids=tokens, labels=tokens).loss)
    assert trainer.state.log_history[2]["num_tokens"] == 3 * tokens.numel()
    assert costs.compiles == 0 and costs.executions_beyond_reads <= 6, costs.marks


@pytest.mark.slow
@pytest.mark.parametrize("lora", [False, True])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_dpo(rank, world, lora):
    prompt, chosen, rejected = TOKENS.split(2, 1)
    columns = {"prompt": texts(prompt), "chosen": texts(chosen), "rejected": texts(rejected)}
    trainer, costs, model = run(DPOTrainer, configured(DPOConfig), columns, lora)

    def preference(model):
        def score(answer):
            tokens = torch.cat([prompt, answer, END], 1)
            scores = model(input_ids=tokens).logits[:, :-1].log_softmax(-1)
            return scores.gather(2, tokens[:, 1:, None])[:, 1:].sum((1, 2))

        return score(chosen) - score(rejected)

    reference = preference(model).detach()
    logsigmoid = torch.nn.functional.logsigmoid
    check(trainer, model, lambda model: -logsigmoid(0.1 * (preference(model) - reference)).mean())
    assert costs.compiles == 0 and costs.executions_beyond_reads <= 6, costs.marks


@pytest.mark.slow
@on_shared_ranks(backend=None, by_ordinal=True)
def test_grpo_follows_its_rewards_and_settles(rank, world):
    samples = []

    def reward(prompts, completion_ids, **_):
        samples.append(list(zip(prompts, completion_ids, strict=True)))
        return [float(sum(ids)) for ids in completion_ids]

    config = configured(
        GRPOConfig,
        num_generations=4,
        max_completion_length=12,
        bf16=False,
        learning_rate=0.1,
        max_steps=8,
    )
    prompts = [texts(TOKENS[:, : 1 + row % 6])[row] for row in range(8)]
    trainer, costs, model = run(
        GRPOTrainer, config, {"prompt": prompts}, False, reward_funcs=reward
    )
    steps = list(zip(*gather_object([samples]), strict=True))
    assert len({max(len(ids) for _, ids in group) for step in steps for group in step}) > 1

    def loss(model):  # Each rank has drawn one group of completions for each step.
        total, groups = 0, steps.pop(0)
        for group in groups:
            rewards = torch.tensor([float(sum(ids)) for _, ids in group])
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
            for (prompt, ids), advantage in zip(group, advantages, strict=True):
                tokens = torch.tensor([tokenizer()(prompt).input_ids + ids])
                scores = model(tokens).logits[0, -len(ids) - 1 : -1].log_softmax(-1)
                total -= advantage * scores[range(len(ids)), ids].sum()
        return total / sum(len(ids) for group in groups for _, ids in group)

    same_weights(
        trainer.model, trained_alone(model, 8, loss, torch.optim.SGD(model.parameters(), 0.1))
    )
    assert costs.marks[-1][0] == costs.marks[2][0], costs.marks


@on_shared_ranks(backend=None, by_ordinal=True)
def test_an_adapter_is_saved_from_xla_and_loads_on_a_cpu(rank, world):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model = start().prepare(peft.get_peft_model(llama(), config))
    if rank == 0:
        model.save_pretrained(shared_dir() / "adapter")
        same_weights(peft.PeftModel.from_pretrained(llama(), shared_dir() / "adapter"), model, 0)
