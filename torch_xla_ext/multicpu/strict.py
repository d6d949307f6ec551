"""With MULTICPU_STRICT=1: refuses the programs and launches that would go wrong on a TPU."""

import collections
import dataclasses
import hashlib
import logging
import re
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxlib import _jax

from torch_xla_ext.errors import name_ranks
from torch_xla_ext.multicpu.cluster import Cluster
from torch_xla_ext.multicpu.notices import Notice, Notices
from torch_xla_ext.utils import protobuf as pb

log = logging.getLogger("torch_xla_ext")

# Field numbers in XLA's hlo.proto.
_COMPUTATIONS, _ENTRY_ID = 3, 6
_INSTRUCTIONS, _COMPUTATION_ID = 2, 5
_OPCODE, _CALLED, _REPLICA_GROUPS, _CONSTRAIN_LAYOUT = 2, 38, 49, 56

_OPCODES = b"all-reduce", b"all-gather", b"reduce-scatter", b"all-to-all", b"collective-permute"
_CALLS = b"call", b"while", b"conditional"
# On a TPU these wait for every chip of the slice, whatever their groups.
MEET_ALL = {"all-to-all"}
_WARNING_SECONDS = 10.0

_PREFIX = "MULTICPU_STRICT: "
_SAME_PROGRAM = (
    "On a TPU, the members of a collective must run the same program, unless its only collectives "
    "are all-reduces. Trace the same operators on the same shapes on all ranks, or end the step "
    "before they differ."
)
_SAME_ORDER = (
    "A TPU numbers a program's barriers by group, so all members must meet the groups of its "
    "all-reduces in the same order. End the step between collectives of different groups."
)
_ALL_CHIPS = (
    "On a TPU an all-to-all waits for every chip, whatever its groups. Call it on all ranks, or "
    "use dist.all_to_all_single in an xlax group."
)


class RuleError(RuntimeError):
    """The program or the launch breaks a rule of TPUs."""


class Collective(NamedTuple):
    opcode: str
    groups: tuple[tuple[int, ...], ...]
    pinned: bool


def _collectives(module: bytes, replicas: int) -> Iterator[Collective]:
    """In the order in which they were traced."""
    by_id = {pb.integer(c, _COMPUTATION_ID): c for c in pb.submessages(module, _COMPUTATIONS)}

    def walk(computation: int) -> Iterator[Collective]:
        for instruction in pb.submessages(by_id[computation], _INSTRUCTIONS):
            if not any(opcode in instruction for opcode in _OPCODES + _CALLS):
                continue
            if (opcode := pb.submessage(instruction, _OPCODE)) in _CALLS:
                for called in pb.integers(instruction, _CALLED):
                    yield from walk(called)
            elif opcode in _OPCODES:
                listed = pb.submessages(instruction, _REPLICA_GROUPS)
                groups = tuple(tuple(pb.integers(group, 1)) for group in listed)
                pinned = bool(pb.integer(instruction, _CONSTRAIN_LAYOUT))
                yield Collective(opcode.decode(), groups or (tuple(range(replicas)),), pinned)

    return walk(pb.integer(module, _ENTRY_ID))


@dataclasses.dataclass
class Conduct:
    """What a program's launch has in common with those of other processes."""

    # For each other process, a notice for each collective in which the two meet.
    notices: dict[int, list[Notice]]
    meets_all: bool

    @classmethod
    def of(cls, module: bytes, processes: Sequence[int], me: int, rank: int) -> "Conduct":
        """`processes` has each replica's. Raises if the TPU compiler would refuse the module."""
        found = list(_collectives(module, len(processes)))
        if len({each.pinned for each in found if each.opcode == "all-reduce"}) > 1:
            raise RuleError(
                f"{_PREFIX}rank {rank} traced both pinned and unpinned all-reduces into one "
                "program, which the TPU compiler refuses. Give all `xm` collectives of a step the "
                "same pin_layout, or end the step between them."
            )
        program = ""
        if any(each.opcode != "all-reduce" for each in found):
            # Without its names, which for a compiled step can hold a function's address.
            _, _, text = _jax.XlaComputation(module).as_hlo_text(True).partition(",")
            text = re.sub(r"^ENTRY \S+", "ENTRY", text, flags=re.M)
            program = hashlib.sha256(text.encode()).hexdigest()[:12]
        barriers = list(dict.fromkeys(each.groups for each in found))
        notices = collections.defaultdict(list)
        for opcode, groups, _ in found:
            members = {p for g in groups if me in (ps := {processes[r] for r in g}) for p in ps}
            for peer in set(processes) - {me}:
                if peer in members:
                    notices[peer].append(Notice(opcode, program, barriers.index(groups)))
                elif opcode in MEET_ALL:
                    notices[peer].append(Notice(opcode, "", -1))
        return cls(notices, any(each.opcode in MEET_ALL for each in found))


def _shown(notice: Notice) -> str:
    if notice.barrier < 0:
        return f"an {notice.opcode} in a group without the other"
    if notice.program:
        return f"{notice.opcode} in program {notice.program}"
    return f"all-reduce in group number {notice.barrier + 1} of a program of all-reduces"


class Referee:
    """Compares each launch with the peers'. Only the worker uses it.

    A process announces a launch before it runs it. So of two that differ, the later one knows
    before it starts, and the earlier one learns why when its collective fails.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._notices = Notices(cluster)

    def announce(self, conduct: Conduct) -> None:
        self._notices.send(conduct.notices)

    def check(self) -> None:
        """Raise if any notice that has come so far conflicts with this process's."""
        for peer, mine, theirs in self._notices.pairs():
            if mine != theirs:
                sides = {self._cluster.rank: mine, self._cluster.ranks[peer]: theirs}
                rule = _SAME_PROGRAM if mine.program or theirs.program else _SAME_ORDER
                rule = _ALL_CHIPS if min(mine.barrier, theirs.barrier) < 0 else rule
                runs = "; ".join(f"rank {r} runs {_shown(sides[r])}" for r in sorted(sides))
                raise RuleError(f"{_PREFIX}{name_ranks(sides)} differ: {runs}. {rule}")

    def conclude(self, conduct: Conduct) -> None:
        """After the execution: hold its results back for as long as a TPU would."""
        self.check()
        warn_at, cluster = time.monotonic() + _WARNING_SECONDS, self._cluster
        while conduct.meets_all and (absent := self._notices.awaited()):
            who = name_ranks(cluster.ranks[peer] for peer in absent)
            text = f"{_PREFIX}rank {cluster.rank} waits for {who}. {_ALL_CHIPS}"
            if cluster.severed or not self._notices.wait(absent, 0.1):
                raise RuleError(text)
            if time.monotonic() > warn_at:
                warn_at = float("inf")
                log.warning(text)
            self.check()
