"""Works out how many ranks a host runs, and opens this rank's device and process group."""

import datetime
import os
from typing import Any

import torch.distributed as dist
import torch_xla.runtime as xr

from torch_xla_ext._compat import xla
from torch_xla_ext.bootstrap import chips
from torch_xla_ext.device import random, startup
from torch_xla_ext.options import NAME
from torch_xla_ext.schedule.rank import current_rank


def has_xla_device() -> bool:
    """torch_xla falls back to "CPU" where it finds nothing, so that one does not count."""
    return xr.device_type() not in (None, "CPU")


def count_on_host(devices: Any) -> int:
    """The number of processes that Lightning's `devices` argument asks for."""
    current_rank().require_own_process("Lightning")
    if devices in ("auto", -1, "-1"):
        if place := chips.local_place():
            return place[1]
        devices = plugin.physical_chip_count() if (plugin := xla.plugin()) else 1
        if not devices:
            raise ValueError(
                f"PJRT_DEVICE is {xr.device_type()}, but this host has no such device. Set "
                'PJRT_DEVICE=MULTICPU, or pass accelerator="cpu".'
            )
    if str(devices).strip().isdecimal() and int(devices) > 0:
        return int(devices)
    listed = devices.strip(", ").split(",") if isinstance(devices, str) else devices
    if isinstance(listed, list | tuple) and all(
        str(index).strip() == str(position) for position, index in enumerate(listed)
    ):
        return len(listed)
    raise ValueError(
        f'On XLA devices, `devices` must be "auto" or a count, but it is {devices!r}. To choose '
        "among a TPU's chips, set TPU_VISIBLE_CHIPS."
    )


def start_alone() -> None:
    """Open one device, unless this process has one already."""
    if not xla.runtime_started():
        if (processes := os.environ.get("WORLD_SIZE", "1")) != "1" and chips.local_place():
            raise ValueError(
                f"Lightning was given devices=1, but the launcher started {processes} processes. "
                'Pass devices="auto", or launch one process.'
            )
        xla.start_alone()
    # With several ranks, making the group does these.
    startup.prepare()
    random.follower().catch_up()


def require_processes(expected: int) -> None:
    """If the device is open, its runtime must have one process for each rank."""
    if not xla.runtime_started():
        return
    if (found := xr.process_count()) < expected:
        raise RuntimeError(
            f"Lightning is to run {expected} ranks, but this process has already opened the XLA "
            f"device as one of {found}. Use no XLA tensor before Lightning starts the ranks, or "
            "launch the script with `xlax run`."
        )
    if found > expected:
        raise RuntimeError(
            f"Lightning is to run {expected} ranks, but the XLA runtime has {found} processes. On "
            "several hosts, pass num_nodes, and launch on each with `xlax run --nnodes`."
        )


def join(environment: Any, on_host: int, timeout: datetime.timedelta | None) -> None:
    """Join the xlax group of the ranks that Lightning's ClusterEnvironment describes."""
    size = environment.world_size()
    require_processes(size)
    if not dist.is_initialized():
        # Only torchrun sets all of these. The device and the rendezvous both read them.
        os.environ.update(
            RANK=str(environment.global_rank()),
            WORLD_SIZE=str(size),
            LOCAL_RANK=str(environment.local_rank()),
            LOCAL_WORLD_SIZE=str(on_host),
            MASTER_ADDR=environment.main_address,
            MASTER_PORT=str(environment.main_port),
        )
        if size == 1:
            start_alone()
        try:
            dist.init_process_group(NAME, timeout=timeout)
        except ValueError:
            require_processes(size)  # If that is the cause, this names Lightning's own argument.
            raise
    if dist.get_backend() != NAME:
        raise ValueError(
            f'On XLA devices Lightning needs the "{NAME}" backend, but the script has made a '
            f'process group of "{dist.get_backend()}". Leave that call out, or pass "{NAME}".'
        )
    if dist.get_rank() != environment.global_rank():
        raise ValueError(
            f"Lightning takes this process for rank {environment.global_rank()}, but it is rank "
            f"{dist.get_rank()} of the process group that the script has made. Leave that call "
            "out, or leave out its init_method."
        )
    require_processes(size)
