"""What the warning about slow steps, and the hooks that end steps, cost a healthy job.

They are too cheap to show in the difference between two runs. So one run adds up the CPU time that
the tracing thread spends in them, and compares it with that of its whole steps. Start it with
`xlax run -n 1 benchmarks/watch.py`.
"""

import collections
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext.schedule.rank import current_rank

WARM_UP, STEPS = 5, 300
seconds: dict[str, float] = collections.defaultdict(float)


def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        start = time.thread_time()
        result = function(*args)
        seconds[part] += time.thread_time() - start
        return result

    return call


def main() -> None:
    dist.init_process_group("xlax")
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to("xla")
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 2, 16)
    torch.autograd.set_multithreading_enabled(False)  # The backward pass is traced here too.

    def step() -> None:
        model(batch.to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    steps = current_rank().steps
    steps.after_end = timed("watch", steps.after_end)
    for name in ("before_optimizer", "after_optimizer", "begin_end"):
        setattr(steps, name, timed("ends of steps", getattr(steps, name)))
    for count in (WARM_UP, STEPS):
        seconds.clear()
        for _ in range(count):
            timed("step", step)()
    for part, total in seconds.items():
        print(f"{part}: {1000 * total / STEPS:.3f} ms, {total / seconds['step']:.2%} of a step")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
