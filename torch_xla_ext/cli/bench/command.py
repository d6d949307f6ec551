"""Measure xlax beside the stock `xla` backend, `xm.mesh_reduce` and a Gloo side group.

All run in the same processes, in alternating rounds, and are timed until the result is ready.
"""

import argparse
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch_xla_ext.cli import _device, _flags
from torch_xla_ext.cli.bench import report
from torch_xla_ext.utils import settings, versions

FORMAT_VERSION = 1
_SIZES = (8, 4 << 10, 256 << 10, 4 << 20, 32 << 20, 256 << 20)
_RANKS = [sys.executable, "-m", "torch_xla_ext.cli.bench.ranks"]
_ONE_RANK = [sys.executable, "-P", str(Path(__file__).with_name("one_rank.py"))]
_WARM_UP, _TURNS = 5, 150
_MATMULS = "matmul-heavy step, one rank"
_CORRECTIONS = "host time of a step with all corrections, one rank"
_LARGE_MODELS = {report.FSDP_MEMORY: 4, report.FSDP_STEP: 2, report.CHECKPOINTING: 1}
_EVALUATION = {report.GENERATE: 1, report.PREDICT: 2}
_ON_FOUR_RANKS = [
    f"all_gather_object, {size} array, 4 ranks" for size in ("256 KiB", "1 MiB", "4 MiB")
]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-n", type=_flags.count, nargs="+", default=[2, 4, 8], help="rank counts on MULTICPU")
    add("--max-bytes", type=_flags.count, default=_SIZES[-1], help="leave out larger sizes")
    add("--only", default="", metavar="TEXT", help="only calls or targets with this in their name")
    add("--targets", action="store_true", help="measure the project's speed targets instead")
    add("--out", type=Path, default=Path("xlax-bench"), help="folder for the JSON and the plot")


def _launch(job: dict[str, Any], **variables: str) -> list[dict[str, Any]]:
    """Run a job in fresh ranks. Returns the rows that it finished, even if it then failed."""
    with tempfile.NamedTemporaryFile("r") as rows:
        command = [*_RANKS, json.dumps(job), rows.name]
        # Gloo greets on stdout, which is for the table.
        ended = subprocess.run(command, env=os.environ | variables, stdout=subprocess.DEVNULL)
        found = [json.loads(line) for line in rows]
    if ended.returncode:
        found.append({"failure": f"the ranks ended with code {ended.returncode} ({variables})"})
    return found


def _take_turns(work: str, *sides: dict[str, str]) -> list[float]:
    """The median seconds of a step in a process with each side's variables."""

    def start(variables: dict[str, str]) -> subprocess.Popen[bytes]:
        env, pipe = os.environ | {"CPU_NUM_DEVICES": "1"} | variables, subprocess.PIPE
        return subprocess.Popen([*_ONE_RANK, work], 0, stdin=pipe, stdout=pipe, env=env)

    def step(process: subprocess.Popen[bytes]) -> float:
        assert process.stdin and process.stdout
        process.stdin.write(b"\n")
        return float(process.stdout.readline())

    with start(sides[0]) as ours, start(sides[1]) as theirs:
        rounds = [(step(ours), step(theirs)) for _ in range(_WARM_UP + _TURNS)]
    return [*map(statistics.median, zip(*rounds[_WARM_UP:], strict=True))]


def _one_rank_targets(device: str, only: str) -> Iterator[report.Row]:
    # Tracing is the same for every device, and two processes cannot share a TPU's chips.
    cpu = {"PJRT_DEVICE": "CPU"}
    on, off = (cpu | {"TORCH_DEVICE_BACKEND_AUTOLOAD": value} for value in "10")
    try:
        if only in _CORRECTIONS:
            ours, theirs = _take_turns("training", on, off)
            yield report.target(_CORRECTIONS, "the package switched off", ours, theirs, 1.05)
        if only in _MATMULS and device == "MULTICPU":
            ours, theirs = _take_turns("matmuls", {}, cpu)
            yield report.target(_MATMULS, "PJRT_DEVICE=CPU", ours, theirs, 1.1)
    except (OSError, ValueError):
        yield {"failure": "a process of a target for one rank ended early"}


def main(args: argparse.Namespace) -> int:
    try:
        _device.prepare_environment()
        settings.require_device(os.environ["PJRT_DEVICE"])
        args.out.mkdir(parents=True, exist_ok=True)
    except (ImportError, OSError, ValueError) as error:
        print(f"xlax bench: {error}", file=sys.stderr)
        return 2
    device = os.environ["PJRT_DEVICE"]
    sizes = [size for size in _SIZES if size <= args.max_bytes]
    job = {"kind": "targets" if args.targets else "sweep", "sizes": sizes, "only": args.only}
    rows = []
    if device != "MULTICPU":  # The hardware decides how many ranks there are.
        rows += _launch(job)
    else:
        for count in [2] if args.targets else args.n:
            rows += _launch(job, CPU_NUM_DEVICES=str(count))
        for name in _ON_FOUR_RANKS:
            if args.targets and args.only in name:
                rows += _launch(job | {"only": name}, CPU_NUM_DEVICES="4")
        for name, count in _LARGE_MODELS.items():
            if args.targets and args.only in name:  # Each in fresh ranks, for their memory.
                rows += _launch({"kind": "large model", "only": name}, CPU_NUM_DEVICES=str(count))
        for name, count in _EVALUATION.items():
            if not args.targets or args.only not in name:
                continue
            if versions.installed("transformers") and versions.installed("accelerate"):
                rows += _launch({"kind": "evaluation", "only": name}, CPU_NUM_DEVICES=str(count))
            else:
                print(f"Left out, for lack of transformers or accelerate: {name}", file=sys.stderr)
    if args.targets:
        rows += _one_rank_targets(device, args.only)
    failures = [row["failure"] for row in rows if "failure" in row]
    rows = [row for row in rows if "failure" not in row]
    if not rows and not failures:
        failures.append(f"no call matches --only {args.only!r} and --max-bytes {args.max_bytes}")

    print(report.target_table(rows) if args.targets else report.sweep_table(rows))
    path = args.out / f"{job['kind']}.json"
    machine = {"device": device, "cores": os.cpu_count(), "platform": platform.platform()}
    packages = {name: versions.installed(name) for name in ("torch-xla-ext", "torch", "torch_xla")}
    document = {"version": FORMAT_VERSION, **machine, "versions": packages, "rows": rows}
    if rows:
        path.write_text(json.dumps(document, indent=1))
        print(f"Wrote {path}", file=sys.stderr)
        if not args.targets:
            print(report.plot(rows, device, path.with_suffix(".png")), file=sys.stderr)
    failures += [f"wrong values from xlax in {row['call']}" for row in rows if report.is_wrong(row)]
    for failure in failures:
        print(f"xlax bench: {failure}", file=sys.stderr)
    return 1 if failures else 0
