"""Asks the ranks of running jobs how they are. The result is what `--json` prints."""

import time
from collections.abc import Collection, Sequence
from typing import Any

from torch_xla_ext.guard import _native, stragglers
from torch_xla_ext.guard.peers import Verdict, reports

VERSION = 1
_ANSWER_SECONDS = 1.5  # After this, a rank counts as frozen.
_STACK_SECONDS = 1.2  # A rank's Python looks twice a second whether its stack is wanted.


def survey(job: dict[str, Any], stacks: Collection[int]) -> dict[str, Any]:
    """`job` is from `jobs.running`, and `stacks` are the ranks whose stack is wanted."""
    ranks, processes, contacts = zip(*job["ranks"], strict=True)
    asked = {rank: contact for rank, contact in zip(ranks, contacts, strict=True) if rank in stacks}
    start = time.monotonic()
    _native.probe(list(asked.values()), _ANSWER_SECONDS / 10, _native.STACK)
    statuses = _native.probe(contacts, _ANSWER_SECONDS, _native.REPORT)
    found = reports(ranks, statuses)
    awaited: dict[str, int] = {}  # In each group, the last collective of any rank that waits.
    for rank, status in zip(ranks, statuses, strict=True):
        for group, count in found[rank]["entered"].items() if status.waiting else ():
            awaited[group] = max(count, awaited.get(group, 0))

    rows = []
    for rank, (host, pid), status in zip(ranks, processes, statuses, strict=True):
        report = found.get(rank, {})
        lags = [awaited.get(group, 0) - n for group, n in report.get("entered", {}).items()]
        behind = max([0, *lags])
        states = {"gone": status.gone, "frozen": status.silent, "waiting": status.waiting}
        state = next(filter(states.get, states), "behind" if behind else "running")
        rows.append(
            {
                **{"rank": rank, "host": host, "pid": pid, "state": state, "behind": behind},
                "call": report.get("call"),
                "compiles": report.get("python", {}).get("compiles"),
                "wait_share": 0.0,
                "python_silent_seconds": report.get("python_age"),
                "stack": None,
            }
        )
    _add_shares(rows, stragglers.waits_in(found))
    _add_stacks(
        [row for row in rows if row["rank"] in asked and row["rank"] in found], asked, start
    )
    verdict = next(filter(None, (status.verdict for status in statuses)), None)
    return {
        **{key: job[key] for key in ("id", "command", "started")},
        "failure": verdict and Verdict.decode(verdict).cause,
        "ranks": rows,
    }


def _add_shares(rows: Sequence[dict[str, Any]], ended: stragglers.Waits) -> None:
    """The waits that are still going on count against the ranks that are behind or frozen."""
    late = [row["rank"] for row in rows if row["state"] in ("behind", "frozen")]
    seconds = sum(r["call"]["seconds"] for r in rows if r["state"] == "waiting" and r["call"])
    shares = stragglers.shares({**ended, -1: {rank: (seconds / len(late), 1) for rank in late}})
    for row in rows:
        row["wait_share"] = shares.get(row["rank"], 0.0)


def _add_stacks(rows: Sequence[dict[str, Any]], contacts: dict[int, Any], start: float) -> None:
    while rows:
        is_last = time.monotonic() > start + _STACK_SECONDS
        asked = [contacts[row["rank"]] for row in rows]
        statuses = _native.probe(asked, _ANSWER_SECONDS / 3, _native.STACK)
        for row, status in zip(rows, statuses, strict=True):
            row["stack"] = [line.strip() for line in status.stack.splitlines()] or None
        if rows := [row for row in rows if not (row["stack"] or is_last)]:
            time.sleep(0.1)
