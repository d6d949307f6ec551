"""The TCP store through which the ranks of a job first meet."""

import datetime
import errno
import os

import torch.distributed as dist

from torch_xla_ext.bootstrap.addresses import LOOPBACK, listen
from torch_xla_ext.utils import settings


def serve_store(port: int, timeout: datetime.timedelta, *, one_host: bool) -> dist.TCPStore:
    """Host a TCPStore, or join the one that is already on that port. Port 0 picks a free one."""
    descriptor = None
    try:
        with listen(LOOPBACK if one_host else "0.0.0.0", port) as listener:
            port = listener.getsockname()[1]
            if one_host:  # Left to itself, the store listens on every interface.
                descriptor = listener.detach()
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return dist.TCPStore(LOOPBACK, port, timeout=timeout)
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        multi_tenant=True,
        master_listen_fd=descriptor,
    )


def master_store(rank: int, timeout: datetime.timedelta, *, one_host: bool) -> dist.TCPStore:
    """The store at MASTER_ADDR and MASTER_PORT, which torchrun or else rank 0 hosts."""
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise ValueError(
            f"The ranks cannot find each other without {' and '.join(missing)}; "
            "set both variables, or launch with torchrun."
        )
    port = settings.integer("MASTER_PORT", 1, 65535)
    if rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return serve_store(port, timeout, one_host=one_host)
    return dist.TCPStore(LOOPBACK if one_host else os.environ["MASTER_ADDR"], port, timeout=timeout)


def launched_on_one_host(world_size: int) -> bool:
    """Whether the launcher's variables show that all ranks are on this host."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return settings.integer("LOCAL_WORLD_SIZE", 1) >= world_size
    master = os.environ.get("MASTER_ADDR", "localhost")
    return world_size == 1 or master in ("localhost", "::1") or master.startswith("127.")
