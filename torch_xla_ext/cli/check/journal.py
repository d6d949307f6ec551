"""What the processes of one attempt tell `xlax check`: JSON lines in a file that outlives them.

Each process writes "plan" once, and for each case "start", "result" and then "done" or "broken".
The first "done" ends a case. After "broken", only new processes can go on.
"""

import dataclasses
import json
import os
import signal
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

_VERSION = 1
Event = dict[str, Any]


class Name(NamedTuple):
    group: str
    call: str
    dtype: str = ""

    def __str__(self) -> str:
        return f"{self.group}: {self.call} {self.dtype}".strip()


# The cases in which torchrun starts the ranks.
DEVICE_FIRST = "device first"
START_UPS = [Name("torchrun", "start-up", order) for order in ("group first", DEVICE_FIRST)]


@dataclasses.dataclass(frozen=True)
class Job:
    topology: str | None
    only: str
    timeout: float
    journal: str = ""
    first: int = 0  # Earlier attempts settled the cases before this one.

    def write(self, kind: str, **fields: Any) -> None:
        event = {"version": _VERSION, "kind": kind, "time": time.monotonic(), **fields}
        with open(self.journal, "ab", buffering=0) as file:  # One write, so lines do not mix.
            file.write(json.dumps(event).encode() + b"\n")

    def select(self, names: Sequence[Name], rank: int, ranks: int) -> list[tuple[int, int]]:
        """Announce the plan. Return each remaining case's number and its index in `names`."""
        chosen = [i for i, name in enumerate(names) if self.only.lower() in str(name).lower()]
        plan = [names[i] for i in chosen]
        self.write("plan", rank=rank, pid=os.getpid(), names=plan, ranks=ranks)
        return list(enumerate(chosen))[self.first :]


def end_with_parent() -> None:
    """`xlax check` holds the other end of stdin, and this process leads its own group."""

    def watch() -> None:
        os.read(0, 1)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


class Reader:
    def __init__(self, path: Path) -> None:
        path.touch()
        self._path, self._offset = path, 0

    def news(self) -> list[Event]:
        with self._path.open("rb") as file:
            file.seek(self._offset)
            *lines, unfinished = file.read().split(b"\n")
            self._offset = file.tell() - len(unfinished)
        return [json.loads(line) for line in lines]
