"""Run a script on several ranks with torchrun, whose flags all apply.

If the script imports accelerate or Lightning, that uses xlax. With no PJRT_DEVICE and no TPU, the
device is MULTICPU. The exit code is that of the rank that failed.
"""

import argparse
import datetime
import os
import re
import signal
import sys
import uuid
from pathlib import Path

import torch.distributed as dist
from torch.distributed import run as torchrun
from torch.distributed.elastic.multiprocessing.api import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

from torch_xla_ext.bootstrap import addresses, stores
from torch_xla_ext.cli import _device, _flags
from torch_xla_ext.utils import settings

_TORCHRUN_PORT = 29500


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s {-n N [torchrun's flags] | --spawn} script.py [args]"
    ranks = parser.add_mutually_exclusive_group(required=True)
    ranks.add_argument(
        "--spawn",
        action="store_true",
        help="run the script once, for it to start the ranks with torch.multiprocessing.spawn",
    )
    ranks.add_argument(
        "-n",
        "--nproc-per-node",
        "--nproc_per_node",
        type=lambda text: str(_flags.count(text)),  # torchrun wants a string.
        metavar="N",
        help="the number of ranks on this host: one for each device",
    )
    for action in torchrun.get_args_parser()._actions:
        if action.dest not in ("help", "nproc_per_node"):
            parser._add_action(action)
    parser.set_defaults(master_port=os.environ.get("PET_MASTER_PORT"))


def _prepare_environment(processes: int) -> None:
    _device.prepare_environment(processes)
    paths = [str(Path(__file__).with_name("site")), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))


def _serve_on_loopback(args: argparse.Namespace) -> dist.TCPStore | None:
    """For a job on one host, open the store that torchrun then shares.

    torchrun's own would listen on every interface, and on a port that another job may hold.
    """
    one_host = args.nnodes in ("1", "1:1")
    static = args.rdzv_backend == "static" and not args.rdzv_endpoint
    if not (one_host and (static or args.standalone)):
        args.master_port = args.master_port or _TORCHRUN_PORT
        return None
    if args.master_port:
        addresses.listen(
            addresses.LOOPBACK, args.master_port
        ).close()  # Raises if the port is taken.
    store = stores.serve_store(args.master_port or 0, datetime.timedelta(minutes=5), one_host=True)
    if args.standalone:
        args.rdzv_id = str(uuid.uuid4())
    args.standalone, args.rdzv_backend, args.rdzv_endpoint = False, "static", ""
    args.master_addr, args.master_port = addresses.LOOPBACK, store.port
    return store


def _exit_code(error: ChildFailedError) -> int:
    """A rank that loses a peer raises, and so exits with 1. Any other code is nearer the cause."""
    codes = [failure.exitcode for _, failure in sorted(error.failures.items())]
    code = min(codes, key=lambda code: (code == -signal.SIGTERM, code == 1))
    return code if code > 0 else 128 - code


def _fail(message: str) -> int:
    print(f"xlax run: {message}", file=sys.stderr)
    return 2


def _wrong_number(args: argparse.Namespace) -> str | None:
    hosts = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", args.nnodes)
    if not hosts or int(hosts[1]) > (most := int(hosts[2] or hosts[1])):
        return (
            "--nnodes must be a count of hosts, or MIN:MAX with the smaller count first, but is "
            f"{args.nnodes!r}."
        )
    if args.max_restarts < 0:
        return f"--max-restarts must be 0 or more, but is {args.max_restarts}."
    if not args.monitor_interval > 0:
        return f"--monitor-interval must be more than 0 seconds, but is {args.monitor_interval}."
    if not 0 <= args.node_rank < most:
        return f"--node-rank must be below --nnodes, from 0 to {most - 1}, but is {args.node_rank}."
    return None


def main(args: argparse.Namespace) -> int:
    if not (args.module or args.no_python or os.path.exists(args.training_script)):
        return _fail(f"there is no script {args.training_script!r}; to run a module, pass -m.")
    if args.run_path:  # Its workers are forked or spawned from this process, not started anew.
        return _fail("--run-path is not supported; leave it out.")
    if fault := _wrong_number(args):
        return _fail(fault)
    if args.spawn and args.nnodes != "1:1":
        return _fail("with --spawn the script numbers the hosts itself; leave out --nnodes.")
    try:
        _prepare_environment(int(args.nproc_per_node or 1))
    except (ImportError, ValueError) as error:
        return _fail(str(error))
    try:
        settings.require_device(os.environ["PJRT_DEVICE"])
    except ValueError as error:
        print(f"xlax run: {error} Going on, in case the script registers it.", file=sys.stderr)
    if args.spawn:
        python = [] if args.no_python else [sys.executable, "-u", *["-m"] * args.module]
        command = [*python, args.training_script, *args.training_script_args]
        os.execvp(command[0], command)
    try:
        store = _serve_on_loopback(args)
    except (OSError, OverflowError) as error:
        return _fail(f"cannot use --master-port {args.master_port} ({error}); leave it out.")
    try:
        torchrun.run(args)
    except ChildFailedError as error:
        for rank, failure in sorted(error.failures.items()):
            how = f"code {failure.exitcode}" if failure.exitcode > 0 else failure.signal_name()
            print(f"xlax run: rank {rank} ended with {how}", file=sys.stderr)
        return _exit_code(error)
    except SignalException as error:
        return 128 + error.sigval
    finally:
        del store
    return 0
