"""The `xlax` command. Each subcommand's `command.py` has `add_arguments` and `main`."""

import argparse
import importlib
from collections.abc import Sequence

_COMMANDS = {
    "run": "run a script on several ranks",
    "status": "show what each rank of a running job is doing",
    "check": "prove the backend on this machine's devices, or compile it for a TPU topology",
    "bench": "measure the collectives beside their peers",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="xlax", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary, add_help=False)
    chosen, rest = parser.parse_known_args(argv)
    # Only the chosen module loads, so that `check` can explain an install that does not import.
    module = importlib.import_module(f"{__name__}.{chosen.command}.command")
    parser = argparse.ArgumentParser(
        prog=f"xlax {chosen.command}", description=module.__doc__, allow_abbrev=False
    )
    module.add_arguments(parser)
    return int(module.main(parser.parse_args(rest)))
