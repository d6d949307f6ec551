"""What the corrections to torch_xla add to the host time of a training step.

Three processes trace the same step on torch_xla's own CPU device: one with stock torch_xla, one
with only the hooks in its graph executor, and one with all corrections. They take turns step by
step, so that they share the machine's noise. Only the tracing thread's CPU time counts.
"""

import multiprocessing
import operator
import os
import statistics
import time
from multiprocessing.connection import Connection

VARIANTS = ("stock", "graph key, donation and reads", "all corrections")
WARM_UP, STEPS = 5, 300


def serve(variant: str, pipe: Connection) -> None:
    autoload = str(int(variant == "all corrections"))
    os.environ.update(PJRT_DEVICE="CPU", TORCH_DEVICE_BACKEND_AUTOLOAD=autoload)
    import torch
    import torch_xla

    if variant == VARIANTS[1]:
        from torch_xla_ext._compat import _executor

        _executor.install(torch_xla._XLAC.__file__)
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, activation="gelu")
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False).to("xla")
    optimizer, batch = torch.optim.AdamW(model.parameters()), torch.randn(8, 2, 16)
    torch.autograd.set_multithreading_enabled(False)  # The backward pass is traced here too.
    while pipe.recv():
        start = time.thread_time()
        model(batch.to("xla")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()
        seconds = time.thread_time() - start
        torch_xla.sync(wait=True)
        pipe.send(seconds)


def main() -> None:
    os.environ.update(OMP_NUM_THREADS="1", TPU_SKIP_MDS_QUERY="1")
    pipes = {}
    for variant in VARIANTS:
        pipes[variant], theirs = multiprocessing.Pipe()
        multiprocessing.Process(target=serve, args=(variant, theirs), daemon=True).start()
    times: dict[str, list[float]] = {variant: [] for variant in VARIANTS}
    for _ in range(WARM_UP + STEPS):
        for variant, pipe in pipes.items():
            pipe.send(True)
            times[variant].append(pipe.recv())
    stock = times["stock"][WARM_UP:]
    print(f"stock: {1000 * statistics.median(stock):.1f} ms")
    for variant in VARIANTS[1:]:
        ratios = map(operator.truediv, times[variant][WARM_UP:], stock)
        print(f"{variant}: {statistics.median(ratios):.3f}")


if __name__ == "__main__":
    main()
