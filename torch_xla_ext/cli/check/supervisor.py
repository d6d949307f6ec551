"""Watches the processes that run the cases, and replaces them after a hang or a crash."""

import collections
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from torch_xla_ext.cli.check.install import CannotCheck, last_lines
from torch_xla_ext.cli.check.journal import Event, Job, Name, Reader
from torch_xla_ext.errors import name_ranks, ranks_by_text

START_SECONDS = 300.0
# How long ranks get to say who is at fault, or to exit.
_GRACE_SECONDS = 10.0
_TRACEBACK = "Traceback (most recent call last):"


@dataclasses.dataclass
class Result:
    name: Name
    status: str = "not run"  # Or ok, skipped, failed, hung, crashed.
    detail: str = ""


def _is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] not in "ZX"
    except OSError:
        return False


class Supervisor:
    """`results` and `ranks` are known once the first processes have started."""

    def __init__(self, job: Job, env: dict[str, str], progress: Callable[[int], None]) -> None:
        self.results: list[Result] = []
        self.ranks: int | None = None
        self._job, self._env, self._progress = job, env, progress
        self._next = 0
        self._pids: dict[int, int] = {}
        self._events: dict[int, list[Event]] = collections.defaultdict(list)

    def run(self) -> None:
        while self.ranks is None or self._next < len(self.results):
            self._pids.clear()
            self._events.clear()
            with tempfile.TemporaryDirectory(prefix="xlax-check-") as folder:
                journal, log = Path(folder, "journal"), Path(folder, "log")
                reader = Reader(journal)
                with self._worker(journal, log) as process:
                    self._watch(process, reader, log)

    @contextlib.contextmanager
    def _worker(self, journal: Path, log: Path) -> Iterator[subprocess.Popen[bytes]]:
        job = dataclasses.replace(self._job, journal=str(journal), first=self._next)
        module = "torch_xla_ext.cli.check.worker"
        with log.open("ab") as output:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", module, json.dumps(dataclasses.asdict(job))],
                env=self._env,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        with process:
            try:
                yield process
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                end = time.monotonic() + _GRACE_SECONDS  # A TPU is free only once its rank is gone.
                while any(map(_is_alive, self._pids.values())) and time.monotonic() < end:
                    time.sleep(0.05)

    def _read(self, reader: Reader) -> None:
        for event in reader.news():
            if event["kind"] == "unable":
                raise CannotCheck(event["error"])
            if event["kind"] == "plan":
                self._pids[event["rank"]] = event["pid"]
                self.ranks = event["ranks"]
                self.results = self.results or [Result(Name(*name)) for name in event["names"]]
            elif event["kind"] != "done":
                self._events[event["case"]].append(event)
            elif event["case"] == self._next:
                self._settle(event["status"], event["detail"], "result")

    def _settle(self, status: str, summary: str, *kinds: str, output: str = "") -> None:
        """End the current case, quoting each rank's first error among the events of `kinds`."""
        first: dict[int, str] = {}
        for event in self._events.pop(self._next, []):
            if event["kind"] in kinds and event["error"]:
                first.setdefault(event["rank"], event["error"])
        quotes = [
            error if self._job.topology else f"{name_ranks(ranks)}: {error}"
            for error, ranks in ranks_by_text(sorted(first.items())).items()
        ]
        result = self.results[self._next]
        result.status = status
        result.detail = "\n".join(filter(None, [summary, *quotes[:4], output]))
        self._next += 1

    def _watch(self, process: subprocess.Popen[bytes], reader: Reader, log: Path) -> None:
        """Return when the cases are over, or when the current one took its processes with it."""
        current, since = None, time.monotonic()
        while True:
            ended = process.poll() is not None
            self._read(reader)
            now = time.monotonic()
            if not self._pids:
                if ended or now - since > START_SECONDS:
                    how = "ended" if ended else f"took over {START_SECONDS:g} s"
                    said = last_lines(log.read_text(errors="replace"))
                    raise CannotCheck(f"the processes {how} while starting:\n{said}")
            elif self._next == len(self.results):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_GRACE_SECONDS)  # Other hosts may not have finished yet.
                return
            else:
                if current != self._next:
                    current, since = self._next, now
                    self._progress(self._next)
                events = self._events[self._next]
                began = min([since, *(event["time"] for event in events)])
                if (
                    ended
                    or any(event["kind"] == "broken" for event in events)
                    or now - began > self._job.timeout + _GRACE_SECONDS
                ):
                    self._give_up(process, now - began >= self._job.timeout, log)
                    return
            time.sleep(0.05)

    def _give_up(self, process: subprocess.Popen[bytes], late: bool, log: Path) -> None:
        kinds = "result", "broken"
        if late:
            self._settle("hung", f"for more than {self._job.timeout:g} s", *kinds)
            return
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)  # Peers can notice a death before it is complete.
        if all(map(_is_alive, self._pids.values())):
            self._settle("failed", "and left the group unusable", *kinds)
        else:
            output = last_lines(log.read_text(errors="replace"), 1000).splitlines()
            # The launcher's traceback comes last, and says only that a process ended.
            cut = output.index(_TRACEBACK) if _TRACEBACK in output else len(output)
            self._settle("crashed", "a process", *kinds, output="\n".join(output[:cut][-25:]))
