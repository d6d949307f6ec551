"""The one path of every collective: validate, agree, route, run, complete."""

import concurrent.futures
import contextlib
import functools
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NoReturn

import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext import _roll_call
from torch_xla_ext._compat import xla
from torch_xla_ext._errors import CollectiveArgumentError, CollectiveError, name_ranks
from torch_xla_ext._futures import arrives, in_background
from torch_xla_ext._options import Options
from torch_xla_ext.backend.arguments import ArgumentError, Arguments, Planner, refuse_sharded
from torch_xla_ext.backend.lane import Lane
from torch_xla_ext.backend.work import Work
from torch_xla_ext.guard import agreement
from torch_xla_ext.guard.agreement import Terms
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.schedule import graph, reads, regions
from torch_xla_ext.transport import gloo, routing
from torch_xla_ext.transport.device import Device
from torch_xla_ext.transport.host import Host
from torch_xla_ext.transport.messages import Messages
from torch_xla_ext.transport.routing import Route, Seat
from torch_xla_ext.transport.transfer import Flight, Transfer, copy_locally

log = logging.getLogger("torch_xla_ext")

_CPU = Route("the tensors are on the CPU")
_SPMD = Route("under SPMD a rank is a process, not a device")
# How long a rank with wrong arguments waits to tell the others, before it raises and maybe exits.
_REFUSAL_SECONDS = 1.0


class Engine:
    """One ordered stream of collectives among a set of ranks. Threads take turns in it."""

    def __init__(
        self,
        store: dist.Store,
        label: str,
        rank: int,
        ranks: Sequence[int],
        timeout: float,
        options: Options,
        world: Sequence[Seat] | None,
    ) -> None:
        """`store` is fresh from `_roll_call.meet`. `world` holds all ranks' seats, if known."""
        size = len(ranks)
        self.rank, self.ranks, self.options = rank, ranks, options
        self.arguments = Arguments(rank, ranks)
        address = _roll_call.choose_address(store, rank, size)
        # A peer may be reading a traced result, which waits for this rank to launch its graph.
        self.guard = Guard(store, label, rank, ranks, address, timeout, graph.flush_for_peer)
        seats = _roll_call.exchange(store, "seat", rank, size, routing.own_seat())
        self.gloo = gloo.connect(dist.PrefixStore("gloo", store), rank, size, address, timeout)
        self.host, self.messages = Host(self.gloo), Messages(self.gloo)
        self.seats = [Seat(*seat) for seat in seats] if all(seats) else None
        self._world = world
        self._route = self._choose_route()
        self._lane = Lane()
        self._unfinished: Future[Any] | None = None
        self._turn = threading.RLock()
        # Rank 0 may host the store, so it must not leave before all are through with it.
        self.guard.agree(Call("init_process_group", repr(options)))

    def close(self, *, finish: bool = True) -> None:
        if finish and self._unfinished:
            arrives(self._unfinished, self.guard.timeout)
        self.guard.close()
        self._lane.close()
        if self.guard.failed or self.messages.unfinished or not finish:
            gloo.disconnect(self.gloo)
            # Their threads must not wake up while the interpreter shuts down.
            concurrent.futures.wait(list(self.messages.unfinished), 0.2)

    def _choose_route(self) -> Route | None:
        if self.seats is None or xr.is_spmd():
            return None
        job = dist.get_world_size() if dist.is_initialized() else len(self.ranks)
        route = routing.choose(self.seats, self._world, job, self.options.subgroups_on_device)
        if route.on_device:
            reads.start()  # Now, since Python 3.12 starts no thread at exit.
        return route

    def device_route(self, call: Call) -> Route:
        """The route of XLA data. Ranks whose runtime started after the group find it out now."""
        if not self._is_on_device and xr.is_spmd():
            return _SPMD
        if self._route is None:
            self.guard.agree(call)
            with self.guard.watching(call):
                seats = self.guard.all_gather(
                    routing.own_seat(), functools.partial(self.guard.wait, call)
                )
            self.seats = [Seat(*seat) for seat in seats]
            self._route = self._choose_route()
        assert self._route is not None
        return self._route

    @property
    def _is_on_device(self) -> bool:
        return self._route is not None and self._route.on_device

    @property
    def knows_route(self) -> bool:
        return self._route is not None or xr.is_spmd()

    def trace_route(self, call: Call, route: Route, how: str = "") -> None:
        log.debug('xlax: %s in group "%s" takes the %s%s', call, self.guard.label, route, how)

    @contextlib.contextmanager
    def turn(self, call: Call) -> Iterator[None]:
        """Begin a call on this thread, after the calls that run in the background."""
        with contextlib.nullcontext() if self._lane.is_current_thread() else self._turn:
            try:
                self.guard.begin(call)
                if backlog := self._lane.backlog():
                    with self.guard.watching(call):
                        self.guard.wait(call, functools.partial(arrives, backlog))
                yield
            except CollectiveError:
                if self.guard.failed:  # Reading a tensor to save it must not launch them.
                    graph.forget_collectives()
                raise

    def refuse(self, name: str, error: Exception) -> NoReturn:
        """This rank cannot make a call. Tell the ranks that do make it, and raise."""
        call, me = Call(name, ""), self.ranks[self.rank]
        is_argument = isinstance(error, ArgumentError)
        reason = str(error) if is_argument else f"{type(error).__name__}: {error}"
        self.guard.begin(call, collective=self.options.checks)
        if self.options.checks:
            arrives(self._lane.submit(lambda: self.guard.refuse(call, reason)), _REFUSAL_SECONDS)
        message = f"{name} at {call.site} failed on {name_ranks([me])}: {reason}"
        if is_argument:
            raise CollectiveArgumentError(message, [me]) from None
        raise CollectiveError(message, [me]) from error

    def agree(self, call: Call, transfer: Transfer, flags: int = 0) -> int:
        """Settle the call and its padding with the other ranks. Returns everyone's flags."""
        splits = (transfer.send, transfer.receive) if transfer.kind == "all_to_all" else None
        if not (self.options.checks or splits):
            return flags
        terms = Terms(transfer.narrowest, transfer.width, flags, transfer.form)
        transfer.narrowest, transfer.width, flags, form = self.guard.agree(call, terms, splits)
        transfer.alike = form != 0
        return flags

    def land(
        self, call: Call, flight: Flight, on_device: bool, timeout: float | None = None
    ) -> None:
        """Wait for a transfer and finish it."""
        try:
            with self.guard.watching(call):
                # Gloo reports a lost peer itself, and only if its data is still needed.
                self.guard.wait(call, flight.wait, notice_departures=on_device, timeout=timeout)
                flight.finish()
        except BaseException as error:
            if self.guard.failed and not flight.wait(0):
                if on_device:
                    xla.abort_collectives(str(error) or repr(error))
                else:
                    gloo.disconnect(self.gloo)
            raise

    def in_order(
        self,
        call: Call,
        task: Callable[[], None],
        result: Any,
        background: bool,
        first: Callable[[], None] | None = None,
    ) -> Work:
        """Run a task that touches no XLA tensor, here or in the background. `first` runs here."""
        if not background or self._lane.is_current_thread():
            with self.turn(call):
                if first:
                    first()
                task()
            return Work(result)
        with self._turn:
            self.guard.begin(call)
            if first:
                first()
            future = self._unfinished = self._lane.submit(task)
        ready = functools.partial(arrives, future)

        def complete(timeout: float | None) -> None:
            if timeout or graph.has_collectives():  # Only this thread can launch those.
                self.guard.wait(call, ready, timeout=timeout, notice_departures=False)
            future.result()

        return Work(result, ready, complete, future)

    def collective(self, name: str, plan: Planner, result: Any, background: bool) -> Work:
        try:
            detail, own, transfer = plan(self.arguments)
            fusing, alone = False, len(self.ranks) == 1
            if transfer.on_xla and not alone:
                if self._is_on_device:
                    fusing = self.options.fuse and regions.enter()
                else:
                    refuse_sharded([*transfer.sources, *transfer.targets])
                if not fusing:
                    graph.flush(transfer.sources)
        except Exception as error:
            self.refuse(name, error)
        call = Call(name, detail, own)
        if alone:
            self.guard.begin(call)
            copy_locally(transfer)
            return Work(result)
        if not transfer.on_xla:
            self.trace_route(call, _CPU)
            return self.in_order(call, lambda: self._on_host(call, transfer), result, background)
        with self.turn(call):
            route = self.device_route(call)
            if route.on_device:
                return self._on_device(call, transfer, route, fusing, result, background)
            self.trace_route(call, route)
            self._on_host(call, transfer)
            return Work(result)

    def _on_host(self, call: Call, transfer: Transfer) -> None:
        self.agree(call, transfer)
        if transfer.width:
            with self.guard.watching(call, local=True):
                flight = self.host.start(transfer)
            self.land(call, flight, on_device=False)

    def _on_device(
        self,
        call: Call,
        transfer: Transfer,
        route: Route,
        fusing: bool,
        result: Any,
        background: bool,
    ) -> Work:
        # One rank that must launch now, as in DDP's join(), makes all of them launch.
        isolated = self.agree(call, transfer, 0 if fusing else agreement.ISOLATED)
        self.trace_route(call, route, ", isolated" if isolated else ", fused")
        if not transfer.width:
            return Work(result)
        with self.guard.watching(call, local=True):
            if not isolated:
                Device(route).trace(transfer)
                return Work(result)
            if fusing:
                graph.flush(transfer.sources)
            scalar = Device(route).start(transfer)
        if background:
            read = reads.Read(scalar)
            return Work(result, read.wait, functools.partial(self.land, call, read, True))
        if self.options.checks:
            self.land(call, reads.Read(scalar), on_device=True)
        return Work(result)

    def traced(self, name: str, plan: Planner) -> None:
        """A functional collective. It stays lazy and skips agreement, as a graph may replay it."""
        try:
            detail, own, transfer = plan(self.arguments)
        except ArgumentError as error:
            raise CollectiveArgumentError(f"{name}: {error}", [self.ranks[self.rank]]) from None
        call = Call(name, detail, own)
        if len(self.ranks) == 1:
            return copy_locally(transfer)
        if not self.knows_route or transfer.kind == "all_to_all":  # Only all ranks know these.
            with self.turn(call):
                self.device_route(call)
                self.agree(call, transfer)
        route = self.device_route(call)
        if route.on_device and not xla.is_eager():  # Eager mode would launch each output by itself.
            self.guard.begin(call, collective=False)
            self.trace_route(call, route, ", fused")
            if transfer.width:
                Device(route).trace(transfer)
        elif xla.dynamo_is_tracing():
            raise CollectiveArgumentError(
                f"{call} takes the {route}. torch.compile would record its first result as a "
                "constant; call it outside the compiled function.",
                [self.ranks[self.rank]],
            )
        else:
            self.collective(name, plan, None, background=False)

    def barrier(
        self, background: bool, timeout: float | None = None, *, flush: bool = True
    ) -> Work:
        """Launch this rank's pending work, wait for its device, then meet on the host."""
        call = Call("barrier", "")
        flush = flush and xla.runtime_started()
        try:
            if flush:
                graph.flush()
        except Exception as error:
            self.refuse(call.name, error)

        def drain() -> None:
            drained = in_background(xla.wait_for_device)
            with self.guard.watching(call):
                self.guard.wait(call, functools.partial(arrives, drained), timeout=timeout)

        def meet() -> None:
            self.guard.agree(call, timeout=timeout)

        return self.in_order(call, meet, [], background, first=drain if flush else None)
