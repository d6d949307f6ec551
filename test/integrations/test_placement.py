"""Pretrained models reach each rank's device, whole or sharded, and give the CPU's values."""

import accelerate
import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from torch.distributed.tensor import DTensor
from transformers import AutoModelForCausalLM

from accelerate_helpers import patch, reference, start, train
from finetuning_helpers import (
    ROWS,
    TOKENS,
    arguments,
    language_loss,
    llama,
    same_weights,
    tokenizer,
    trained_alone,
)
from harness import needs_dtensor, on_ranks, on_shared_ranks, run_ranks


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(rank, world):
        llama().save_pretrained(folder)
        tokenizer().save_pretrained(folder)

    folder = str(tmp_path_factory.mktemp("llama"))
    run_ranks(save, 1, backend=None)
    return folder


def same_logits(model):
    assert {tensor.device.type for tensor in [*model.parameters(), *model.buffers()]} == {"xla"}
    with torch.no_grad():
        logits = model(TOKENS.to("xla")).logits.cpu()
        torch.testing.assert_close(logits, llama()(TOKENS).logits, rtol=1e-4, atol=1e-4)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_device_map(rank, world, saved):
    accelerator = start()
    index = accelerator.local_process_index
    for place in ["auto", "xla", f"xla:{index}", index, {"": accelerator.device}]:
        model = AutoModelForCausalLM.from_pretrained(saved, device_map=place)
        assert model.lm_head.weight is model.model.embed_tokens.weight
        same_logits(model.train().eval())
    same_logits(
        AutoModelForCausalLM.from_pretrained(saved, device_map="auto", max_memory={0: "1GB"})
    )
    for place in [None, "cpu"]:
        assert AutoModelForCausalLM.from_pretrained(saved, device_map=place).device.type == "cpu"
    with pytest.raises(ValueError, match="Expected this process's device"):
        AutoModelForCausalLM.from_pretrained(saved, device_map=5)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_map_may_leave_layers_on_the_host(rank, world, saved):
    start()
    places = {
        **dict.fromkeys(["model.layers", "model.norm", "model.rotary_emb"], "cpu"),
        "model.embed_tokens": "xla",
        "lm_head": "xla",
    }
    model = AutoModelForCausalLM.from_pretrained(saved, device_map=places)
    with torch.no_grad():
        logits = model(TOKENS.to("xla")).logits.cpu()
        torch.testing.assert_close(logits, llama()(TOKENS).logits, rtol=1e-4, atol=1e-4)


def same_features(saved, expected_device, **options):
    extract = transformers.pipeline("feature-extraction", saved, **options)
    assert extract.model.device.type == extract.device.type == expected_device
    expected = llama().model(torch.tensor([[3, 4, 5]])).last_hidden_state
    torch.testing.assert_close(torch.tensor(extract("a b c")), expected, rtol=1e-4, atol=1e-4)


@on_shared_ranks(backend=None, by_ordinal=True)
def test_pipeline(rank, world, saved):
    accelerator = start()
    same_features(saved, "xla", device=accelerator.device)
    same_features(saved, "xla", device=accelerator.local_process_index)
    same_features(saved, "xla", device_map="auto")
    same_features(saved, "cpu", device="cpu")
    texts = [
        transformers.pipeline("text-generation", saved, device=device)(
            "a b", max_new_tokens=4, do_sample=False
        )
        for device in (accelerator.device, "cpu")
    ]
    assert texts[0] == texts[1]


@on_ranks(1, backend=None)
def test_pipeline_without_a_group(rank, world, saved):
    patch()
    same_features(saved, "xla", device_map="auto")
    same_features(saved, "xla", device=0)
    same_features(saved, "cpu", device=-1)


@on_ranks(1, backend="gloo")
def test_a_gloo_job_stays_on_the_cpu(rank, world, saved):
    patch()
    same_features(saved, "cpu", device_map="auto")
    same_features(saved, "cpu", device=0)


def whole(model):
    return {
        k: x.full_tensor() if isinstance(x, DTensor) else x for k, x in model.state_dict().items()
    }


def sharded(saved):
    patch()
    model = AutoModelForCausalLM.from_pretrained(saved, tp_plan="auto")
    assert model.model.layers[0].mlp.up_proj.weight.to_local().shape == (4, 8)
    return model


@needs_dtensor
@on_ranks(backend=None, by_ordinal=True)
def test_tp_plan_shards_and_trains(rank, world, saved):
    same_logits(model := sharded(saved))
    accelerator = start(parallelism_config=ParallelismConfig(tp_size=2))
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    loader = torch.utils.data.DataLoader(TOKENS, 8)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for tokens in loader:
        accelerator.backward(language_loss(model, tokens))
        optimizer.step()
    language_loss(alone := llama()).backward()
    torch.optim.SGD(alone.parameters(), 0.5).step()
    same_weights(whole(model), alone)


@needs_dtensor
@on_ranks(backend=None, by_ordinal=True)
def test_a_sharded_model_is_refused_other_batches_on_each_rank(rank, world, saved):
    with pytest.raises(ValueError, match=r"ParallelismConfig\(tp_size=2\)"):
        start().prepare(sharded(saved))


@pytest.mark.slow
@needs_dtensor
@on_ranks(backend=None, by_ordinal=True)
def test_trainer_with_tp_plan(rank, world, saved):
    model, args = sharded(saved), arguments(per_device_train_batch_size=4, max_steps=2)
    transformers.Trainer(model, args, train_dataset=ROWS).train()
    # transformers 4 multiplies the loss by the number of ranks that share a batch, on any device.
    scale = world if transformers.__version__.startswith("4") else 1
    same_weights(
        whole(model), trained_alone(llama(), 2, lambda alone: scale * language_loss(alone))
    )


@on_ranks(backend=None, by_ordinal=True)
def test_parallelism_config_with_replicas(rank, world):
    accelerator = start(parallelism_config=ParallelismConfig(dp_replicate_size=2))
    assert accelerator.distributed_type == "XLA" and accelerator.data_parallel_rank == rank
    same_weights(train(accelerator, 2), reference(2))


@pytest.mark.slow
@needs_dtensor
@pytest.mark.parametrize("with_fsdp", [False, True])
@on_ranks(backend=None, by_ordinal=True)
def test_parallelism_config_with_context_parallel(rank, world, with_fsdp):
    patch()
    plugin = accelerate.FullyShardedDataParallelPlugin(fsdp_version=2) if with_fsdp else None
    accelerator = start(parallelism_config=ParallelismConfig(cp_size=2), fsdp_plugin=plugin)
    model, alone, rows = llama(), llama(), TOKENS[:, :5]
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    loader = torch.utils.data.DataLoader(rows, 8)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for batch in loader:
        positions = torch.arange(4).repeat(8, 1).to(batch.device)
        buffers = [batch[:, :4].clone(), batch[:, 1:].clone(), positions]
        with accelerator.maybe_context_parallel(buffers, [1, 1, 1], set(buffers)):
            logits = model(buffers[0], position_ids=positions).logits
            accelerator.backward(torch.nn.functional.cross_entropy(logits.mT, buffers[1]))
        optimizer.step()
    language_loss(alone, rows).backward()
    torch.optim.SGD(alone.parameters(), 0.5).step()
    same_weights(whole(model), alone)
