"""What the ranks compare before a collective, and how a disagreement is explained."""

import collections
import functools
import hashlib
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_xla_ext.errors import (
    CollectiveError,
    CollectiveMismatchError,
    name_ranks,
    ranks_by_text,
)
from torch_xla_ext.guard.calls import Call

_BALLOT = struct.Struct("<16sqqIqqQ")  # csrc/guard/agreement.cpp merges them.
_DISSENT = bytes(16)

# Flags in `Terms`.
ISOLATED = 1  # Some rank cannot let the collective join its graph.
NO_RUNTIME = 2  # Some rank has not started its XLA runtime.
LATE = 4  # Some rank may have kept the others waiting so long that they launched their graphs.

DIFFERENT = -1  # What becomes of a hash that is not the same on all ranks. No hash has this value.


class Terms(NamedTuple):
    """What the ranks settle along with the call. Each proposes; all get the same result."""

    narrowest: int = 0  # The least of all ranks'.
    width: int = 0  # The greatest of all ranks'.
    flags: int = 0  # Those of any rank.
    form: int = 0  # A hash of the tensors' shapes, or 0 if the ranks have not compared them.
    pending: int = 0  # A hash of the collectives that are traced but not launched, or 0 for none.


# In an all_to_all, how many elements this rank sends to each rank and expects from each.
Splits = tuple[tuple[int, ...], tuple[int, ...]]


@functools.lru_cache(4096)
def ballot(name: str, detail: str, terms: Terms, rank: int, splits: Splits | None) -> bytes:
    digest = hashlib.blake2b(f"{name}/{detail}".encode(), digest_size=16).digest()
    balance = 0
    # Each message is counted by its sender and by its receiver, so matching splits cancel out.
    for peer, (sent, expected) in enumerate(zip(*splits, strict=True)) if splits else ():
        balance ^= hash((rank, peer, sent)) ^ hash((peer, rank, expected))
    return _BALLOT.pack(digest, *terms, balance % 2**64)


REFUSAL = _BALLOT.pack(_DISSENT, *Terms(), 0)


@functools.lru_cache(4096)
def outcome(merged: bytes) -> Terms | None:
    """None if the ranks disagree."""
    digest, *terms, balance = _BALLOT.unpack(merged)
    return None if digest == _DISSENT or balance else Terms(*terms)


def statement(call: Call, splits: Splits | None = None, refusal: str | None = None) -> Any:
    """This rank's side of a disagreement, as JSON data."""
    return {
        "name": call.name,
        "detail": call.detail,
        "shown": str(call),
        "splits": splits,
        "refusal": refusal and refusal[:2000],
    }


def is_void(statements: Sequence[Any]) -> bool:
    """Whether ranks refused a call that the others are not making, so these can simply go on."""
    refused = {s["name"] for s in statements if s["refusal"]}
    made = {s["name"] for s in statements if not s["refusal"]}
    return bool(refused) and bool(made) and not refused & made


def table(rows: Sequence[tuple[int, str]]) -> str:
    """One line for each distinct text, with the ranks that have it."""
    sides = ranks_by_text(rows)
    labels = [f"{name_ranks(ranks)}:" for ranks in sides.values()]
    width = max(map(len, labels))
    return "\n".join(f"  {label:{width}} {t}" for label, t in zip(labels, sides, strict=True))


def explain(statements: Sequence[Any], ranks: Sequence[int], where: str) -> CollectiveError:
    sides = dict(zip(ranks, statements, strict=True))
    if refusals := {r: f"{s['shown']}: {s['refusal']}" for r, s in sides.items() if s["refusal"]}:
        text = table(list(refusals.items()))
        return CollectiveError(f"{where} failed on {name_ranks(refusals)}\n{text}", refusals)

    lines = [f"ranks disagree at {where}", table([(r, s["shown"]) for r, s in sides.items()])]
    votes = collections.Counter((s["name"], s["detail"]) for s in statements)
    if len(votes) > 1:
        (leader, most), (_, second) = votes.most_common(2)
        culprits = [
            r for r, s in sides.items() if most == second or (s["name"], s["detail"]) != leader
        ]
        lines.append("Every rank must make the same collective calls in the same order.")
        return CollectiveMismatchError("\n".join(lines), culprits)

    conflicts = [
        (i, j, sent, expected)
        for i, sender in enumerate(statements)
        for j, sent in enumerate(sender["splits"][0])
        if sent != (expected := statements[j]["splits"][1][i])
    ]
    lines += [
        f"Rank {ranks[i]} sends {sent} elements to rank {ranks[j]}, which expects {expected}."
        for i, j, sent, expected in conflicts[:8]
    ]
    involved = [{ranks[i], ranks[j]} for i, j, _, _ in conflicts]
    return CollectiveMismatchError(
        "\n".join(lines), set.intersection(*involved) or set.union(*involved)
    )
