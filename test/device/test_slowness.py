"""A slow job is told why, once, and a healthy one is left in peace."""

import linecache
import warnings

import pytest
import torch
import torch_xla
from torch import nn

from harness import run_ranks


def new_shape(step, x):
    return torch.ones(step + 2, 3).to("xla")  # Here.


def new_index(step, x):
    x = x * 2
    return x[step : step + 2]  # Here.


def masking(step, x):
    x = x * 2
    x = x + torch.histc(x, 3)  # Here.
    return x * 2


def healthy(step, x):
    """It reads, has a few shapes, and falls back now and then."""
    x = x[: 2 + step % 3] * (step + 2.0)
    x.sum().item()
    return x + torch.histc(x, 3) if step % 6 == 0 else x


def warnings_of(make_batch, syncs):
    def train(rank, world):
        model, x = nn.Linear(3, 1).to("xla"), torch.ones(64, 3).to("xla")
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with warnings.catch_warnings(record=True, action="always") as said:
            for step in range(50 if make_batch is healthy else 28):
                model(make_batch(step, x)).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                if syncs:
                    torch_xla.sync()
        return [(str(w.message), linecache.getline(w.filename, w.lineno)) for w in said]

    return run_ranks(train, 1)[0]


@pytest.mark.parametrize(
    ("make_batch", "syncs", "expected"),
    [
        (
            new_shape,
            True,
            "keeps compiling, since a shape changes from f32[14,3] to f32[15,3]. Pad",
        ),
        (new_index, True, "keeps compiling, since an argument changes"),
        (masking, False, "aten::histc falls back to the CPU"),
    ],
)
def test_a_slow_job_is_told_its_line_once(make_batch, syncs, expected):
    [(message, line)] = warnings_of(make_batch, syncs)
    assert expected in message and "test_slowness.py" in message and "# Here." in line


def test_a_healthy_job_stays_silent():
    assert warnings_of(healthy, True) == []
