"""The targets for generation and prediction, on a random model of distilgpt2's size."""

import copy
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from itertools import chain
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers

import torch_xla_ext.accelerate  # noqa: F401
from torch_xla_ext.cli.bench.report import GENERATE, PREDICT, Row, target
from torch_xla_ext.cli.bench.timing import Clock, count
from torch_xla_ext.integrations.transformers.generation import route

_NEW_TOKENS, _PEERS_TOKENS = 32, 4


def _model(kind: Any) -> Any:
    torch.manual_seed(0)
    return kind(transformers.GPT2Config(n_layer=6, pad_token_id=0, eos_token_id=None)).eval()


def _token_times(model: Any, prompt: torch.Tensor, tokens: int = _NEW_TOKENS) -> list[float]:
    """Generates, and returns the seconds of each token but the first."""
    times = []

    def note(*_: Any, **__: Any) -> bool:
        times.append(time.perf_counter())
        return False

    model.generate(prompt.to(model.device), max_new_tokens=tokens, stopping_criteria=[note]).cpu()
    return torch.tensor(times, dtype=torch.float64).diff().tolist()


def _generation(clock: Clock) -> Iterator[Row]:
    torch.set_num_threads(len(os.sched_getaffinity(0)))  # As many as XLA takes.
    on_cpu = _model(transformers.GPT2LMHeadModel)
    model = copy.deepcopy(on_cpu).to("xla")
    prompts = [torch.randint(1, 50_000, (1, int(n))) for n in torch.linspace(5, 60, 16)]

    first = clock.first_call(lambda: [_token_times(model, prompt) for prompt in prompts])
    yield target(f"{GENERATE}, 16 prompts: compiles", "none", first["compiles"], 1, 12, "")

    rounds = [[_token_times(each, prompt) for each in (model, on_cpu)] for prompt in prompts[::2]]
    ours, theirs = (statistics.median(chain(*side)) for side in zip(*rounds, strict=True))
    yield target(f"{GENERATE}, a steady token", "CPU tensors", ours, theirs, 1.5)

    # Its later tokens take longer still, and its prompts share no programs.
    with mock.patch.object(route, "generate", lambda own, *args, **kwargs: own(*args, **kwargs)):
        part = clock.time(lambda: _token_times(model, prompts[0], _PEERS_TOKENS))
    whole = part / _PEERS_TOKENS * _NEW_TOKENS * len(prompts)
    peer = f"unpatched, scaled from {_PEERS_TOKENS} tokens"
    yield target(f"{GENERATE}, 16 prompts: time", peer, first["first_seconds"], whole, 0.1)


def _prediction(clock: Clock) -> Iterator[Row]:
    compiles = []

    class Note(transformers.TrainerCallback):
        def on_prediction_step(self, *args: Any, **kwargs: Any) -> None:
            compiles.append(count("CompileTime"))

    model = _model(transformers.GPT2ForSequenceClassification)
    model.config.use_cache = False
    rows = [{"input_ids": x} for x in torch.randint(1, 50_000, (100 * dist.get_world_size(), 8))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder, per_device_eval_batch_size=1, disable_tqdm=True, report_to="none"
        )
        transformers.Trainer(model, arguments, callbacks=[Note()]).predict(rows)
    yield target(PREDICT, "none", clock.worst(count("CompileTime") - compiles[2]), 1, 2, "")


def measure(clock: Clock, name: str) -> Iterator[Row]:
    return _generation(clock) if name == GENERATE else _prediction(clock)
