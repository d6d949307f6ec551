"""Works out, from the ranks' reports, which rank the others wait for."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# By the rank that waited and then the rank that came last: the seconds, and in how many calls.
Waits = Mapping[int, Mapping[int, Sequence[float]]]

# A rank is named once, in this many periods in a row, the others have lost much time to it alone.
_PERIODS = 3
_LEAST_CALLS = 3  # A period goes on until it has come last this often, since steps may be slow.
_LEAST_TIME = 0.2  # Of the period, for the rank that waited longest.
_LEAST_SHARE = 0.75  # Of all waiting.


def waits_in(reports: Mapping[int, Any]) -> Waits:
    rows = {rank: report["python"].get("waits", ()) for rank, report in reports.items()}
    return {rank: {late: wait for late, *wait in row} for rank, row in rows.items()}


def shares(waits: Waits) -> dict[int, float]:
    """Each rank's part in all the time that ranks have waited for another."""
    caused: dict[int, float] = collections.defaultdict(float)
    for row in waits.values():
        for late, (seconds, _) in row.items():
            caused[late] += seconds
    whole = sum(caused.values())
    return {late: seconds / whole for late, seconds in caused.items() if seconds}


class Straggler(NamedTuple):
    rank: int
    share: float
    time: float  # The part of the last period for which some rank waited for it.


class Watch:
    def __init__(self, now: float) -> None:
        self._start, self._suspects = now, collections.deque[int | None](maxlen=_PERIODS)
        self._before: Waits = {}

    def update(self, waits: Waits, now: float) -> Straggler | None:
        """Takes the waits since the job began. Gives a rank that keeps making the rest wait."""
        recent = {
            rank: {
                late: [max(0, a - b) for a, b in zip(wait, before.get(late, (0, 0)), strict=True)]
                for late, wait in row.items()
            }
            for rank, row in waits.items()
            for before in [self._before.get(rank, {})]
        }
        if not (parts := shares(recent)):
            return None
        late = max(parts, key=parts.__getitem__)
        seconds, calls = max(row[late] for row in recent.values() if late in row)
        if calls < _LEAST_CALLS:
            return None
        found = Straggler(late, parts[late], min(1, seconds / (now - self._start)))
        is_suspect = found.share >= _LEAST_SHARE and found.time >= _LEAST_TIME
        self._suspects.append(late if is_suspect else None)
        self._start, self._before = now, {**self._before, **waits}
        return found if self._suspects.count(late) == _PERIODS else None
