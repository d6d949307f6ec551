"""The cases of `xlax check` in which torchrun starts the ranks. Each rank runs this module."""

import subprocess
import sys

from torch_xla_ext.cli.check.install import last_lines
from torch_xla_ext.cli.check.journal import DEVICE_FIRST, Name, end_with_parent


def launch(name: Name, ranks: int) -> None:
    """The devices must be free."""
    run = [sys.executable, "-P", "-m", "torch_xla_ext.cli", "run", "-n", str(ranks)]
    done = subprocess.run(
        [*run, "-m", __name__, name.dtype], stderr=subprocess.PIPE, errors="replace"
    )
    if done.returncode:
        raise RuntimeError(last_lines(done.stderr))


def main() -> None:
    end_with_parent()
    import torch
    import torch.distributed as dist
    import torch_xla

    if sys.argv[1] == DEVICE_FIRST:
        torch_xla.manual_seed(0)
    dist.init_process_group("xlax")
    from torch_xla_ext.cli import catalog
    from torch_xla_ext.cli.check import cases

    if dist.get_world_size() > 1:
        cases.on_device()
    catalog.verify("all_gather", dtype=torch.int32)  # RANK need not follow the devices' order.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
