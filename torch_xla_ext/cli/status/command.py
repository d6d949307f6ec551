"""Show what each rank of a running job is doing. Run it on any host of the job, as its owner."""

import argparse
import concurrent.futures
import contextlib
import json
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from typing import Any

from torch_xla_ext.cli.status.survey import VERSION, survey
from torch_xla_ext.errors import name_ranks
from torch_xla_ext.guard import jobs
from torch_xla_ext.guard.calls import printable

_WATCH_SECONDS = 2.0
_STUCK_SECONDS = 3.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_FINDINGS = {
    "gone": "Gone (exited, killed, or done with the group)",
    "frozen": "Frozen (stopped, or cut off)",
    "behind": "Behind (others wait in a call not yet made)",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("job", nargs="?", default="", help="a job's id or its start, if several are running")
    add("--stack", type=int, action="append", default=[], metavar="RANK", help="add its stack")
    add("--json", action="store_true", help="print one line of JSON, with every job in full")
    add("--watch", action="store_true", help=f"repeat every {_WATCH_SECONDS:g} s, until Ctrl-C")


def main(args: argparse.Namespace) -> int:
    with contextlib.suppress(KeyboardInterrupt, BrokenPipeError):
        _show(args, _find(args.job, args.stack))
        while args.watch:
            time.sleep(_WATCH_SECONDS)
            _show(args, _find(args.job))
    return 0


def _find(prefix: str, ranks: Collection[int] = ()) -> list[dict[str, Any]]:
    try:
        found = [job for job in jobs.running() if job["id"].startswith(prefix)]
    except OSError as error:
        sys.exit(f"xlax status: {error}. Set XLAX_RUNTIME_DIR for the job and for this command.")
    if others := [job["id"] for job in found if job["version"] != jobs.VERSION]:
        print(f"xlax status: {', '.join(others)}: from another version of xlax", file=sys.stderr)
    found = [job for job in found if job["id"] not in others]
    if prefix and not found:
        sys.exit(f"xlax status: no running job has the id {prefix!r}; leave it out to list them.")
    if found and (absent := set(ranks) - {row[0] for job in found for row in job["ranks"]}):
        sys.exit(f"xlax status: no job has {name_ranks(absent)}.")
    return found


def _show(args: argparse.Namespace, found: Sequence[dict[str, Any]]) -> None:
    if args.json:
        with concurrent.futures.ThreadPoolExecutor() as pool:
            surveys = list(pool.map(lambda job: survey(job, args.stack), found))
        return print(json.dumps({"version": VERSION, "jobs": surveys}), flush=True)
    if len(found) == 1:
        lines = list(_describe(survey(found[0], args.stack), args.stack))
    elif found:
        lines = ["Several jobs are running. Name one, as in `xlax status ID`.", *map(_title, found)]
    else:
        lines = ["No xlax job of yours is running on this host."]
    clear = _CLEAR_SCREEN if args.watch and sys.stdout.isatty() else ""
    return print(clear + "\n".join(map(printable, lines)), flush=True)


def _title(job: dict[str, Any]) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(job["started"]))
    return f"Job {job['id']}, world size {len(job['ranks'])}, since {since}: {job['command']}"


def _cells(row: dict[str, Any]) -> list[str]:
    age = shown = "-"
    if call := row["call"]:
        number = f"#{call['number']}" if call["number"] else ""
        age = f"{call['seconds']:.1f} s"
        shown = f"{call['group']}{number} {call['text']} at {call['site']}"
    cells = [row[key] for key in ("rank", "host", "pid", "state", "compiles")]
    cells += f"{row['wait_share']:.0%}", age, shown
    return ["-" if cell is None else printable(str(cell)) for cell in cells]


def _describe(job: dict[str, Any], stacks: Collection[int]) -> Iterator[str]:
    rows = job["ranks"]
    table = [["RANK", "HOST", "PID", "STATE", "COMPILES", "WAITED FOR", "AGE", "LAST CALL"]]
    table += map(_cells, rows)
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    yield _title(job)
    yield from ("  ".join(map(str.ljust, cells, widths)).rstrip() for cells in table)
    found = {text: [r for r in rows if r["state"] == state] for state, text in _FINDINGS.items()}
    if not any(found.values()):  # As when two ranks use two groups in opposite orders.
        found["Behind, but waiting in another call"] = [row for row in rows if row["behind"]]
    found["Python does not run (native code holds the GIL)"] = [
        row for row in rows if (row["python_silent_seconds"] or 0) > _STUCK_SECONDS
    ]
    for text, named in found.items():
        if named:
            yield f"{text}: {name_ranks(row['rank'] for row in named)}"
    if job["failure"]:
        yield f"The job has failed: {job['failure'].splitlines()[0]}"
    for row in rows:
        if row["stack"]:
            yield f"Rank {row['rank']}, innermost call last:"
            yield from (f"  {line}" for line in row["stack"])
        elif row["rank"] in stacks:
            yield f"Rank {row['rank']} gave no stack, since its Python does not run."
