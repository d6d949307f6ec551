"""Asks the other ranks how they are, and works out who is at fault. Uses no store."""

import hashlib
import json
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from torch_xla_ext.errors import name_ranks
from torch_xla_ext.guard import _native, agreement

Statuses = Mapping[int, _native.Status]  # By rank in the group.

# How long a rank gets to answer before it counts as frozen.
ANSWER_SECONDS = 2.0
# How many ranks a waiting rank asks at a time. In a larger group, news spreads by gossip.
_SAMPLE = 16
_LOCATED = 4  # For how many of the ranks at fault an error gives the host, pid and stack.
_STACK_LINES = 6
_GONE = "exited, was killed or destroyed the group"
_SILENT = "stopped answering (frozen, or cut off)"


class Verdict(NamedTuple):
    """Why a group failed. The first rank to reach one hands it to all others."""

    cause: str
    culprits: list[int]

    def encode(self) -> str:
        return json.dumps(self)

    @classmethod
    def decode(cls, text: str) -> "Verdict":
        return cls(*json.loads(text))


def derive(token: str, purpose: object) -> str:
    """A key or an id that tells nothing about the group's token."""
    return hashlib.blake2s(str(purpose).encode(), key=token.encode()).hexdigest()


def reports(ranks: Sequence[int], statuses: Sequence[_native.Status]) -> dict[int, Any]:
    """Those of the ranks that answered, from a probe that asked for them."""
    return {r: json.loads(s.report) for r, s in zip(ranks, statuses, strict=True) if s.report}


def held_up(statuses: Statuses, number: int) -> bool:
    """Whether a rank that has not made call `number` is waiting for something, not just late."""
    return any(s.waiting and (not number or s.entered < number) for s in statuses.values())


class Peers:
    """Any thread may use it."""

    def __init__(
        self,
        rank: int,
        ranks: Sequence[int],
        beacons: Sequence[tuple[str, int]],
        processes: Sequence[tuple[str, int]],
        token: str,
        farewells: Callable[[], list[str]],
    ) -> None:
        """`processes` are the ranks' hosts and pids."""
        self.processes, self._farewells = processes, farewells
        self.rank, self.ranks, self.beacons, self.token = rank, ranks, beacons, token
        self.contacts = [(*beacon, derive(token, peer)) for peer, beacon in enumerate(beacons)]
        self.global_rank = ranks[rank]
        self.others = [peer for peer in range(len(ranks)) if peer != rank]
        self._random = random.Random(rank)

    def ask(self, peers: Sequence[int], seconds: float, verdict: str = "") -> Statuses:
        statuses = _native.probe([self.contacts[p] for p in peers], seconds, _native.STACK, verdict)
        return dict(zip(peers, statuses, strict=True))

    def say_farewell(self, verdict: Verdict) -> None:
        """Say that this rank leaves since another group failed, so that the blame is passed on."""
        beacons = [self.contacts[peer] for peer in self.others]
        farewell = json.dumps([self.rank, verdict.cause.partition("\n")[0], verdict.culprits])
        _native.probe(beacons, ANSWER_SECONDS / 4, farewell=farewell)

    def ask_all(self, seconds: float = ANSWER_SECONDS) -> Statuses:
        return self.ask(range(len(self.ranks)), seconds)

    def sample(self, peers: Sequence[int]) -> Sequence[int]:
        if len(peers) <= _SAMPLE:
            return peers
        return list({(self.rank + 1) % len(self.ranks), *self._random.sample(peers, _SAMPLE - 1)})

    def lost(self, statuses: Statuses, suspects: Sequence[int]) -> Verdict | None:
        """A verdict on those suspects that are gone, if there are any."""
        return self._blame(statuses, {_GONE: [peer for peer in suspects if statuses[peer].gone]})

    def unreachable(self, statuses: Statuses) -> Verdict | None:
        """A verdict on all ranks that are gone or frozen, if there are any."""
        gone = [peer for peer in self.others if statuses[peer].gone]
        silent = [peer for peer in self.others if statuses[peer].silent]
        return self._blame(statuses, {_GONE: gone, _SILENT: silent})

    def overdue(self, statuses: Statuses, suspects: Sequence[int], number: int) -> Verdict | None:
        """A verdict on the suspects that hold up call `number`, or a message if it is 0."""
        alive = [p for p in suspects if not (statuses[p].gone or statuses[p].silent)]
        absent = [p for p in alive if not number or statuses[p].entered < number]
        # A rank that is held up in another call is only a victim, so look for who holds it up.
        waiting = [p for p in absent if statuses[p].waiting]
        late = [p for p in absent if p not in waiting]
        silent = [p for p in (self.others if waiting else suspects) if statuses[p].silent]
        missed = f"did not make {'this' if number else 'the matching'} call"
        return self._blame(
            statuses,
            {
                _GONE: [p for p in suspects if statuses[p].gone],
                _SILENT: silent,
                missed: late,
            },
        ) or self._blame(statuses, {f"{missed}, waiting in another one or for its device": waiting})

    def _blame(self, statuses: Statuses, faults: Mapping[str, Sequence[int]]) -> Verdict | None:
        excuses = {peer: Verdict(*why) for peer, *why in map(json.loads, self._farewells())}
        named: dict[str, list[int]] = {}
        culprits: set[int] = set()
        for fault, peers in faults.items():
            for peer in peers:
                excuse = excuses.get(peer) if fault == _GONE else None
                text = f"left after another group failed ({excuse.cause})" if excuse else fault
                named.setdefault(text, []).append(self.ranks[peer])
                culprits.update((excuse and excuse.culprits) or [self.ranks[peer]])
        if not named:
            return None
        cause = "; ".join(f"{name_ranks(ranks)} {fault}" for fault, ranks in named.items())
        blamed = sorted({peer for peers in faults.values() for peer in peers})[:_LOCATED]
        places = [self._place(peer, statuses[peer].stack) for peer in blamed]
        return Verdict("\n".join([cause, *places]), sorted(culprits))

    def _place(self, peer: int, stack: str) -> str:
        host, pid = self.processes[peer]
        where = [", innermost call last:", *stack.splitlines()[-_STACK_LINES:]] if stack else []
        return f"Rank {self.ranks[peer]} is pid {pid} on host {host}" + "\n".join(where)

    def last_calls(self, statuses: Statuses) -> str:
        rows = []
        for peer, status in statuses.items():
            calls = "; then ".join(status.history.splitlines()[-2:]) or "none"
            rows.append((self.ranks[peer], "unknown" if status.gone or status.silent else calls))
        return f"Last calls:\n{agreement.table(rows)}"[:100_000]
