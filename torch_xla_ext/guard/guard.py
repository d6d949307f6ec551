"""Watches over the calls of one group: all ranks agree, or all get an error that says who."""

import contextlib
import functools
import json
import logging
import os
import secrets
import socket
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from torch_xla_ext.bootstrap import addresses, handshake
from torch_xla_ext.errors import CollectiveError, NestedCallError, WaitTimeoutError
from torch_xla_ext.guard import _native, agreement, flight
from torch_xla_ext.guard.agreement import LATE, Splits, Terms
from torch_xla_ext.guard.calls import Call
from torch_xla_ext.guard.links import Links, Wait
from torch_xla_ext.guard.peers import ANSWER_SECONDS, Peers, Statuses, Verdict, derive, held_up

log = logging.getLogger("torch_xla_ext")

_VOTE_SECONDS = 0.01  # A vote that takes longer goes on under the group's deadline.
_SLICE_SECONDS = 0.1
_PROBE_SECONDS = 1.0
# A rank may finish a call and exit while its peers are still finishing the same call.
_DEPARTURE_SECONDS = 2.0
_LATEST_WARNING_SECONDS = 60.0
_UNFINISHED = "all ranks made the call, but it did not finish"


class _Watch(tuple["Guard", Call, Sequence[int] | None, bool]):
    """A generator would take several times as long to enter and leave."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error is not None:
            self[0].fail(*self[1:], error)


class Guard:
    """One thread at a time may agree. Any thread may wait, or fail the group."""

    def __init__(
        self,
        store: dist.Store,
        label: str,
        rank: int,
        ranks: Sequence[int],
        address: str,
        timeout: float,
        unblock: Callable[[], None],
        activity: _native.Activity,
    ) -> None:
        """`unblock` does, on a waiting thread, what this rank may still owe a peer."""
        self.label, self.activity = label, activity
        self._unblock = unblock
        self.timeout = timeout
        self.reported = False  # Whether a caller has been told that the group failed.
        self._last_ballot = 0.0
        self.closed = False
        self.thread = threading.current_thread()  # The rank's own, whose stack peers are shown.
        if rank == 0:
            store.set("token", secrets.token_hex(16))
        token = store.get("token").decode()
        self.id = derive(token, "id")[:8]
        self.streams = flight.Streams(self.id, label, rank, ranks)
        self._kind = functools.lru_cache(1024)(self.streams.kind)
        self._listener = addresses.listen(address)
        self._beacon = _native.Beacon(
            self._listener.fileno(), derive(token, rank), activity, self.streams.group
        )
        # Nothing closes a group that could not be made, and the beacon must end before its socket.
        weakref.finalize(self, self._beacon.stop)
        with addresses.listen(address) as listener:
            mine = [address, listener.getsockname()[1], self._listener.getsockname()[1]]
            mine += socket.gethostname(), os.getpid()
            cards = handshake.exchange(store, "guard", rank, len(ranks), mine)
            if rank == 0:  # All have read it, and torch's store answers anyone.
                with contextlib.suppress(RuntimeError):  # Not every store can delete.
                    store.delete_key("token")
            self.links = Links(rank, listener, [(c[0], c[1]) for c in cards], token, timeout)
        beacons, processes = [(c[0], c[2]) for c in cards], [(c[3], c[4]) for c in cards]
        self.peers = Peers(rank, ranks, beacons, processes, token, self._beacon.farewells)

    def close(self) -> None:
        self.closed = True
        self._beacon.stop()
        self._listener.close()
        self.links.close()

    @property
    def failed(self) -> bool:
        return bool(self._beacon.verdict)

    @property
    def verdict(self) -> Verdict | None:
        return Verdict.decode(self._beacon.verdict) if self.failed else None

    def _where(self, call: Call) -> str:
        what = f"collective #{call.number}" if call.number else "a call"
        return f'{what} of group "{self.label}"'

    def error(self, call: Call, verdict: Verdict) -> CollectiveError:
        return CollectiveError(
            f"{call} failed on rank {self.peers.global_rank}, in {self._where(call)}: "
            f"{verdict.cause}",
            verdict.culprits,
        )

    def failure(self, call: Call) -> CollectiveError:
        if not (verdict := self.verdict):
            return self.error(call, Verdict("the group has been destroyed", []))
        cause = verdict.cause + flight.whereabouts(self.activity)
        return self.error(call, Verdict(cause, verdict.culprits))

    def check(self, call: Call) -> None:
        """A failed group stays failed."""
        if self._beacon.verdict or self.closed:
            self.reported = self.failed
            raise self.failure(call)

    def begin(self, call: Call, *, collective: bool = True) -> Call:
        """Note the call in this rank's history. A collective comes back with its number."""
        name, site, detail, own, operands, _ = call
        if number := self._beacon.begin(self._kind(name, detail, own, operands), site, collective):
            call = tuple.__new__(Call, (name, site, detail, own, operands, number))
        if self._beacon.verdict or self.closed:
            self.check(call)
        return call

    def pronounce(self, verdict: Verdict) -> None:
        """Fail the group on every rank. This rank may exit next, and must not be blamed for it."""
        if not self.failed:
            self._beacon.verdict = verdict.encode()
            self.peers.ask(self.peers.others, ANSWER_SECONDS / 2, self._beacon.verdict)
            if len(everyone := self.activity.beacons()) > len(self.peers.ranks):
                # The analyser needs the records of the ranks outside the group too.
                _native.probe(everyone, ANSWER_SECONDS / 4, _native.SAVE)

    def _adopt(self, statuses: Statuses) -> None:
        for status in statuses.values():
            self._beacon.verdict = status.verdict

    def census(self) -> Statuses:
        statuses = self.peers.ask_all()
        self._adopt(statuses)
        return statuses

    def wait(
        self,
        call: Call,
        ready: Callable[[float], bool],
        *,
        suspects: Sequence[int] | None = None,
        notice_departures: bool = True,
        timeout: float | None = None,
        patience: float | None = None,
    ) -> None:
        """Return once `ready(seconds)` is true. Else fail the group, naming the ranks at fault.

        `suspects` are the ranks that the call depends on. Without `notice_departures`, one that has
        left is only blamed at the timeout. `timeout` replaces the group's. So does `patience`, but
        when that runs out only this wait fails.
        """
        timeout = patience or timeout or self.timeout
        if ready(pause := min(_SLICE_SECONDS, timeout / 2)):
            return
        suspects = self.peers.others if suspects is None else suspects
        start = time.monotonic()
        next_probe = _PROBE_SECONDS
        warn_at = min((self.timeout if patience else timeout) / 3, _LATEST_WARNING_SECONDS)
        gone: list[int] = []
        gone_at = 0.0
        self.activity.add_waiting(1)
        try:
            while not ready(pause):
                self.check(call)
                waited = time.monotonic() - start
                if patience and waited >= patience - pause:
                    self._give_up(call, suspects, patience)
                elif waited >= timeout:
                    self._time_out(call, suspects, timeout, ready)
                elif gone and waited >= gone_at + _DEPARTURE_SECONDS:
                    if verdict := self.peers.lost(self.census(), suspects):
                        self.pronounce(verdict)
                    gone = []
                elif waited >= warn_at:
                    warn_at = float("inf")
                    self._unblock()  # A peer that holds the GIL cannot show that it waits.
                    self._warn(call, suspects, waited, timeout)
                elif waited >= next_probe:
                    next_probe = waited + _PROBE_SECONDS
                    # A rank keeps its stack ready only once it is asked, so ask all near the end.
                    near_end = timeout - waited < 3 * _PROBE_SECONDS
                    asked = suspects if near_end else self.peers.sample(suspects)
                    statuses = self.peers.ask(asked, _PROBE_SECONDS / 4)
                    self._adopt(statuses)
                    if not self.failed and held_up(statuses, call.number):
                        self._unblock()
                    if notice_departures and not gone:
                        gone, gone_at = [p for p, s in statuses.items() if s.gone], waited
                        # A message from any source needs only one rank that is still there.
                        if not call.number and len(gone) < len(suspects):
                            gone = []
        finally:
            self.activity.add_waiting(-1)

    def _warn(self, call: Call, suspects: Sequence[int], waited: float, timeout: float) -> None:
        statuses = self.peers.ask_all(min(ANSWER_SECONDS, timeout / 6))
        if verdict := self.peers.overdue(statuses, suspects, call.number):
            log.warning(
                "xlax: %s has waited %.1f s of %g s in %s: %s",
                *(call, waited, timeout, self._where(call), verdict.cause),
            )

    def _give_up(self, call: Call, suspects: Sequence[int], seconds: float) -> NoReturn:
        statuses = self.peers.ask_all(_PROBE_SECONDS / 4)
        cause, culprits = self.peers.overdue(statuses, suspects, call.number) or (_UNFINISHED, [])
        text = f"timed out after {seconds:g} s, and can be waited for again: {cause}"
        raise WaitTimeoutError(str(self.error(call, Verdict(text, culprits))), culprits)

    def _time_out(
        self, call: Call, suspects: Sequence[int], timeout: float, ready: Callable[[float], bool]
    ) -> None:
        statuses = self.census()
        verdict = self.peers.overdue(statuses, suspects, call.number)
        if verdict is None and ready(_SLICE_SECONDS):  # The last rank came just now.
            return
        cause, culprits = verdict or (_UNFINISHED, [])
        cause = (
            f"timed out (the timeout is {timeout:g} s): {cause}\n{self.peers.last_calls(statuses)}"
        )
        self.pronounce(Verdict(cause, culprits))
        self.check(call)

    def watching(
        self, call: Call, suspects: Sequence[int] | None = None, *, local: bool = False
    ) -> "_Watch":
        """Around the steps that all ranks must complete: any exception in it fails the group.

        If the steps are `local`, their failure is this rank's fault unless a peer is gone.
        """
        return _Watch((self, call, suspects, local))

    def fail(
        self, call: Call, suspects: Sequence[int] | None, local: bool, error: BaseException
    ) -> None:
        """A transport's error is replaced with one that names the cause."""
        is_own = isinstance(error, NestedCallError | torch.OutOfMemoryError)
        if is_own or not isinstance(error, OSError | RuntimeError):
            self.break_off(call, error)
        elif not isinstance(error, CollectiveError):
            self._find_cause(error, self.peers.others if suspects is None else suspects, local)
            try:
                self.check(call)
            except CollectiveError as failure:
                raise failure from error

    def break_off(self, call: Call | str, error: BaseException) -> None:
        """This rank will not do its part in the call."""
        me = self.peers.global_rank
        self.pronounce(Verdict(f"rank {me} broke off {call} with {repr(error)[:2000]}", [me]))
        self.reported = True

    def _find_cause(self, error: Exception, suspects: Sequence[int], local: bool) -> None:
        """A transport failed. A dying rank closes its sockets one by one, so look a few times."""
        verdict = None
        for pause in (0, 0.1, 0.5):
            time.sleep(pause)
            if self.failed or self.closed:
                return
            if verdict := self.peers.lost(self.census(), suspects):
                break
        me = self.peers.global_rank
        cause = f"the transfer failed on rank {me}: {str(error)[:2000]}"
        self.pronounce(verdict or Verdict(cause, [me] * local))

    def all_gather(self, value: Any, wait: Wait) -> list[Any]:
        """Every rank's JSON value. Only for rare events: the cost grows with the group."""
        self.links.agreement.gather(json.dumps([self.peers.rank, value]).encode() + b"\n")
        lines = self.links.finish(wait).splitlines()
        return [each for _, each in sorted(map(json.loads, lines))]

    def share(self, call: Call, value: Any) -> list[Any]:
        """The same as a step of `call`, within its deadline."""
        with self.watching(call):
            return self.all_gather(value, functools.partial(self.wait, call))

    def agree(
        self,
        call: Call,
        terms: Terms = Terms(),  # noqa: B008  It is immutable.
        splits: Splits | None = None,
        refusal: str | None = None,
        timeout: float | None = None,
    ) -> Terms:
        """Return the settled terms once all ranks have made this same call, and none refuses."""
        # No peer can have waited for this ballot since before this rank's last one.
        before, self._last_ballot = self._last_ballot, time.monotonic()
        if self._last_ballot - before > min(_PROBE_SECONDS, self.timeout / 3) / 2:
            terms = terms._replace(flags=terms.flags | LATE)
        ballot = agreement.REFUSAL
        if not refusal:
            ballot = agreement.ballot(call.name, call.detail, terms, self.peers.rank, splits)
        try:
            while True:
                merged = self.links.agreement.vote(ballot, _VOTE_SECONDS)
                if merged and (settled := agreement.outcome(merged)):
                    return settled
                wait = functools.partial(self.wait, call, timeout=timeout)
                if settled := agreement.outcome(self.links.finish(wait)):
                    return settled
                statements = self.all_gather(agreement.statement(call, splits, refusal), wait)
                if not agreement.is_void(statements):
                    raise agreement.explain(statements, self.peers.ranks, self._where(call))
        except BaseException as error:
            self.fail(call, None, False, error)
            raise

    def waits(self) -> list[_native.Wait]:
        """For each rank, what this one has waited in the agreements to which that one came last."""
        return self.links.agreement.waits()

    def refuse(self, call: Call, reason: str) -> None:
        """Take part in the agreement only to say that this rank cannot make the call.

        Has no deadline, since the other ranks may not be making the call at all.
        """

        def wait(ready: Callable[[float], bool]) -> None:
            while not ready(_SLICE_SECONDS):
                self.check(call)

        self.links.agreement.vote(agreement.REFUSAL, 0)
        self.links.finish(wait)
        statements = self.all_gather(agreement.statement(call, refusal=reason), wait)
        if agreement.is_void(statements):
            self._beacon.withdraw(call.number)
