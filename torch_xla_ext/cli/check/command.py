"""Run each collective, dtype and kind of group on this machine's devices against known answers.

With no PJRT_DEVICE and no TPU, the device is MULTICPU. The exit code is 0 if no case went wrong, 1
if one did, and 2 if the check could not run.
"""

import argparse
import os
import signal
import sys

from torch_xla_ext.cli import _flags
from torch_xla_ext.cli.check import install
from torch_xla_ext.cli.check.journal import Job
from torch_xla_ext.cli.check.report import Report
from torch_xla_ext.cli.check.supervisor import START_SECONDS, Result, Supervisor
from torch_xla_ext.utils import settings, versions

_DEFAULT_RANKS = 4  # The fewest that form every kind of group.
_MAX_SECONDS = 86400
# Left by an outer launcher, these would tell the ranks that they belong to its job.
_LAUNCHER = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID")


def _seconds(text: str) -> float:
    if not text.replace(".", "", 1).isdecimal() or not 1 <= float(text) <= _MAX_SECONDS:
        raise argparse.ArgumentTypeError(f"expected 1 to {_MAX_SECONDS} seconds, got {text!r}")
    return float(text)


def _topology(text: str) -> str:
    if ":" not in text:
        raise argparse.ArgumentTypeError(
            f"expected a topology such as v4:2x2x1, v5e:4x4 or v6e:16x16, got {text!r}"
        )
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group()
    where.add_argument(
        "-n",
        type=_flags.count,
        help=f"the number of MULTICPU ranks (default: CPU_NUM_DEVICES, or {_DEFAULT_RANKS})",
    )
    where.add_argument(
        "--topology",
        type=_topology,
        help="run nothing, but compile the lowerings and training steps for a TPU such as v5e:4x4",
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="TEXT",
        help='only the cases whose name, such as "world: scatter int64", contains TEXT',
    )
    parser.add_argument(
        "--timeout",
        type=_seconds,
        default=120.0,
        metavar="SECONDS",
        help="after this long, a case counts as hung (default: %(default)g)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of the table")


def _environment(device: str, count: int | None) -> dict[str, str]:
    env = {name: value for name, value in os.environ.items() if name not in _LAUNCHER}
    env["PJRT_DEVICE"] = device
    try:
        settings.require_device(device)
    except ValueError as error:
        raise install.CannotCheck(str(error)) from None
    if device == "MULTICPU":
        versions.require_jaxlib("PJRT_DEVICE=MULTICPU")
        env["CPU_NUM_DEVICES"] = str(count or env.get("CPU_NUM_DEVICES", _DEFAULT_RANKS))
    elif device == "CPU":
        raise install.CannotCheck(
            "PJRT_DEVICE=CPU runs no collectives between processes; unset it, or use MULTICPU."
        )
    elif count:
        raise install.CannotCheck(
            f"-n counts MULTICPU ranks, but the device is {device}, which gets one rank for each "
            "chip; leave -n out, or set PJRT_DEVICE=MULTICPU."
        )
    if device != "TPU":  # A real TPU learns about its slice from the metadata server.
        env["TPU_SKIP_MDS_QUERY"] = "1"
    return env


def _show_progress(results: list[Result], number: int) -> None:
    line = f"[{number + 1}/{len(results)}] {results[number].name}"
    if sys.stderr.isatty():
        print(f"\x1b[K{line}", end="\r", file=sys.stderr, flush=True)
    elif number == 0 or results[number - 1].name[:2] != results[number].name[:2]:
        print(line, file=sys.stderr, flush=True)


def _check(args: argparse.Namespace, report: Report) -> None:
    versions.require_supported_torch()
    if args.topology:
        env = dict(os.environ)
    else:
        report.device = os.environ.get("PJRT_DEVICE") or install.probe_device(START_SECONDS)
        env = _environment(report.device, args.n)
    job = Job(args.topology, args.only, args.timeout)
    supervisor = Supervisor(job, env, lambda number: _show_progress(supervisor.results, number))
    try:
        supervisor.run()
    except install.CannotCheck:
        if supervisor.ranks is None and not args.topology:
            install.probe_device(START_SECONDS)  # If the install is the cause, this says more.
        raise
    finally:
        report.results, report.ranks = supervisor.results, supervisor.ranks
    if not report.results:
        example = "compile: scatter s64" if args.topology else "world: scatter int64"
        raise install.CannotCheck(
            f'--only {args.only!r} matches no case; their names look like "{example}".'
        )
    if all(result.status == "skipped" for result in report.results):
        raise install.CannotCheck("every chosen case was skipped; use more ranks.")


def main(args: argparse.Namespace) -> int:
    report, interrupted = Report(install.installed_versions(), args.topology), False
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        _check(args, report)
    except (install.CannotCheck, ImportError) as error:
        report.problem = str(error)
    except KeyboardInterrupt:
        report.problem, interrupted = "interrupted.", True
    finally:
        signal.signal(signal.SIGTERM, previous)
    if sys.stderr.isatty():
        print("\x1b[K", end="", file=sys.stderr, flush=True)
    print(report.as_json() if args.json else report.as_text())
    return 128 + signal.SIGINT if interrupted else report.exit_code
