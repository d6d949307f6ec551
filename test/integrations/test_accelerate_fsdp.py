"""FSDP2 through accelerate and Trainer on 2 ranks, against a plain loop on the CPU."""

import os
from unittest import mock

import accelerate
import pytest
import torch
import transformers
from accelerate import DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState
from torch.distributed.tensor import DTensor
from torch.utils.data import DataLoader
from transformers import LlamaForCausalLM, Trainer

from accelerate_helpers import start
from finetuning_helpers import (
    ROWS,
    TOKENS,
    Costs,
    adamw,
    arguments,
    language_loss,
    llama,
    same_weights,
    trained_alone,
)
from harness import on_shared_ranks, shared_dir

slow = pytest.mark.slow
# accelerate notes in the environment that FSDP is on.
own_environment = mock.patch.dict(os.environ)


def cannot_resume(accelerator):
    """accelerate 1.10 would leave the optimizer's state empty, on any device."""
    is_sharded = accelerator.state.fsdp_plugin.state_dict_type.name == "SHARDED_STATE_DICT"
    return is_sharded and accelerate.__version__.startswith("1.10.")


def sharding(mixed_precision=None, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    options = {"fsdp_version": 2, "auto_wrap_policy": "transformer_based_wrap", **options}
    plugin = FullyShardedDataParallelPlugin(**options)
    return start(fsdp_plugin=plugin, gradient_accumulation_steps=2, mixed_precision=mixed_precision)


def prepared(accelerator, model):
    return accelerator.prepare(model, adamw(model), DataLoader(TOKENS, 2))


def step(accelerator, model, optimizer, loader):
    for tokens in loader:
        with accelerator.accumulate(model):
            accelerator.backward(language_loss(model, tokens))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def whole(model):
    """The model's weights, of which this rank must hold half."""
    for parameter in model.parameters():
        assert isinstance(parameter, DTensor) and parameter.to_local().is_xla
        assert parameter.to_local().numel() * 2 == parameter.numel()
    state = model.state_dict().items()
    return {name: x.full_tensor() if isinstance(x, DTensor) else x for name, x in state}


@pytest.mark.parametrize(
    ("device", "options"),
    [
        ("xla", {"state_dict_type": "SHARDED_STATE_DICT"}),
        pytest.param("cpu", {"state_dict_type": "FULL_STATE_DICT"}, marks=slow),
        pytest.param("cpu", {"activation_checkpointing": True}, marks=slow),
        pytest.param("cpu", {"cpu_ram_efficient_loading": True}, marks=slow),
    ],
)
@on_shared_ranks(backend=None, by_ordinal=True)
@own_environment
def test_accelerate_trains_resumes_and_exports(rank, world, device, options):
    accelerator, model = sharding(**options), llama().to(device)
    model.tie_weights()
    assert accelerator.is_fsdp2 and accelerator.distributed_type == DistributedType.FSDP
    parts = prepared(accelerator, model)
    step(accelerator, *parts)
    accelerator.save_state(shared_dir() / "state")

    accelerator = sharding(**options)
    parts = prepared(accelerator, llama(1))
    if cannot_resume(accelerator):
        with pytest.raises(ImportError, match="load_fsdp_optimizer cannot run on XLA"):
            accelerator.load_state(shared_dir() / "state")
        return
    accelerator.load_state(shared_dir() / "state")
    step(accelerator, *parts)
    same_weights(whole(parts[0]), expected := trained_alone(llama(), 2))

    state = accelerator.get_state_dict(parts[0])
    if accelerator.is_main_process:
        parts[0].save_pretrained(shared_dir() / "model", state_dict=state)
        same_weights(LlamaForCausalLM.from_pretrained(shared_dir() / "model"), expected)
    accelerator.wait_for_everyone()


@slow
@on_shared_ranks(backend=None, by_ordinal=True)
@own_environment
def test_bf16_keeps_float32_shards(rank, world):
    accelerator, dtypes = sharding("bf16"), set()
    model, *parts = prepared(accelerator, llama())
    model.lm_head.register_forward_hook(lambda *call: dtypes.add(call[-1].dtype))
    step(accelerator, model, *parts)
    assert dtypes == {torch.bfloat16}
    same_weights(whole(model), trained_alone(llama(), 1), 0.02)


@on_shared_ranks(backend=None, by_ordinal=True)
@own_environment
def test_what_cannot_be_sharded(rank, world):
    with pytest.raises(ValueError, match="11 of its parameters are not the model's"):
        sharding().prepare(llama(), adamw(llama()))
    with pytest.raises(NotImplementedError, match=r"FSDP version 1 does not run on XLA. Use FSDP2"):
        sharding(fsdp_version=1)
    assert start(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2)).is_fsdp2


def sharding_trainer(model, kind="FULL_STATE_DICT", **changes):
    options = {"fsdp": True, "fsdp_config": {"state_dict_type": kind}}
    if transformers.__version__.startswith(
        "4."
    ):  # It reads these as `accelerate launch` sets them.
        os.environ.update(FSDP_VERSION="2", FSDP_STATE_DICT_TYPE=kind)
        options = {"fsdp": "full_shard auto_wrap"}
    args = arguments(**options, **{"save_strategy": "steps", "save_steps": 2, **changes})
    return Trainer(model, args, train_dataset=ROWS, eval_dataset=ROWS)


@slow
@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@on_shared_ranks(backend=None, by_ordinal=True)
@own_environment
def test_trainer_trains_resumes_and_evaluates(rank, world, kind):
    (first := sharding_trainer(llama(), kind, max_steps=2)).train()
    same_weights(whole(first.model), trained_alone(llama(), 2))
    first.accelerator.wait_for_everyone()

    second = sharding_trainer(llama(1), kind, max_steps=6, save_steps=100)
    second.add_callback(costs := Costs())
    if cannot_resume(second.accelerator):
        with pytest.raises(ImportError, match="load_fsdp_optimizer cannot run on XLA"):
            second.train(str(shared_dir() / "out/checkpoint-2"))
        return
    second.train(str(shared_dir() / "out/checkpoint-2"))
    same_weights(whole(second.model), expected := trained_alone(llama(), 6))
    assert costs.compiles == 0, costs.marks
    assert second.evaluate()["eval_loss"] == pytest.approx(language_loss(expected).item(), abs=1e-4)
    if kind == "FULL_STATE_DICT":
        second.save_model(str(shared_dir() / "final"))
        second.accelerator.wait_for_everyone()
        same_weights(LlamaForCausalLM.from_pretrained(shared_dir() / "final"), expected)


@slow
@on_shared_ranks(backend=None, by_ordinal=True)
@own_environment
def test_trainer_loads_the_best_model(rank, world):
    trainer = sharding_trainer(
        llama(), eval_strategy="steps", eval_steps=2, load_best_model_at_end=True,
        metric_for_best_model="loss", greater_is_better=True,
    )  # fmt: skip
    trainer.train()
    same_weights(whole(trainer.model), trained_alone(llama(), 2))


@slow
@on_shared_ranks(backend=None, by_ordinal=True)
@own_environment
def test_trainer_with_lora_resumes(rank, world):
    import peft

    def adapted():
        config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        return peft.get_peft_model(llama(), config)

    (first := sharding_trainer(adapted(), max_steps=2)).train()
    first.accelerator.wait_for_everyone()
    (second := sharding_trainer(adapted())).train(str(shared_dir() / "out/checkpoint-2"))
    same_weights(whole(second.model), trained_alone(adapted(), 4))
