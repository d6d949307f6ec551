"""The ProcessGroup that torch.distributed talks to.

It is written in Python because torch's C++ collective operators have no XLA kernels: a C++ backend
would be handed CPU copies. Every collective must be overridden, or it falls through to Gloo.
"""

import datetime
import functools
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import autograd, c10d, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.backend import ops
from torch_xla_ext.backend.decision import Op
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.work import Work
from torch_xla_ext.guard.calls import Call, call_site
from torch_xla_ext.options import NAME
from torch_xla_ext.schedule.scheduler import Flush


class ProcessGroupXlax(dist.ProcessGroup):
    """Besides the methods here, it has one for each row of `ops.TABLE`, such as `allreduce`.

    Any thread may call it. As on other backends, all ranks must keep one order of calls.
    """

    supports_splitting = False  # Or torch would split NCCL's way. `dist.split_group` works.

    def __init__(
        self, engine: Engine, connect: Callable[[], Engine], on_shutdown: Callable[[Engine], None]
    ) -> None:
        super().__init__(engine.members.rank, engine.members.size)
        c10d.attach_gloo(self, engine.spare_gloo)
        self.engine = engine
        self.splits = itertools.count()
        self._connect, self._on_shutdown = connect, on_shutdown
        self._owner, self._pid = threading.current_thread(), os.getpid()
        self._side: Engine | None = None
        self._side_lock = threading.Lock()
        self._batch: list[Work] | None = None

    def engine_for_thread(self) -> Engine:
        """Objects and barriers from other threads than the group's creator have their own order.

        `torch.distributed.checkpoint.async_save` needs this: it gathers objects in the background
        while the training loop goes on reducing gradients.
        """
        if threading.current_thread() is self._owner or autograd.in_backward():
            return self.engine
        with self._side_lock:
            if self._side is None:
                self._side = self._connect()
                self._side.guard.timeout = self.engine.guard.timeout
            return self._side

    def _engines(self) -> list[Engine]:
        """None in a forked child, which lacks their threads and shares their sockets."""
        return [*filter(None, (self._side, self.engine))] if os.getpid() == self._pid else []

    def getBackendName(self) -> str:
        return NAME

    def _get_backend(self, device: torch.device) -> Any:
        """The group is its own backend for XLA tensors."""
        return self if device.type == "xla" else super()._get_backend(device)

    @opaque
    def shutdown(self) -> None:
        for engine in self._engines():
            self._on_shutdown(engine)

    def abort(self) -> None:
        for engine in self._engines():
            engine.close(finish=False)
        self.shutdown()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        for engine in self._engines():
            engine.guard.timeout = timeout.total_seconds()

    @opaque
    def run(self, row: ops.Row, *args: Any, **kwargs: Any) -> Work:
        work = self.engine.run(row, args, kwargs)
        if self._batch is not None:
            self._batch.append(work)
        return work

    @opaque
    def _each(self, row: ops.Row, outputs: Any, inputs: Any, opts: Any) -> Work:
        pairs = zip(outputs, inputs, strict=True)
        return Work.of_all([self.run(row, *pair, opts) for pair in pairs], outputs)

    def allgather_into_tensor_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._each(ops._allgather_base, outputs, tensors, opts)

    def reduce_scatter_tensor_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._each(ops._reduce_scatter_base, outputs, tensors, opts)

    @opaque
    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        return self._barrier(getattr(opts, "asyncOp", True), getattr(opts, "timeout", timeout))

    @opaque
    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that miss it."""
        self._barrier(False, timeout)

    def _barrier(self, async_op: bool, timeout: datetime.timedelta | None) -> Work:
        """Launch this rank's pending work, wait for its device, then meet on the host."""
        seconds = timeout.total_seconds() if timeout and timeout.total_seconds() > 0 else None
        op = Op(Call("barrier", call_site()), result=[], async_op=async_op, timeout=seconds)
        with self.engine.calling("barrier"):
            engine = self.engine_for_thread()
            owns_device = engine is self.engine and xla.runtime_started()
            return engine.submit(op._replace(flush=Flush.GRAPH_AND_WAIT) if owns_device else op)

    # `_coalescing_manager(device=...)` brackets calls with these, and waits for them as one.

    def _start_coalescing(self, device: Any) -> None:
        self._batch = []

    @opaque
    def _end_coalescing(self, device: Any) -> Work:
        works, self._batch = self._batch or [], None
        return Work.of_all(works, [])


for _row in ops.TABLE:
    setattr(
        ProcessGroupXlax, _row.check.__name__, functools.partialmethod(ProcessGroupXlax.run, _row)
    )
