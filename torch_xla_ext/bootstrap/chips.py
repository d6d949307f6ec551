"""Gives each of a launcher's processes its own chip.

`xlax run` calls this as soon as torch_xla is imported, maybe by a module of ours that is still
loading. So loading this one must not import torch_xla, or any module of ours that needs it.
"""

import os
from collections.abc import Sequence

from torch_xla_ext.utils import settings, versions


def require_count(processes: int, chips: int) -> None:
    """libtpu would be given a topology that does not match its addresses, and hang."""
    if processes != chips:
        raise ValueError(
            f"This host has {chips} TPU chip{'s' * (chips != 1)}, but the job starts {processes} "
            f"process{'es' * (processes != 1)} on it. Start {chips}, one for each chip, or call "
            "xr.use_spmd() in a single process."
            + " On TPU v2 and v3, use torch_xla.launch."
            * (processes == 2 * chips)
        )


def refuse_without_libtpu(chips: int) -> None:
    if chips:
        version = versions.installed("torch_xla")
        raise ImportError(
            f"This host has {chips} TPU chip{'s' * (chips != 1)}, but libtpu is not installed. Run "
            f'`pip install "torch_xla[tpu]=={version}"`, or set PJRT_DEVICE=MULTICPU.'
        )


def require_whole_slice(processes: int) -> None:
    """A runtime spans its whole slice, which has this many processes. A job may have several."""
    world = settings.integer("WORLD_SIZE", 1, default=processes)
    _, local = local_place() or (0, 1)
    if world % processes:
        raise ValueError(
            f"The slice needs {processes} processes, but the job has {world} (WORLD_SIZE). Start "
            f"it on each of the slice's hosts with `--nnodes {max(processes // local, 1)} "
            "--node-rank I --master-addr HOST0`."
        )


def local_place() -> tuple[int, int] | None:
    """This process's rank on its host and the number of processes there, if a launcher says."""
    if "LOCAL_RANK" not in os.environ or "LOCAL_WORLD_SIZE" not in os.environ:
        return None
    size = settings.integer("LOCAL_WORLD_SIZE", 1)
    return settings.integer("LOCAL_RANK", 0, size - 1), size


def has_place() -> bool:
    return "PJRT_LOCAL_PROCESS_RANK" in os.environ or local_place() is not None


def take_place(rank: int, hosts: Sequence[str], chosen: Sequence[int]) -> None:
    """Set the variables that torchrun would, from each rank's host and its `set_device`, or 0."""
    neighbours = [peer for peer, host in enumerate(hosts) if host == hosts[rank]]
    indices, in_order = [chosen[peer] for peer in neighbours], list(range(len(neighbours)))
    if any(indices) and sorted(indices) != in_order:
        raise ValueError(
            f"Expected ranks {neighbours}, which share a host, to take one each of the devices "
            f"{in_order}, but they chose {indices}. Give set_device each worker's local rank."
        )
    os.environ.update(
        RANK=str(rank),
        WORLD_SIZE=str(len(hosts)),
        LOCAL_RANK=str(chosen[rank] if any(indices) else neighbours.index(rank)),
        LOCAL_WORLD_SIZE=str(len(neighbours)),
    )


def check_count(processes: int) -> None:
    import torch_xla.runtime as xr
    from torch_xla.experimental import plugins

    if xr.device_type() == "TPU" and plugins.using_dynamic_plugins():
        require_count(processes, plugins.default().physical_chip_count())


def assign() -> None:
    """Without this, the first use of a TPU opens all chips of the host. It opens nothing itself."""
    import torch_xla.runtime as xr
    from torch_xla.experimental import plugins

    if xr.device_type() not in ("TPU", "MULTICPU") or not plugins.using_dynamic_plugins():
        return
    rank, size = local_place() or (0, 1)
    if size > 1 and "PJRT_LOCAL_PROCESS_RANK" not in os.environ:
        check_count(size)
        plugins.default().configure_multiprocess(rank, size)
        # A TPU's runtime would wait for the hosts that are left out.
        if xr.device_type() == "TPU" and (listed := os.environ.get("TPU_PROCESS_ADDRESSES")):
            require_whole_slice(len(listed.split(",")))
        os.environ.update(PJRT_LOCAL_PROCESS_RANK=str(rank), PJRT_LOCAL_PROCESS_COUNT=str(size))
