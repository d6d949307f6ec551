"""Saving, exporting and resuming with accelerate, on 2 ranks."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from accelerate import load_checkpoint_in_model
from safetensors.torch import load_file, load_model
from torch import nn
from torch.utils.data import DataLoader

from accelerate_helpers import INPUTS, start
from harness import on_shared_ranks, shared_dir

# What `save_state` wrote with torch_xla_ext at commit 02b6aad, on 2 ranks, after `train` had taken
# the first two batches. It holds the tied weight under both names.
EARLIER_STATE = Path(__file__).with_name("earlier_state")


def job(seed, dropout=0.0):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Dropout(dropout), nn.Linear(2, 2))
    model[3].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def prepared(seed, dropout=0.0):
    accelerator = start(step_scheduler_with_optimizer=False)
    return accelerator, *accelerator.prepare(DataLoader(INPUTS, 2), *job(seed, dropout))


def train(batches, model, optimizer, schedule, backward=torch.Tensor.backward):
    for batch in batches:
        backward(model(batch).square().mean())
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return {name: value.cpu().clone() for name, value in model.state_dict().items()}


def close(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), check_device=False)


def saving_after_two(accelerator, loader, folder, **options):
    for index, batch in enumerate(loader):
        yield batch
        if index == 1:
            accelerator.save_state(folder, **options)
            accelerator.wait_for_everyone()


@pytest.mark.parametrize(
    ("saving", "loading"),
    [({}, {}), ({"safe_serialization": False}, {}), ({}, {"map_location": "on_device"})],
)
@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_resumed_run_with_dropout_equals_the_whole_run(rank, world, saving, loading):
    accelerator, loader, *parts = prepared(0, dropout=0.5)
    batches = saving_after_two(accelerator, loader, shared_dir() / "state", **saving)
    expected = train(batches, *parts, accelerator.backward)
    accelerator, loader, *parts = prepared(1, dropout=0.5)
    accelerator.load_state(shared_dir() / "state", **loading)
    close(train(accelerator.skip_first_batches(loader, 2), *parts, accelerator.backward), expected)
    assert parts[0][3].weight is parts[0][0].weight


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_state_from_an_earlier_release_resumes(rank, world):
    accelerator, loader, *parts = prepared(1)
    accelerator.load_state(EARLIER_STATE)
    resumed = train(accelerator.skip_first_batches(loader, 2), *parts, accelerator.backward)
    close(resumed, train(INPUTS.split(4), *job(0)))


@on_shared_ranks(backend=None, by_ordinal=True)
def test_a_state_resumes_on_a_cpu(rank, world):
    accelerator, loader, *parts = prepared(0)
    folder = shared_dir() / "state"
    expected = train(saving_after_two(accelerator, loader, folder), *parts, accelerator.backward)
    model, optimizer, schedule = job(1)
    load_model(model, folder / "model.safetensors")  # As accelerate does, without `map_location`.
    optimizer.load_state_dict(state := torch.load(folder / "optimizer.bin"))
    schedule.load_state_dict(torch.load(folder / "scheduler.bin"))
    assert all(x.is_cpu for moments in state["state"].values() for x in moments.values())
    close(train(INPUTS.split(4)[2:], model, optimizer, schedule), expected)


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 16}, {"safe_serialization": False}])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_save_model(rank, world, options):
    accelerator, loader, *parts = prepared(0)
    expected = train(loader, *parts, accelerator.backward)
    accelerator.save_model(parts[0], shared_dir() / "model", **options)
    accelerator.wait_for_everyone()
    load_checkpoint_in_model(model := job(1)[0], str(shared_dir() / "model"))
    close(model.state_dict(), expected)
    if "max_shard_size" in options:
        index = json.loads((shared_dir() / "model/model.safetensors.index.json").read_text())
        assert sorted(index["weight_map"]) == ["0.bias", "0.weight", "3.bias"]
        assert len(set(index["weight_map"].values())) == 2


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 600}])
@on_shared_ranks(backend=None, by_ordinal=True)
def test_save_pretrained_writes_the_files_that_it_writes_from_a_cpu(rank, world, options):
    def files(model, folder):
        with torch.no_grad():
            model.lm_head.weight += 1  # On XLA, this is still pending.
        model.save_pretrained(folder, **options)
        return {path.name: load_file(path) for path in folder.glob("*.safetensors")}

    def tied():
        torch.manual_seed(0)
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=16, num_hidden_layers=1, tie_word_embeddings=True, **sizes
        )
        return transformers.LlamaForCausalLM(config)

    accelerator = start()
    model = accelerator.prepare(tied())
    if rank == 0:
        expected = files(tied(), shared_dir() / "cpu")
        assert (len(expected) > 1) == bool(options)
        close(files(model, shared_dir() / "xla"), expected)
    accelerator.wait_for_everyone()
