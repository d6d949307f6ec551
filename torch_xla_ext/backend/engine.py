"""The one path of every call: decide, prepare, agree, start, wait."""

import concurrent.futures
import contextlib
import functools
import logging
import os
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.backend.arguments import ArgumentError, Members
from torch_xla_ext.backend.callers import Calling
from torch_xla_ext.backend.decision import Decision, Op, State, decide
from torch_xla_ext.backend.ops import Row
from torch_xla_ext.backend.work import Work, wait_and_finish
from torch_xla_ext.bootstrap import addresses, handshake
from torch_xla_ext.errors import CollectiveArgumentError, CollectiveError, also_like, name_ranks
from torch_xla_ext.guard.agreement import DIFFERENT, ISOLATED, LATE, NO_RUNTIME, Terms
from torch_xla_ext.guard.calls import Call, Operands, call_site
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.hlo.lowering import ALL_TO_ALL
from torch_xla_ext.options import Options
from torch_xla_ext.schedule.rank import Rank
from torch_xla_ext.schedule.scheduler import Flush, Scheduler, Tracing
from torch_xla_ext.transport import gloo, routing
from torch_xla_ext.transport.device import Device, DeviceFlight
from torch_xla_ext.transport.host import Host
from torch_xla_ext.transport.messages import Messages
from torch_xla_ext.transport.routing import Route, Router
from torch_xla_ext.transport.transfer import (
    OVER,
    Flight,
    FutureFlight,
    Local,
    Plan,
    Transfer,
    shapes,
)
from torch_xla_ext.utils.futures import SerialExecutor, arrives, in_background

log = logging.getLogger("torch_xla_ext")

# How long a rank with wrong arguments waits to tell the others, before it raises and maybe exits.
_REFUSAL_SECONDS = 1.0
_AS_IT_IS = contextlib.nullcontext()


class _Turn:
    """Keeps other threads' collectives out of a group."""

    def __init__(self, rank: Rank, guard: Guard, lock: Any) -> None:
        self._rank, self._guard, self._lock = rank, guard, lock

    def __enter__(self) -> None:
        if self._lock:
            self._lock.acquire()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._lock:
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
        self._turn = _Turn(owner, self.guard, threading.RLock())
        self._no_turn = _Turn(owner, self.guard, None)
        self._pid = os.getpid()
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

    def calling(self, name: str) -> Calling:
        """The context for a whole call of the user's, which may submit several ops."""
        return Calling(name, self.members.global_rank, self._pid)

    def check(self, row: Row, *args: Any, **kwargs: Any) -> Op:
        """The op for a call of this row. If the arguments are wrong, it fails on all ranks."""
        try:
            detail, transfer, result, opts, own = row.check(self.members, *args, **kwargs)
        except Exception as error:
            self.refuse(row.name, error, collective=row.lowering is not None)
        on_xla = transfer.on_xla
        sizes = shapes(transfer.sources), shapes(transfer.targets)
        operands = Operands(transfer.sources[0].dtype, *sizes, transfer.root)
        return Op(
            Call(row.name, call_site(), detail, own, operands),
            Transfer._make((*transfer[:-2], row.lowering, row.on_host)),
            Flush.GRAPH if on_xla else Flush.NOTHING,
            routing.MESSAGE if row.lowering is None else None if on_xla else routing.CPU,
            result,
            getattr(opts, "asyncOp", True),
            on_xla=on_xla,
            is_message=row.lowering is None,
        )

    def submit(self, op: Op) -> Work:
        state = self._state(op)
        offer = decide(op, state)
        with self._cutting(op, offer):
            self._prepare(op, offer)
            with self.turn(op.is_message):
                call = self._begin(op, offer)
                if op.async_op and self._goes_to_background(op):
                    return self._in_background(op, call, state, offer)
                self._await_background(op, call)
                terms = self._agree(op, call, offer)
                flight = self._follow(op, call, self._start(op, call, state, terms))
        return Work(terms if _is_outgrown(op, terms) else op.result, call, flight, self.finish)

    def _state(self, op: Op) -> State:
        group = self.members.size, self.options, self.router.route
        if not op.on_xla:
            return State(*group)
        scheduler = self.rank.scheduler
        return State(
            *group, scheduler.tracing(), scheduler.recording, xla.is_eager(), xla.functionalizes()
        )

    def _cutting(self, op: Op, offer: Decision) -> contextlib.AbstractContextManager[None]:
        if op.on_xla and not xla.may_execute() and self.options.fuse and offer.on_device:
            return self.rank.scheduler.allowing_cuts()
        return _AS_IT_IS

    def _prepare(self, op: Op, offer: Decision) -> None:
        """Launch what the op needs launched. A failure here reaches the other ranks too."""
        failures, scheduler, transfer = self.rank.failures, self.rank.scheduler, op.transfer
        scheduler.has_recorded |= offer.replayed
        try:
            failures.raise_unreported()
            if failures.may_be_stuck and (
                op.flush is Flush.GRAPH_AND_WAIT or (transfer and offer.on_device)
            ):
                failures.require_free_device()
            if transfer and op.on_xla and offer.flush is Flush.GRAPH and not offer.on_device:
                _refuse_sharded(scheduler, transfer)
            groups = offer.route.groups if offer.route else ()
            scheduler.prepare(offer.flush, transfer.sources if transfer else (), groups)
        except Exception as error:
            self.refuse(op.call.name, error, collective=not op.is_message)

    def _begin(self, op: Op, offer: Decision) -> Call:
        """Give the call its number. A barrier then waits until the device is idle."""
        if not (call := op.call).number:
            # The ranks never compare a recorded call: one may record a graph that another replays.
            is_recorded = offer.replayed and offer.fused and not self._needs_terms(op)
            call = self.guard.begin(call, collective=not (op.is_message or is_recorded))
        if op.flush is Flush.GRAPH_AND_WAIT:
            if not op.timeout:  # A stuck call is then named, and not this one.
                self.rank.in_flight.wait()
            idle = FutureFlight(in_background(xla.wait_for_device))
            self.finish(call, idle, deadline=op.timeout)
            self.rank.in_flight.wait()
        return call

    def _await_background(self, op: Op, call: Call) -> None:
        if not op.is_message and (backlog := self._executor.backlog()):
            self.finish(call, FutureFlight(backlog))

    def _needs_terms(self, op: Op) -> bool:
        """Whether this rank cannot start the op without hearing from the others."""
        if op.transfer is None or op.transfer.lowering is ALL_TO_ALL:
            return True
        return not (op.route or self.router.route or op.call.number)

    def _agree(self, op: Op, call: Call, offer: Decision) -> Terms:
        """Make sure that all ranks make this call, and settle its padding and its mode."""
        if (transfer := op.transfer) is None:
            return self.guard.agree(call, refusal=op.refusal, timeout=op.timeout)
        slots = (op.claim,) if op.claim else transfer.send + transfer.receive
        # One rank that must launch now, as in DDP's join(), makes all of them launch.
        flags = (0 if offer.fused else ISOLATED) | (0 if xla.runtime_started() else NO_RUNTIME)
        narrowest, width = min(slots), max(slots)
        checked = self.options.checks and call.number and not op.call.number
        if not (checked or self._needs_terms(op)):
            return Terms(narrowest, width, flags)
        splits = (transfer.send, transfer.receive) if transfer.lowering is ALL_TO_ALL else None
        form = transfer.form
        while True:
            compares = offer.fused and self.options.checks
            pending = self.rank.scheduler.pending_hash() if compares else 0
            terms = self.guard.agree(call, Terms(narrowest, width, flags, form, pending), splits)
            # A rank that had to wait may have launched since it said what is pending.
            if terms.pending in (0, DIFFERENT) or not terms.flags & LATE:
                break
        if not (op.route or self.router.route or terms.flags & NO_RUNTIME):
            # The runtimes have started since the group was made.
            self._learn(self.guard.share(call, routing.own_replica(self.rank)))
        return terms

    def _start(self, op: Op, call: Call, state: State, terms: Terms) -> Flight:
        if (transfer := op.transfer) is None:
            return OVER
        route, _, flush, fused, replayed = decide(
            op, state, terms, state.route or self.router.route
        )
        assert route is not None
        if log.isEnabledFor(logging.DEBUG) and not op.call.number:
            how = (", fused" if fused else ", isolated") if route.on_device and op.on_xla else ""
            log.debug('xlax: %s in group "%s" takes the %s%s', call, self.guard.label, route, how)
        if replayed and not fused and self.members.size > 1:
            raise CollectiveArgumentError(
                f"{call} takes the {route}. torch.compile would record its first result as a "
                "constant; call it outside the compiled function.",
                [self.members.global_rank],
            )
        if not (terms.width or op.is_message) or (op.claim and _is_outgrown(op, terms)):
            return OVER
        alike = terms.form != DIFFERENT if terms.form else None
        plan = Plan(call, terms.width, terms.narrowest == terms.width, alike, fused)
        peers = [transfer.root] if op.is_message and transfer.root is not None else None
        scheduler = self.rank.scheduler
        with self.guard.watching(call, peers, local=True):
            if flush is not Flush.NOTHING:
                scheduler.prepare(flush, transfer.sources)
            flight = self._transport(op, call, route).start(transfer, plan)
            if fused:
                if self.options.checks and not replayed:
                    self.rank.in_flight.add_traced(self.guard, call)
            elif op.on_xla and route.on_device:
                if state.tracing is Tracing.ALIKE:
                    scheduler.flush()  # What only some ranks stored must not be in the next graph.
                else:
                    scheduler.note_idle()
            return flight

    def _transport(self, op: Op, call: Call, route: Route) -> Device | Host | Local:
        if route.on_device:
            return self._device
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
        if op.is_message or op.on_xla or op.call.number:
            return False
        return self.members.size > 1 and not self._executor.is_current_thread()

    def _in_background(self, op: Op, call: Call, state: State, offer: Decision) -> Work:
        """Agree, start and wait on the group's own thread, which also keeps the deadline."""

        def run() -> None:
            self.finish(call, self._start(op, call, state, self._agree(op, call, offer)))

        def finish(call: Call, flight: Flight, patience: float | None) -> None:
            # Only this thread can launch those.
            if patience or self.rank.scheduler.has_collectives():
                self.guard.wait(call, flight.wait, patience=patience, notice_departures=False)
            flight.finish()

        flight = FutureFlight(self._executor.submit(run))
        self._unfinished = flight.future
        flight.on_end = lambda then: flight.future.add_done_callback(lambda _: then())
        return Work(op.result, call, flight, finish)

    def turn(self, is_message: bool = False) -> _Turn:
        """A message needs no turn."""
        return self._no_turn if is_message or self._executor.is_current_thread() else self._turn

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


def _is_outgrown(op: Op, terms: Terms) -> bool:
    """Whether some rank has claimed a larger slot than the transfer's."""
    return bool(op.claim and op.transfer and terms.width > op.transfer.send[0])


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
