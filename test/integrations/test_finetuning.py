"""Fine-tuning with Trainer on 2 ranks. These tests also run with transformers 4."""

import pytest
import torch
from transformers import LlamaForCausalLM, Trainer

from finetuning_helpers import ROWS, TOKENS, Costs, arguments, llama, same_weights, trained_alone
from harness import on_shared_ranks, shared_dir


@on_shared_ranks(backend=None, by_ordinal=True)
def test_training_keeping_the_best_model_and_resuming(rank, world):
    def trainer(model, **changes):
        args = arguments(
            eval_strategy="steps", eval_steps=2, save_strategy="steps", save_steps=2,
            logging_steps=1, **changes,
        )  # fmt: skip
        return Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS)

    # The highest loss counts as best, so that the best model is not the last.
    first = trainer(
        llama(rank),
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,
    )
    first.train()
    expected, checkpoint = trained_alone(llama(), 2), shared_dir() / "out/checkpoint-2"
    same_weights(first.model, expected)
    same_weights(LlamaForCausalLM.from_pretrained(checkpoint), expected)
    loss = llama()(input_ids=TOKENS, labels=TOKENS).loss.item()
    assert first.state.log_history[0]["loss"] == pytest.approx(loss, abs=1e-3)
    logits = torch.tensor(first.predict(ROWS[:7]).predictions)
    torch.testing.assert_close(logits, expected(TOKENS[:7]).logits, rtol=1e-3, atol=1e-3)

    seeds = torch.load(checkpoint / f"rng_state_{rank}.pth", weights_only=False)
    del seeds["xla"]  # As in a checkpoint from a GPU.
    torch.save(seeds, checkpoint / f"rng_state_{rank}.pth")
    (second := trainer(LlamaForCausalLM.from_pretrained(checkpoint))).train(str(checkpoint))
    same_weights(second.model, trained_alone(llama(), 4))


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_resumed_run_with_dropout_equals_the_whole_run(rank, world):
    def trained(resume=None, **changes):
        args, costs = arguments(gradient_accumulation_steps=1, **changes), Costs()
        model = llama(attention_dropout=0.5)
        Trainer(model, args, train_dataset=ROWS, callbacks=[costs]).train(resume)
        return model, costs

    whole, costs = trained(max_steps=5)
    assert costs.compiles == 0
    same_weights(trained(max_steps=5, save_strategy="steps", save_steps=1)[0], whole, 0)
    for step in (2, 3):  # At the end of an epoch, and within one.
        same_weights(
            trained(str(shared_dir() / f"out/checkpoint-{step}"), max_steps=5)[0], whole, 0
        )


@on_shared_ranks(backend=None, by_ordinal=True)
def test_each_batch_and_each_seed_draw_other_random_numbers(rank, world):
    model, drawn = llama(), []
    model.register_forward_hook(lambda *_: drawn.append(torch.rand(1, device="xla").item()))
    for seed in (1, 2, 1):
        Trainer(model, arguments(max_steps=2, seed=seed), train_dataset=ROWS).train()
    assert len(set(drawn)) == 8 and drawn[:4] == drawn[8:]


@on_shared_ranks(backend=None, by_ordinal=True)
def test_gathering_within_a_step_gives_each_ranks_values(rank, world):
    def own(rank, device):
        special = torch.tensor([[rank + 0.1, float("inf")], [float("nan"), -3e38]])
        given = [special, special.bfloat16(), torch.tensor(2**62 + rank), torch.tensor([rank == 1])]
        return [x.to(device) for x in [*given, torch.arange(2000) + rank]]

    class Gathering(Trainer):
        def compute_loss(self, *args, **kwargs):
            seen.append(self.accelerator.gather(own(rank, "xla")[::-1])[::-1])
            if rank == 0:  # A read on one rank must not hang.
                seen[-1][0].cpu()
            return super().compute_loss(*args, **kwargs)

    seen = []
    Gathering(llama(), arguments(max_steps=1), train_dataset=ROWS).train()
    pairs = zip(own(0, "cpu"), own(1, "cpu"), strict=True)
    expected = [torch.cat(torch.atleast_1d(pair)) for pair in pairs]
    torch.testing.assert_close(
        seen, [expected] * 2, rtol=0, atol=0, equal_nan=True, check_device=False
    )


@pytest.mark.parametrize("reentrant", [False, pytest.param(True, marks=pytest.mark.slow)])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_gradient_checkpointing(rank, world, reentrant):
    model, costs = llama(), Costs()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    Trainer(model, arguments(), train_dataset=ROWS, callbacks=[costs]).train()
    same_weights(model, trained_alone(llama(), 4))
    assert costs.compiles == 0
