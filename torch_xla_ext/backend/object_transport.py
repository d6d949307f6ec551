"""Runs one object collective, by submitting each of its uint8 frames as an op."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from torch_xla_ext.backend import ops
from torch_xla_ext.backend.decision import Op
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.backend.work import Work
from torch_xla_ext.errors import CollectiveError, also_like, name_ranks, ranks_by_text
from torch_xla_ext.guard.agreement import Terms
from torch_xla_ext.guard.calls import Call, call_site
from torch_xla_ext.objects import payload
from torch_xla_ext.objects.exchange import Exchange, SendError
from torch_xla_ext.schedule.scheduler import Flush
from torch_xla_ext.transport.routing import Route
from torch_xla_ext.transport.transfer import Transfer

Move = Callable[[Exchange], list[np.ndarray]]


class ObjectTransport:
    """The ranks agree on the call with its first frame. `route` can keep it on the host."""

    def __init__(self, engine: Engine, name: str, detail: str, route: Route | None) -> None:
        self.rank, self.size = engine.members.rank, engine.members.size
        self._engine, self._route = engine, route
        self._call = Call(name, call_site(), detail)
        # The pending graph is left alone, unless a peer may be waiting for a collective in it.
        self._flush = Flush.NOTHING if route else Flush.COLLECTIVES

    def run(self, move: Move, limit: int) -> list[Any]:
        engine = self._engine
        with engine.turn:
            with engine.guard.watching(self._call, local=True):
                try:
                    payloads = move(exchange := Exchange(self, limit))
                except SendError as error:
                    reasons = {engine.members.ranks[r]: why for r, why in error.reasons.items()}
                    sides = ranks_by_text(reasons.items())
                    causes = [f"{name_ranks(ranks)} {why}" for why, ranks in sides.items()]
                    message = f"{self._call} failed: {'; '.join(causes)}"
                    raise also_like(error.__cause__, message, reasons) from error.__cause__
            return self._unpickle(payloads, engine.options.checks and not exchange.is_plain)

    def _unpickle(self, payloads: list[np.ndarray], tells: bool) -> list[Any]:
        """If a rank cannot, say because it lacks a class, the call fails on all that it `tells`."""
        engine, call = self._engine, self._call
        try:
            items = [payload.load(data.data) for data in payloads]
        except Exception as error:
            reason = f"could not unpickle an object: {type(error).__name__}: {error}"
            try:
                if tells:
                    engine.submit(Op(call, refusal=reason))
                me = engine.members.global_rank
                raise CollectiveError(f"{call} failed: rank {me} {reason}", [me])
            except CollectiveError as failure:
                raise also_like(error, str(failure), failure.culprits) from error
        if tells:
            engine.submit(Op(call))
        return items

    def _submit(
        self,
        row: ops.Row,
        data: np.ndarray,
        size: int,
        root: int | None,
        keep: bool,
        async_op: bool = False,
        claim: int = 0,
    ) -> Work:
        """Run one collective on a flat array. Its result has `size` bytes."""
        result, width = torch.empty(size, dtype=torch.uint8, device="cpu"), min(len(data), size)
        slots = (width,) * (len(data) // width), (width,) * (size // width)
        transfer = Transfer(
            [torch.from_numpy(data)],
            [result],
            *slots,
            root=root,
            keep=keep,
            lowering=row.lowering,
            on_host=row.on_host,
        )
        is_later_step = bool(self._call.number)
        proposals = self._engine.proposals_of(row.name, slots, claim, is_later_step)
        op = Op(
            self._call,
            transfer,
            self._flush,
            self._route,
            result,
            async_op,
            claim=claim,
            proposals=proposals,
        )
        self._call = (work := self._engine.submit(op)).call
        return work

    def all_gather_or_sizes(self, row: np.ndarray, size: int) -> np.ndarray | tuple[int, int]:
        claim = max(size, len(row)) if self._engine.options.checks else 0
        work = self._submit(ops.allgather, row, self.size * len(row), None, True, claim=claim)
        if isinstance(result := work.result(), Terms):
            return result.narrowest, result.width
        return result.numpy().reshape(self.size, -1)

    def all_gather(self, row: np.ndarray, keep: bool) -> np.ndarray:
        work = self._submit(ops.allgather, row, self.size * len(row), None, keep)
        return work.result().numpy().reshape(self.size, -1)

    def all_gather_each(self, rows: Iterable[np.ndarray], keep: bool) -> Iterator[np.ndarray]:
        works = (
            self._submit(ops.allgather, row, self.size * len(row), None, keep, async_op=True)
            for row in rows
        )
        # The device moves one piece while the host copies the one before it.
        for work, _ in itertools.pairwise(itertools.chain(works, [None])):
            assert work is not None
            yield work.result().numpy().reshape(self.size, -1)

    def broadcast(self, row: np.ndarray, root: int, keep: bool) -> np.ndarray:
        return self._submit(ops.broadcast, row, len(row), root, keep).result().numpy()

    def scatter(self, rows: np.ndarray, root: int) -> np.ndarray:
        work = self._submit(ops.scatter, rows.reshape(-1), rows.shape[1], root, True)
        return work.result().numpy()
