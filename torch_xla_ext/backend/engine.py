"""The one path of every call: prepare, agree, route, start, wait."""

import concurrent.futures
import functools
import logging
import os
import threading
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.backend.arguments import ArgumentError, Members
from torch_xla_ext.backend.callers import Calling
from torch_xla_ext.backend.in_flight import in_flight
from torch_xla_ext.backend.ops import Row
from torch_xla_ext.backend.work import Work, wait_and_finish
from torch_xla_ext.bootstrap import addresses, handshake
from torch_xla_ext.errors import CollectiveArgumentError, CollectiveError, also_like, name_ranks
from torch_xla_ext.guard.agreement import DIFFERENT, ISOLATED, LATE, NO_RUNTIME, Terms
from torch_xla_ext.guard.calls import Call, call_site
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.hlo.lowering import ALL_TO_ALL
from torch_xla_ext.options import Options
from torch_xla_ext.schedule.failures import failures
from torch_xla_ext.schedule.scheduler import Flush, scheduler
from torch_xla_ext.transport import gloo, routing
from torch_xla_ext.transport.device import Device, DeviceFlight, only_all_reduces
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
    Transport,
)
from torch_xla_ext.utils.futures import SerialExecutor, arrives, in_background

log = logging.getLogger("torch_xla_ext")

# How long a rank with wrong arguments waits to tell the others, before it raises and maybe exits.
_REFUSAL_SECONDS = 1.0


class Op(NamedTuple):
    """A call whose arguments are known to be right.

    If `call` has its number already, this is a later step of that call, such as an object's second
    frame. The ranks do not agree again on such a transfer.
    """

    call: Call
    transfer: Transfer | None = None  # Without one the ranks only meet, as in a barrier.
    flush: Flush = Flush.NOTHING
    route: Route | None = None  # A host route that it must take. Else the group's route applies.
    result: Any = None
    async_op: bool = False
    functional: bool = False  # Whether it comes from torch's functional collectives.
    is_recorded: bool = False  # Whether a `torch.compile` graph will replay it.
    timeout: float | None = None
    refusal: str | None = None  # Why this rank wants the meeting to fail on all ranks.
    # The slot size that this rank would like. If any rank's exceeds the transfer's, nothing is
    # sent, and the result is the `Terms`, with the range of the claims.
    claim: int = 0
    on_xla: bool = False  # Whether it has a transfer of XLA tensors.
    is_message: bool = False


class _Turn:
    """Keeps other threads' collectives out of a group."""

    def __init__(self, guard: Guard, lock: Any) -> None:
        self._guard, self._lock = guard, lock

    def __enter__(self) -> None:
        if self._lock:
            self._lock.acquire()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self._lock:
            self._lock.release()
        if isinstance(error, CollectiveError) and self._guard.failed:
            scheduler.abandon_collectives(error)
            failures.raise_unreported()  # This rank's own failure is the cause.
            in_flight.doubt(error)


class Engine:
    """One ordered stream of collectives among a set of ranks. Threads take turns in it."""

    def __init__(
        self,
        store: dist.Store,
        label: str,
        members: Members,
        timeout: float,
        options: Options,
        world: Router | None,
    ) -> None:
        """`store` is fresh from `handshake.meet`. `world` is the default group's router."""
        rank, ranks, size = members.rank, members.ranks, members.size
        self.members, self.options = members, options
        scheduler.has_unchecked |= not options.checks
        address = handshake.choose_address(store, rank, size)
        # A peer may be reading a traced result, which waits for this rank to launch its graph.
        self.guard = Guard(store, label, rank, ranks, address, timeout, scheduler.flush_for_peer)
        self.router = Router(world, options.subgroups_on_device)
        listener = addresses.listen(address)
        mine = routing.own_replica(), listener.getsockname()[1]
        replicas, ports = zip(*handshake.exchange(store, "replica", rank, size, mine), strict=True)
        self.router.learn(replicas)
        peers = self.guard.peers
        endpoints = [(host, port) for (host, _), port in zip(peers.beacons, ports, strict=True)]
        self.host = Host(rank, size, Messages(rank, ranks, listener, endpoints, peers.token))
        self.address = address
        self._executor = SerialExecutor("xlax-async")
        self._unfinished: concurrent.futures.Future[Any] | None = None
        self._turn, self._no_turn = _Turn(self.guard, threading.RLock()), _Turn(self.guard, None)
        self._pid = os.getpid()
        # What torch takes for the group's backend. None of our calls uses it.
        self.spare_gloo = gloo.connect(
            dist.PrefixStore("gloo", store), rank, size, address, timeout, lazy=True
        )
        # Rank 0 may host the store, so it must not leave before all are through with it.
        self.guard.agree(Call("init_process_group", call_site(), repr(options)))

    def close(self, *, finish: bool = True) -> None:
        if finish and self._unfinished:
            arrives(self._unfinished, self.guard.timeout)
        if finish:  # A peer would blame this rank for leaving before its device has done its part.
            try:
                with failures.leaving_unreported():
                    in_flight.wait()
            except RuntimeError as error:
                log.error("xlax: %s", error)
        self.guard.close()
        self._executor.close()
        self.host.close(abort=self.guard.failed or not finish)

    def calling(self, name: str) -> Calling:
        """The context for a whole call of the user's, which may submit several ops."""
        return Calling(name, self.members.ranks[self.members.rank], self._pid)

    def check(self, row: Row, *args: Any, **kwargs: Any) -> Op:
        """The op for a call of this row. If the arguments are wrong, it fails on all ranks."""
        try:
            detail, transfer, result, opts, own = row.check(self.members, *args, **kwargs)
        except Exception as error:
            self.refuse(row.name, error, collective=row.lowering is not None)
        on_xla = transfer.on_xla
        return Op(
            Call(row.name, call_site(), detail, own),
            Transfer._make((*transfer[:-2], row.lowering, row.on_host)),
            Flush.GRAPH if on_xla else Flush.NOTHING,
            routing.MESSAGE if row.lowering is None else None if on_xla else routing.CPU,
            result,
            getattr(opts, "asyncOp", True),
            on_xla=on_xla,
            is_message=row.lowering is None,
        )

    def submit(self, op: Op) -> Work:
        if op.functional and scheduler.recording:
            op, scheduler.has_recorded = op._replace(is_recorded=True), True
        if op.on_xla and not xla.may_execute() and self.options.fuse and self._on_device(op):
            with scheduler.allowing_cuts():
                return self.submit(op)
        try:
            fuse = self._prepare(op)
        except Exception as error:
            self.refuse(op.call.name, error, collective=not op.is_message)
        with self.turn(op.is_message):
            call = op.call
            if not call.number:
                call = self.guard.begin(call, collective=not self._is_unchecked(op, fuse))
            if op.flush is Flush.GRAPH_AND_WAIT:
                if not op.timeout:  # A stuck call is then named, and not this one.
                    in_flight.wait()
                idle = FutureFlight(in_background(xla.wait_for_device))
                wait_and_finish(self.guard, call, idle, deadline=op.timeout)
                in_flight.wait()
            if op.async_op and self._goes_to_background(op):
                return self._in_background(op, call)
            if not op.is_message and (backlog := self._executor.backlog()):
                wait_and_finish(self.guard, call, FutureFlight(backlog))
            terms = self._agree(op, call, fuse)
            if op.claim and op.transfer and terms.width > op.transfer.send[0]:
                self._log(op, call, fused=False)
                return Work(terms, call, OVER, wait_and_finish)
            flight = self._start(op, call, fuse, terms)
            flight = self._follow(op, call, flight)
        return Work(op.result, call, flight, functools.partial(wait_and_finish, self.guard))

    def _prepare(self, op: Op) -> bool:
        """Launch what the op needs launched. Or else return true: this rank could fuse it."""
        sources = op.transfer.sources if op.transfer else ()
        failures.raise_unreported()
        if failures.may_be_stuck and (
            op.flush is Flush.GRAPH_AND_WAIT or (op.transfer and self._on_device(op))
        ):
            failures.require_free_device()
        if op.transfer and op.on_xla:
            if self.members.size == 1 and not op.is_message:
                return False
            if not self._on_device(op):
                _refuse_sharded(op.transfer)
            # Eager mode would launch each output by itself.
            elif not xla.is_eager() and self._may_fuse(op, op.transfer):
                return True
        scheduler.prepare(op.flush, sources)
        return False

    def _on_device(self, op: Op) -> bool:
        """Whether it takes the device route, or may once all ranks have started their runtimes."""
        route = op.route or self.router.route
        return route is None or route.on_device

    def _may_fuse(self, op: Op, transfer: Transfer) -> bool:
        if op.is_recorded:
            return True
        if not (self.options.fuse and xla.functionalizes()):
            return False
        if scheduler.traces_alike():
            fuse = transfer.is_symmetric
        else:
            fuse = only_all_reduces(transfer) and scheduler.will_launch()
        if fuse:
            scheduler.flush_xm_collectives()
            if not self.options.checks and (route := self.router.route):
                scheduler.flush_other_groups(route.groups)
        return fuse

    def _is_unchecked(self, op: Op, fuse: bool) -> bool:
        """Whether the ranks never compare it. One rank may record a graph that another replays."""
        return op.is_message or (op.is_recorded and fuse and not self._needs_terms(op))

    def _needs_terms(self, op: Op) -> bool:
        """Whether this rank cannot start the op without hearing from the others."""
        if op.transfer is None or op.transfer.lowering is ALL_TO_ALL:
            return True
        return not (op.route or self.router.route or op.call.number)

    def _agree(self, op: Op, call: Call, fuse: bool) -> Terms:
        """Make sure that all ranks make this call, and settle its padding and its mode."""
        if (transfer := op.transfer) is None:
            return self.guard.agree(call, refusal=op.refusal, timeout=op.timeout)
        slots = (op.claim,) if op.claim else transfer.send + transfer.receive
        # One rank that must launch now, as in DDP's join(), makes all of them launch.
        flags = (0 if fuse else ISOLATED) | (0 if xla.runtime_started() else NO_RUNTIME)
        narrowest, width = min(slots), max(slots)
        checked = self.options.checks and call.number and not op.call.number
        if not (checked or self._needs_terms(op)):
            return Terms(narrowest, width, flags)
        splits = (transfer.send, transfer.receive) if transfer.lowering is ALL_TO_ALL else None
        form = transfer.form
        while True:
            pending = scheduler.pending_hash() if fuse and self.options.checks else 0
            terms = self.guard.agree(call, Terms(narrowest, width, flags, form, pending), splits)
            # A rank that had to wait may have launched since it said what is pending.
            if terms.pending in (0, DIFFERENT) or not terms.flags & LATE:
                break
        if not (op.route or self.router.route or terms.flags & NO_RUNTIME):
            # The runtimes have started since the group was made.
            self.router.learn(self.guard.share(call, routing.own_replica()))
        return terms

    def _start(self, op: Op, call: Call, fuse: bool, terms: Terms) -> Flight:
        if (transfer := op.transfer) is None:
            return OVER
        route = op.route or self.router.route or routing.NO_RUNTIME
        even, alike = terms.narrowest == terms.width, terms.form != DIFFERENT
        fused = fuse and route.on_device and not terms.flags & ISOLATED
        fused = fused and ((even and alike) or op.is_recorded)
        self._log(op, call, fused)
        if op.is_recorded and not fused and self.members.size > 1:
            raise CollectiveArgumentError(
                f"{call} takes the {route}. torch.compile would record its first result as a "
                "constant; call it outside the compiled function.",
                [self.members.ranks[self.members.rank]],
            )
        if not (terms.width or op.is_message):
            return OVER
        plan = Plan(call, terms.width, even, alike if terms.form else None, fused)
        peers = [transfer.root] if op.is_message and transfer.root is not None else None
        with self.guard.watching(call, peers, local=True):
            if fuse and not fused:
                scheduler.flush(transfer.sources)
            elif terms.pending == DIFFERENT and not op.is_recorded:
                scheduler.flush_collectives()
            flight = self._transport(op, call, route).start(transfer, plan)
            if op.on_xla and route.on_device:
                if fused:
                    if self.options.checks and not op.is_recorded:
                        in_flight.add_traced(self.guard, call)
                elif scheduler.traces_alike():
                    scheduler.flush()  # What only some ranks stored must not be in the next graph.
                else:
                    scheduler.note_idle()
            return flight

    def _log(self, op: Op, call: Call, fused: bool) -> None:
        if log.isEnabledFor(logging.DEBUG) and not op.call.number:
            route = op.route or self.router.route or routing.NO_RUNTIME
            how = (", fused" if fused else ", isolated") if route.on_device and op.on_xla else ""
            log.debug('xlax: %s in group "%s" takes the %s%s', call, self.guard.label, route, how)

    def _transport(self, op: Op, call: Call, route: Route) -> Transport:
        if route.on_device:
            return Device(route)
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
                    in_flight.add(flight, self.guard, call)
                return flight if op.async_op else OVER
            in_flight.wait()  # They run first, so one that is stuck is the one to name.
            if op.async_op:
                flight.start_reading()
                return flight
        # The host route fills its targets on this thread.
        wait_and_finish(self.guard, call, flight)
        return OVER

    def _goes_to_background(self, op: Op) -> bool:
        if op.is_message or op.on_xla or op.call.number:
            return False
        return self.members.size > 1 and not self._executor.is_current_thread()

    def _in_background(self, op: Op, call: Call) -> Work:
        """Agree, start and wait on the group's own thread, which also keeps the deadline."""

        def run() -> None:
            terms = self._agree(op, call, fuse=False)
            wait_and_finish(self.guard, call, self._start(op, call, False, terms))

        def finish(call: Call, flight: Flight, patience: float | None) -> None:
            if patience or scheduler.has_collectives():  # Only this thread can launch those.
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
        me, tells = self.members.ranks[self.members.rank], collective and self.options.checks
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


def _refuse_sharded(transfer: Transfer) -> None:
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
