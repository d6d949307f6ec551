"""A program for peers that cannot share a process. It times one step for each line on stdin.

It is run by its path, so that it also works with the package switched off.
"""

import sys
import time
from collections.abc import Iterator

import torch
import torch_xla
import torch_xla.core.xla_model as xm


def _matmuls() -> Iterator[float]:
    x, weight = torch.randn(1024, 1024).to("xla"), (torch.randn(1024, 1024) / 32).to("xla")
    while True:
        start = time.perf_counter()
        for _ in range(4):
            x = (x @ weight).tanh()
        torch_xla.sync(wait=True)
        xm.wait_device_ops()
        yield time.perf_counter() - start


def _training() -> Iterator[float]:
    """Only the CPU time of the thread that traces, since that is what starves a chip."""
    if "torch_xla_ext" in sys.modules:
        from torch_xla_ext.device import when

        when.XLAX_JOB.install()
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to("xla")
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 2, 16)
    torch.autograd.set_multithreading_enabled(False)  # The backward pass is traced here too.
    while True:
        start = time.thread_time()
        model(batch.to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        seconds = time.thread_time() - start
        xm.wait_device_ops()
        yield seconds


if __name__ == "__main__":
    times = {"matmuls": _matmuls, "training": _training}[sys.argv[1]]()
    for _, seconds in zip(sys.stdin, times, strict=False):
        print(seconds, flush=True)
