"""No sample of PyTorch's modules and optimizers gives a wrong value, nor any compiled layer."""

import collections

import pytest
import torch

import layer_helpers
from opinfo_helpers import HALVES, report, sweep

# `torch.compile` takes these apart into operators that no other program reaches.
COMPILED = (
    r"nn\.functional\.(.*dropout.?d?|.*_norm|[sc]?elu|gelu|silu|mish|softplus|logsigmoid|hard\w+"
    r"|.*_pool2d|interpolate.*|embedding(_bag)?|cross_entropy|nll_loss|mse_loss|smooth_l1_loss"
    r"|binary_cross_entropy.*|conv2d|linear|pixel_shuffle|scaled_dot_product_attention)"
    r"|(log_)?softmax"
)


def check(jobs, count, share=0.9):
    records = sweep(jobs, count)
    assert not (faults := report(records)), "\n".join(faults)
    verdicts = collections.Counter(record["verdict"] for record in records)
    assert verdicts["right"] >= share * len(records) > 0, report(records, ["raises"])


def test_a_few_modules_and_optimizers():
    modules = layer_helpers.modules(r"nn\.(BatchNorm2d|GroupNorm|SELU|CrossEntropyLoss)")
    check(modules + layer_helpers.optimizers("AdamW|SGD"), count=2)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_modules(dtype):
    check(layer_helpers.modules(dtypes=[dtype]), count=12 if dtype == torch.float32 else 3)


@pytest.mark.slow
def test_optimizers():
    check(layer_helpers.optimizers(), count=None)


@pytest.mark.slow
def test_compiled_layers():
    check(layer_helpers.compiled(COMPILED), count=2)
