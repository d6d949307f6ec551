"""The one path of every call: decide, prepare, agree, start, wait."""

import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext._compat import autograd, xla
from torch_xla_ext.backend.arguments import ArgumentError, Members
from torch_xla_ext.backend.callers import Calling
from torch_xla_ext.backend.decision import Op, State
from torch_xla_ext.backend.observers import observed
from torch_xla_ext.backend.ops import Row
from torch_xla_ext.backend.proposal import Proposal
from torch_xla_ext.backend.signatures import KEPT, Signatures
from torch_xla_ext.backend.work import Work, wait_and_finish
from torch_xla_ext.bootstrap import addresses, handshake
from torch_xla_ext.errors import CollectiveArgumentError, CollectiveError, also_like, name_ranks
from torch_xla_ext.guard.agreement import DIFFERENT, LATE, NO_RUNTIME, Terms
from torch_xla_ext.guard.calls import Call, call_site
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.options import Options
from torch_xla_ext.schedule.rank import Rank
from torch_xla_ext.schedule.scheduler import Flush, Scheduler, Tracing
from torch_xla_ext.transport import gloo, routing
from torch_xla_ext.transport.device import Device, DeviceFlight
from torch_xla_ext.transport.host import Host
from torch_xla_ext.transport.messages import Messages
from torch_xla_ext.transport.routing import Router
from torch_xla_ext.transport.transfer import (
    OVER,
    Flight,
    FutureFlight,
    Local,
    Transfer,
)
from torch_xla_ext.utils.futures import SerialExecutor, arrives, in_background

log = logging.getLogger("torch_xla_ext")

# How long a rank with wrong arguments waits to tell the others, before it raises and maybe exits.
_REFUSAL_SECONDS = 1.0


class _Turn:
    """Keeps other threads' collectives out of a group. Its own background thread needs no turn."""

    def __init__(self, rank: Rank, guard: Guard, executor: SerialExecutor, lock: Any) -> None:
        self._rank, self._guard, self._executor, self._lock = rank, guard, executor, lock

    def __enter__(self) -> None:
        if self._lock and threading.get_ident() != self._executor.thread_id:
            self._lock.acquire()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._lock and threading.get_ident() != self._executor.thread_id:
            self._lock.release()
        if isinstance(error, CollectiveError) and self._guard.failed:
            self._rank.scheduler.abandon_collectives(error)
            self._rank.failures.raise_unreported()  # This rank's own failure is the cause.
            self._rank.in_flight.doubt(error)


class Engine:
    """One ordered stream of collectives among a set of ranks. Threads take turns in it."""

    def __init__(
        self,
        owner: Rank,
        store: dist.Store,
        label: str,
        members: Members,
        timeout: float,
        options: Options,
        world: Router | None,
    ) -> None:
        """`store` is fresh from `handshake.meet`. `world` is the default group's router."""
        rank, ranks, size = members.rank, members.ranks, members.size
        self.rank, self.members, self.options = owner, members, options
        scheduler = owner.scheduler
        scheduler.has_unchecked |= not options.checks
        address = handshake.choose_address(store, rank, size)
        # A peer may be reading a traced result, which waits for this rank to launch its graph.
        self.guard = Guard(
            store, label, rank, ranks, address, timeout, scheduler.flush_for_peer, owner.activity
        )
        self.finish = functools.partial(wait_and_finish, owner.failures, self.guard)
        self.router = Router(world, options.subgroups_on_device)
        listener = addresses.listen(address)
        mine = routing.own_replica(owner), listener.getsockname()[1]
        replicas, ports = zip(*handshake.exchange(store, "replica", rank, size, mine), strict=True)
        self._learn(replicas)
        peers = self.guard.peers
        endpoints = [(host, port) for (host, _), port in zip(peers.beacons, ports, strict=True)]
        self.host = Host(rank, size, Messages(rank, ranks, listener, endpoints, peers.token))
        self.address = address
        self._executor = SerialExecutor("xlax-async")
        self._unfinished: concurrent.futures.Future[Any] | None = None
        self.turn = _Turn(owner, self.guard, self._executor, threading.RLock())
        self._no_turn = _Turn(owner, self.guard, self._executor, None)  # For messages.
        self._caller = members.global_rank, os.getpid()
        self._signatures = Signatures(members)
        # Gives the `proposals` for an op that is no row's, by a signature of its maker's choice.
        self.proposals_of: Callable[..., dict[Any, Any]] = functools.lru_cache(KEPT)(lambda *_: {})
        # What torch takes for the group's backend. None of our calls uses it.
        self.spare_gloo = gloo.connect(
            dist.PrefixStore("gloo", store), rank, size, address, timeout, lazy=True
        )
        # Rank 0 may host the store, so it must not leave before all are through with it.
        self.guard.agree(Call("init_process_group", call_site(), repr(options)))

    def _learn(self, replicas: Sequence[Any]) -> None:
        self.router.learn(replicas)
        if (route := self.router.route) and route.on_device:
            self._device = Device(self.rank, route)
            self.rank.completion.start()  # Now, since Python 3.12 starts no thread at exit.

    def close(self, *, finish: bool = True) -> None:
        if finish and self._unfinished:
            arrives(self._unfinished, self.guard.timeout)
        if finish:  # A peer would blame this rank for leaving before its device has done its part.
            try:
                with self.rank.failures.leaving_unreported():
                    self.rank.in_flight.wait()
            except RuntimeError as error:
                log.error("xlax: %s", error)
        self.guard.close()
        self._executor.close()
        self.host.close(abort=self.guard.failed or not finish)

    def calling(self, name: str) -> contextlib.AbstractContextManager[None]:
        """The context for a whole call that is no row's. It may submit several ops."""
        calling = Calling((name, *self._caller))
        is_observed = autograd.is_profiling() or autograd.count_dispatch_modes()
        return _both(calling, observed(name, self.guard)) if is_observed else calling

    def run(
        self, row: Row, args: tuple[Any, ...], kwargs: dict[str, Any], *, functional: bool = False
    ) -> Work:
        """Make a call of this row. If the arguments are wrong, it fails on all ranks."""
        with Calling((row.name, *self._caller)):
            try:
                op = self._signatures.op(row, args, kwargs)
            except Exception as error:
                self.refuse(row.name, error, collective=row.lowering is not None)
            if functional:
                op = op._replace(functional=True, async_op=False)
            if not (autograd.is_profiling() or autograd.count_dispatch_modes()):
                return self.submit(op)
            with observed(row.name, self.guard, op.transfer, functional=functional):
                return self.submit(op)

    def submit(self, op: Op) -> Work:
        scheduler = self.rank.scheduler
        mode = (scheduler.tracing(), scheduler.recording, xla.is_eager()) if op.on_xla else ()
        proposal = op.proposals and op.proposals.get((mode, op.functional))
        proposal = proposal or self._propose(op, mode)
        if op.on_xla and not xla.may_execute() and self.options.fuse and proposal.offer.on_device:
            with scheduler.allowing_cuts():
                return self.submit(op)

        self._prepare(op, proposal)
        with self._no_turn if op.is_message else self.turn:
            if not (call := op.call).number:
                call = self.guard.begin(call, collective=proposal.is_numbered)
            if op.flush is Flush.GRAPH_AND_WAIT:
                self._wait_until_idle(op, call)
            if op.async_op and not op.on_xla and self._goes_to_background(op):
                return self._in_background(op, call, proposal)
            if self._executor.is_used:
                self._await_background(op, call)
            terms = self._agree(op, call, proposal)
            if op.claim and _is_outgrown(op, terms):
                return Work(terms, call, OVER, self.finish)
            flight = self._follow(op, call, self._start(op, call, proposal, terms))
        return Work(op.result, call, flight, self.finish)

    def _propose(self, op: Op, mode: tuple[Any, ...]) -> Proposal:
        group = self.members.size, self.options, self.router.route
        proposal = Proposal(op, State(*group, *mode)._replace(functionalizes=xla.functionalizes()))
        if op.proposals is not None and not proposal.seeks_route:
            op.proposals[mode, op.functional] = proposal
        return proposal

    def _prepare(self, op: Op, proposal: Proposal) -> None:
        """Launch what the op needs launched. A failure here reaches the other ranks too."""
        failures, scheduler = self.rank.failures, self.rank.scheduler
        transfer, offer = op.transfer, proposal.offer
        scheduler.has_recorded |= offer.replayed
        try:
            failures.raise_unreported()
            if failures.may_be_stuck and (
                op.flush is Flush.GRAPH_AND_WAIT or (transfer and offer.on_device)
            ):
                failures.require_free_device()
            if transfer and op.on_xla and not offer.on_device and offer.flush is Flush.GRAPH:
                _refuse_sharded(scheduler, transfer)
            scheduler.prepare(offer.flush, transfer.sources if transfer else (), proposal.groups)
        except Exception as error:
            self.refuse(op.call.name, error, collective=not op.is_message)

    def _wait_until_idle(self, op: Op, call: Call) -> None:
        if not op.timeout:  # A stuck call is then named, and not this one.
            self.rank.in_flight.wait()
        self.finish(call, FutureFlight(in_background(xla.wait_for_device)), deadline=op.timeout)
        self.rank.in_flight.wait()

    def _await_background(self, op: Op, call: Call) -> None:
        if not op.is_message and (backlog := self._executor.backlog()):
            self.finish(call, FutureFlight(backlog))

    def _agree(self, op: Op, call: Call, proposal: Proposal) -> Terms:
        """Make sure that all ranks make this call, and settle its padding and its mode."""
        if not proposal.agrees:
            return proposal.terms
        while True:
            mine = proposal.terms
            if proposal.compares_pending:
                mine = Terms(*mine[:-1], self.rank.scheduler.pending_hash())
            terms = self.guard.agree(call, mine, proposal.splits, op.refusal, op.timeout)
            # A rank that had to wait may have launched since it said what is pending.
            if terms.pending in (0, DIFFERENT) or not terms.flags & LATE:
                break
        if proposal.seeks_route and not (self.router.route or terms.flags & NO_RUNTIME):
            # The runtimes have started since the group was made.
            self._learn(self.guard.share(call, routing.own_replica(self.rank)))
        return terms

    def _start(self, op: Op, call: Call, proposal: Proposal, terms: Terms) -> Flight:
        if (transfer := op.transfer) is None:
            return OVER
        found = self.router.route if proposal.seeks_route else None
        (route, on_device, flush, fused, replayed), plan = proposal.settle(op, terms, found)
        if log.isEnabledFor(logging.DEBUG) and not op.call.number:
            how = (", fused" if fused else ", isolated") if on_device and op.on_xla else ""
            log.debug('xlax: %s in group "%s" takes the %s%s', call, self.guard.label, route, how)
        if replayed and not fused and self.members.size > 1:
            raise CollectiveArgumentError(
                f"{call} takes the {route}. torch.compile would record its first result as a "
                "constant; call it outside the compiled function.",
                [self.members.global_rank],
            )
        if not (terms.width or op.is_message):
            return OVER
        scheduler = self.rank.scheduler
        try:
            if flush is not Flush.NOTHING:
                scheduler.prepare(flush, transfer.sources)
            transport = self._device if on_device else self._on_host(op, call)
            flight = transport.start(transfer, plan)
            if fused:
                if self.options.checks and not replayed:
                    self.rank.in_flight.add_traced(self.guard, call)
            elif op.on_xla and on_device:
                if proposal.state.tracing is Tracing.ALIKE:
                    scheduler.flush()  # What only some ranks stored must not be in the next graph.
                else:
                    scheduler.note_idle()
            return flight
        except BaseException as error:
            peers = [transfer.root] if op.is_message and transfer.root is not None else None
            self.guard.fail(call, peers, True, error)
            raise

    def _on_host(self, op: Op, call: Call) -> Host | Local:
        if op.is_message:
            return self.host
        if self.members.size == 1:
            return Local()
        if self.host.gloo is None:  # Only now, since it opens a socket to every other rank.
            self.host.gloo = gloo.connect_without_store(
                *(self.members.rank, self.members.size, self.address, self.guard.timeout),
                share=functools.partial(self.guard.share, call),
                wait=functools.partial(self.guard.wait, call),
            )
        return self.host

    def _follow(self, op: Op, call: Call, flight: Flight) -> Flight:
        """Wait for a transfer if the caller needs that now. Returns what its Work must wait for."""
        if flight is OVER or op.is_message:
            return flight
        if isinstance(flight, DeviceFlight):
            if op.on_xla:
                if self.options.checks:
                    self.rank.in_flight.add(flight.read, self.guard, call)
                return flight if op.async_op else OVER
            self.rank.in_flight.wait()  # They run first, so one that is stuck is the one to name.
            if op.async_op:
                flight.start_reading()
                return flight
        # The host route fills its targets on this thread.
        self.finish(call, flight)
        return OVER

    def _goes_to_background(self, op: Op) -> bool:
        if op.is_message or op.call.number:
            return False
        return self.members.size > 1 and not self._executor.is_current_thread()

    def _in_background(self, op: Op, call: Call, proposal: Proposal) -> Work:
        """Agree, start and wait on the group's own thread, which also keeps the deadline."""

        def run() -> None:
            self.finish(call, self._start(op, call, proposal, self._agree(op, call, proposal)))

        def finish(call: Call, flight: Flight, patience: float | None) -> None:
            # Only this thread can launch those.
            if patience or self.rank.scheduler.has_collectives():
                self.guard.wait(call, flight.wait, patience=patience, notice_departures=False)
            flight.finish()

        flight = FutureFlight(self._executor.submit(run))
        self._unfinished = flight.future
        flight.on_end = lambda then: flight.future.add_done_callback(lambda _: then())
        return Work(op.result, call, flight, finish)

    def refuse(self, name: str, error: Exception, *, collective: bool = True) -> NoReturn:
        """This rank cannot make a call. Tell the ranks that do make it, and raise."""
        me, tells = self.members.global_rank, collective and self.options.checks
        is_argument = isinstance(error, ArgumentError)
        reason = str(error) if is_argument else f"{type(error).__name__}: {error}"
        if isinstance(error, torch.OutOfMemoryError) and self.guard.failed:
            raise error
        call = self.guard.begin(Call(name, call_site()), collective=tells)
        if tells:
            arrives(
                self._executor.submit(lambda: self.guard.refuse(call, reason)), _REFUSAL_SECONDS
            )
        message = f"{name} at {call.site} failed on {name_ranks([me])}: {reason}"
        if is_argument:
            raise CollectiveArgumentError(message, [me]) from None
        if isinstance(error, torch.OutOfMemoryError):
            raise also_like(error, message, [me]) from error
        raise CollectiveError(message, getattr(error, "culprits", None) or [me]) from error


@contextlib.contextmanager
def _both(outer: Any, inner: Any) -> Iterator[None]:
    with outer, inner:
        yield


def _is_outgrown(op: Op, terms: Terms) -> bool:
    """Whether some rank has claimed a larger slot than the transfer's."""
    return bool(op.transfer and terms.width > op.transfer.send[0])


def _refuse_sharded(scheduler: Scheduler, transfer: Transfer) -> None:
    if not xr.is_spmd():
        return
    given = *transfer.sources, *transfer.targets
    tensors = [getattr(tensor, "global_tensor", tensor) for tensor in given]  # XLAShardedTensor
    scheduler.flush(tensors)  # A result's sharding is known only once it is compiled.
    if any(map(xla.is_sharded, tensors)):
        raise ArgumentError(
            "expected a tensor that this process holds whole, got one that SPMD has sharded over "
            "the devices. Its value is already global, so compute on it directly, or pass .cpu()"
        )
