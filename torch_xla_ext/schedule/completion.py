"""Finds out when launched programs end, and frees a device on which one never does."""

import functools
from concurrent.futures import Future

import torch

from torch_xla_ext._compat import xla
from torch_xla_ext.utils.futures import SerialExecutor, arrives


class Completion:
    """Waits for programs by reading an output of each, on one thread, as they run in order.

    Only a read reports a failed execution, and a read can be neither timed out nor interrupted.
    torch_xla's completion callback is no substitute: it needs the GIL on one of the runtime's
    threads, and torch_xla holds the GIL in several of its waits for those threads.
    """

    def __init__(self) -> None:
        self.reader = SerialExecutor("xlax-reader")

    def read(self, output: torch.Tensor) -> Future[list[torch.Tensor]]:
        """A future of the CPU copy of an output that nothing else uses."""
        return self.reader.submit(functools.partial(xla.download_launched, [output]))

    def drain(self, grace: float | None) -> None:
        """Wait for every read, since one that returns during shutdown aborts the process."""
        if (end := self.reader.backlog()) and not arrives(end, grace):
            abort_collectives("the process is exiting")
            end.result()


def execution_counts() -> tuple[int, int]:
    """How many programs were launched and how many finished, since the metrics were cleared."""

    def samples(*names: str) -> int:
        return sum((xla.metric(name) or [0])[0] for name in names)

    finished = samples("ExecuteTime", "EagerOpExecuteTime", "ExecuteReplicatedTime")
    lazy = sum(xla.counter(name) or 0 for name in ("ExecuteComputation", "ExecuteReplicated"))
    return lazy + samples("RunCachedGraphInputData"), finished


def abort_collectives(reason: str) -> None:
    """Free a stalled device, if its plugin offers a way. The TPU's does not."""
    if abort := getattr(xla.plugin(), "abort_collectives", None):
        abort(reason)
