"""Shows a rank to `xlax status` and to its peers, and names a straggler in the log.

The beacon answers without the GIL, so this thread keeps ready what only Python can tell.
"""

import json
import logging
import os
import shlex
import sys
import threading
import time

from torch_xla_ext._compat import xla
from torch_xla_ext.guard import _native, flight, jobs, stragglers
from torch_xla_ext.guard.calls import stack_of
from torch_xla_ext.guard.guard import Guard
from torch_xla_ext.guard.peers import reports
from torch_xla_ext.schedule.rank import Rank

log = logging.getLogger("torch_xla_ext")

_TICK_SECONDS = 0.5
_PERIOD_SECONDS = 10.0  # Between two looks for a straggler.
_REPORTED_RANKS = 16  # Those waited for longest, or a job's reports would grow with its square.


class Reporter(threading.Thread):
    """`guard` is that of the rank's widest group, whose members are the job."""

    def __init__(self, rank: Rank, guard: Guard) -> None:
        super().__init__(name="xlax-reporter", daemon=True)
        self._rank, self.guard, peers = rank, guard, guard.peers
        self._stopped, self._pid = threading.Event(), os.getpid()
        path = os.fsencode(flight.path(guard.id, peers.global_rank))
        rank.activity.start(guard.streams.group, peers.contacts, flight.buffer_size(), path)
        self._publish()
        job = {
            "id": guard.id,
            "command": shlex.join(map(str, sys.argv)),
            "started": time.time(),
            "ranks": list(zip(peers.ranks, peers.processes, peers.contacts, strict=True)),
        }
        self._file: jobs.JobFile | None = None
        try:
            self._file = jobs.JobFile(job, peers.global_rank)
        except OSError as error:
            log.warning(
                "xlax: `xlax status` will not find this job here: %s. Set XLAX_RUNTIME_DIR to a "
                "folder that you can write to.",
                error,
            )
        self.start()

    def stop(self) -> None:
        if os.getpid() == self._pid:
            self._stopped.set()
            self.join()
            if self._file:
                self._file.remove()

    def run(self) -> None:
        looked, activity = time.monotonic(), self._rank.activity
        watch = stragglers.Watch(looked) if self.guard.peers.rank == 0 else None
        while not self._stopped.wait(_TICK_SECONDS):
            if activity.stack_is_wanted():  # Not always: a held frame keeps its tensors alive.
                activity.show_stack(stack_of(self.guard.thread))
            self._publish()
            if watch and time.monotonic() > looked + _PERIOD_SECONDS:
                looked = time.monotonic()
                if found := watch.update(self._everyones_waits(), looked):
                    watch = None
                    log.warning(
                        "xlax: rank %d keeps making the others wait, for %.0f%% of the time. It "
                        "causes %.0f%% of all waiting. `xlax status --stack %d` shows where it is.",
                        *(found.rank, 100 * found.time, 100 * found.share, found.rank),
                    )

    def _publish(self) -> None:
        waits: dict[int, tuple[float, int]] = {}
        for guard in list(self._rank.guards):
            for late, wait in zip(guard.peers.ranks, guard.waits(), strict=True):
                if wait.votes:
                    seconds, calls = waits.get(late, (0, 0))
                    waits[late] = seconds + wait.seconds, calls + wait.votes
        longest = sorted(waits, key=waits.__getitem__)[-_REPORTED_RANKS:]
        report = {
            "compiles": (xla.metric("CompileTime") or [0])[0],
            "waits": [(late, *waits[late]) for late in longest],
        }
        self._rank.activity.publish(json.dumps(report))

    def _everyones_waits(self) -> stragglers.Waits:
        peers = self.guard.peers
        statuses = _native.probe(peers.contacts, _TICK_SECONDS, _native.REPORT)
        return stragglers.waits_in(reports(peers.ranks, statuses))
