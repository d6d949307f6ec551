"""The ProcessGroup that torch.distributed talks to.

It is written in Python because torch's C++ collective operators have no XLA kernels: a C++ backend
would be handed CPU copies. Every collective must be overridden, or it falls through to Gloo.
"""

import datetime
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from torch_xla_ext._compat import c10d
from torch_xla_ext.backend import point_to_point
from torch_xla_ext.backend.arguments import ArgumentError, Planner
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.registration import NAME
from torch_xla_ext.backend.work import Work

_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


def _listed(tensors: Any) -> list[Any]:
    """ProcessGroup's methods also take a bare tensor in place of a list of one."""
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _only(items: Any) -> Any:
    items = _listed(items)
    if len(items) != 1:
        raise ArgumentError(f"expected one tensor or list for this process, got {len(items)}")
    return items[0]


def _inner(lists: Sequence[Any]) -> Sequence[torch.Tensor]:
    """The tensors of a list of one list, which may also be empty or not nested."""
    return lists if not lists or isinstance(lists[0], torch.Tensor) else _only(lists)


def _flat(lists: Sequence[Any]) -> list[torch.Tensor]:
    return [tensor for part in lists for tensor in _listed(part)]


def _op(opts: Any) -> Any:
    if opts is None:
        return _SUM
    return (
        dist.ReduceOp(opts)
        if isinstance(opts, dist.ReduceOp.RedOpType)
        else getattr(opts, "reduceOp", opts)
    )


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _seconds(timeout: datetime.timedelta | None) -> float | None:
    return timeout.total_seconds() if timeout and timeout.total_seconds() > 0 else None


class ProcessGroupXlax(dist.ProcessGroup):
    """Any thread may call it. As on other backends, all ranks must keep one order of calls."""

    def __init__(
        self, engine: Engine, connect: Callable[[], Engine], on_shutdown: Callable[[Engine], None]
    ) -> None:
        super().__init__(engine.rank, len(engine.ranks))
        c10d.attach_gloo(self, engine.gloo)
        self.engine = engine
        self._connect, self._on_shutdown = connect, on_shutdown
        self._owner = threading.current_thread()
        self._side: Engine | None = None
        self._side_lock = threading.Lock()
        self._batch: list[Work] | None = None

    def engine_for_thread(self) -> Engine:
        """Objects and barriers from other threads than the group's creator have their own order.

        `torch.distributed.checkpoint.async_save` needs this: it gathers objects in the background
        while the training loop goes on reducing gradients.
        """
        if threading.current_thread() is self._owner or c10d.backward_pass() is not None:
            return self.engine
        with self._side_lock:
            if self._side is None:
                self._side = self._connect()
                self._side.guard.timeout = self.engine.guard.timeout
            return self._side

    def getBackendName(self) -> str:
        return NAME

    def shutdown(self) -> None:
        for engine in filter(None, (self._side, self.engine)):
            self._on_shutdown(engine)

    def abort(self) -> None:
        for engine in filter(None, (self._side, self.engine)):
            engine.close(finish=False)
        self.shutdown()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        for engine in filter(None, (self._side, self.engine)):
            engine.guard.timeout = timeout.total_seconds()

    def _run(self, name: str, plan: Planner, result: Any, opts: Any) -> Work:
        return self._noted(
            self.engine.collective(name, plan, result, getattr(opts, "asyncOp", True))
        )

    def _each(self, run: Callable[..., Work], outputs: Any, inputs: Any, opts: Any) -> Work:
        works = [run(output, tensor, opts) for output, tensor in zip(outputs, inputs, strict=True)]
        return Work.of_all(works, outputs)

    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        opts = op if opts is None else opts
        return self._run(
            "all_reduce",
            lambda check: check.all_reduce([_only(tensors)], _op(opts)),
            _listed(tensors),
            opts,
        )

    def allreduce_coalesced(self, tensors: Any, opts: Any = None) -> Work:
        return self._run(
            "all_reduce_coalesced",
            lambda check: check.all_reduce(tensors, _op(opts)),
            tensors,
            opts,
        )

    def reduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        reduction = _op(op if isinstance(opts, int) else opts)
        return self._run(
            "reduce",
            lambda check: check.all_reduce([_only(tensors)], reduction, _root(opts)),
            _listed(tensors),
            opts,
        )

    def broadcast(self, tensors: Any, opts: Any = None, root: int = 0) -> Work:
        opts = root if opts is None else opts
        return self._run(
            "broadcast",
            lambda check: check.broadcast([_only(tensors)], _root(opts)),
            _listed(tensors),
            opts,
        )

    def allgather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._run(
            "all_gather",
            lambda check: check.all_gather(_inner(outputs), _only(tensors)),
            _flat(outputs),
            opts,
        )

    def allgather_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._run(
            "all_gather_coalesced",
            lambda check: check.all_gather_coalesced(outputs, tensors),
            _flat(outputs),
            opts,
        )

    def _allgather_base(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self._run(
            "all_gather_into_tensor",
            lambda check: check.all_gather_into_tensor(output, tensor),
            [output],
            opts,
        )

    def allgather_into_tensor_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._each(self._allgather_base, outputs, tensors, opts)

    def gather(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._run(
            "gather",
            lambda check: check.gather(_inner(outputs), _only(tensors), _root(opts)),
            _flat(outputs),
            opts,
        )

    def scatter(self, tensors: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(
            "scatter",
            lambda check: check.scatter(_only(tensors), _inner(inputs), _root(opts)),
            _listed(tensors),
            opts,
        )

    def reduce_scatter(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(
            "reduce_scatter",
            lambda check: check.reduce_scatter(_only(outputs), _inner(inputs), _op(opts)),
            _listed(outputs),
            opts,
        )

    def _reduce_scatter_base(self, output: Any, tensor: Any, opts: Any = None) -> Work:
        return self._run(
            "reduce_scatter_tensor",
            lambda check: check.reduce_scatter_tensor(output, tensor, _op(opts)),
            [output],
            opts,
        )

    def reduce_scatter_tensor_coalesced(self, outputs: Any, tensors: Any, opts: Any = None) -> Work:
        return self._each(self._reduce_scatter_base, outputs, tensors, opts)

    def alltoall(self, outputs: Any, inputs: Any, opts: Any = None) -> Work:
        return self._run(
            "all_to_all", lambda check: check.all_to_all(outputs, inputs), outputs, opts
        )

    def alltoall_base(
        self, output: Any, tensor: Any, receive: Any, send: Any, opts: Any = None
    ) -> Work:
        return self._run(
            "all_to_all_single",
            lambda check: check.all_to_all_single(output, tensor, receive, send),
            [output],
            opts,
        )

    def barrier(self, opts: Any = None, timeout: Any = None) -> Work:
        return self._barrier(getattr(opts, "asyncOp", True), getattr(opts, "timeout", timeout))

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        """Every barrier names all the ranks that miss it."""
        self._barrier(False, timeout)

    def _barrier(self, background: bool, timeout: datetime.timedelta | None) -> Work:
        engine = self.engine_for_thread()
        return engine.barrier(background, _seconds(timeout), flush=engine is self.engine)

    def send(self, tensors: Any, peer: int, tag: int = 0) -> Work:
        return self._noted(point_to_point.send(self.engine, tensors, peer, tag))

    def recv(self, tensors: Any, peer: int, tag: int = 0) -> Work:
        return self._noted(point_to_point.receive(self.engine, tensors, peer, tag))

    def recv_anysource(self, tensors: Any, tag: int = 0) -> Work:
        return self._noted(point_to_point.receive(self.engine, tensors, None, tag))

    # `_coalescing_manager(device=...)` brackets calls with these, and waits for them as one.

    def _start_coalescing(self, device: Any) -> None:
        self._batch = []

    def _end_coalescing(self, device: Any) -> Work:
        works, self._batch = self._batch or [], None
        return Work.of_all(works, [])

    def _noted(self, work: Work) -> Work:
        if self._batch is not None:
            self._batch.append(work)
        return work
