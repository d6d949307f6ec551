"""Finds the store, the rank and the world size for `init_process_group("xlax")`."""

import datetime
import json
import os
import threading
import urllib.parse
from collections.abc import Sequence

import torch
import torch.distributed as dist
import torch_xla.distributed.xla_backend  # noqa: F401  Registers "xla://".
import torch_xla.runtime as xr

from torch_xla_ext import hlo
from torch_xla_ext._compat import xla
from torch_xla_ext.bootstrap import addresses, chips, handshake, stores
from torch_xla_ext.errors import CollectiveError, name_ranks
from torch_xla_ext.hlo.lowering import ALL_REDUCE
from torch_xla_ext.schedule import programs
from torch_xla_ext.schedule.rank import Rank, current_rank
from torch_xla_ext.utils import settings

_ADDRESS_BYTES = 256


def _open_stores(_rank: Rank) -> dict[tuple[str | None, ...], dist.Store]:
    """A store outlives its group, or a fast rank could join the next through a closing one."""
    return {}


def meet(store: dist.Store, rank: int, ranks: Sequence[int], timeout: float) -> dist.Store:
    try:
        return handshake.meet(store, rank, len(ranks), timeout)
    except handshake.AbsentError as error:
        absent = [ranks[peer] for peer in error.ranks]
        raise CollectiveError(
            f"{name_ranks(absent)} did not join the new xlax group of {name_ranks(ranks)} within "
            f"{timeout:g} s. Every rank must create the same groups in the same order.",
            absent,
        ) from None


def start_runtime() -> None:
    """Under torchrun, start this process's XLA runtime as one replica of the job, or for SPMD."""
    if (place := chips.local_place()) is None:
        return
    if not xla.runtime_started():
        settings.require_device(xr.device_type() or "", xla.registered_devices())
    if xr.is_spmd():
        chips.require_whole_slice(xr.process_count())
    elif not xla.is_replica() and os.environ.get("WORLD_SIZE") != "1":
        chips.check_count(place[1])
        if not xla.runtime_started():
            chips.assign()
        xla.start_replica(*place)
        if xla.runtime_started():
            chips.require_whole_slice(xr.process_count())


def require_one_device_per_process() -> None:
    if not xla.runtime_started() or current_rank().has_siblings:
        return
    is_one_of_several = (
        xr.process_count() > 1 or threading.current_thread() is not threading.main_thread()
    )
    if (devices := xr.addressable_device_count()) > 1 and is_one_of_several:
        if xr.device_type() == "CPU":
            raise NotImplementedError(
                f"This process drives {devices} devices of torch_xla's own CPU device, which has "
                "no collectives. Set PJRT_DEVICE=MULTICPU."
            )
        raise NotImplementedError(
            f"This process drives {devices} devices, as on TPU v2 and v3, and each needs a rank. "
            "`xlax run`, torchrun, Lightning and other launchers cannot start those. Use "
            "torch_xla.launch, or call xr.use_spmd() before init_process_group."
        )


def _identity() -> tuple[int, int]:
    """The rank and the world size that the XLA runtime implies."""
    require_one_device_per_process()
    if xr.is_spmd():
        return xr.process_index(), xr.process_count()
    return (xr.global_ordinal(), xr.global_device_count()) if xla.is_replica() else (0, 1)


def _largest_on_any_rank(row: torch.Tensor, size: int) -> torch.Tensor:
    if not xr.is_spmd():
        shape = (tuple(row.shape),)
        program = hlo.Collective(ALL_REDUCE, "u8", shape, shape, (tuple(range(size)),), "max")
        return programs.run_once(program, [xla.upload(row)]).cpu()
    from torch_xla.distributed import spmd

    count = xr.global_runtime_device_count()
    sharding = spmd.Mesh(list(range(count)), (count, 1)).get_op_sharding((0, 1))
    shards = [row[None]] * xr.addressable_runtime_device_count()
    return xla.from_local_shards(shards, sharding).cpu().amax(0)


def _store_through_device(rank: int, size: int, timeout: datetime.timedelta) -> dist.Store:
    """Rank 0 opens a store on a free port and tells the others where, over the XLA devices."""
    row, store = torch.zeros(_ADDRESS_BYTES, dtype=torch.uint8, device="cpu"), None
    if rank == 0:
        one_host = xr.local_process_count() == xr.process_count()
        store = stores.serve_store(0, timeout, one_host=one_host)
        text = json.dumps(
            [addresses.LOOPBACK if one_host else addresses.outward_address(), store.port]
        )
        row[: len(text)] = row.new_tensor(list(text.encode()))
    row = _largest_on_any_rank(row, size)
    host, port = json.loads(row.numpy().tobytes().rstrip(b"\0"))
    return store or dist.TCPStore(host, port, timeout=timeout)


def _from_environment(rank: int, size: int, timeout: datetime.timedelta) -> dist.Store:
    key = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if size == 1:
        return dist.HashStore()
    if key not in (opened := current_rank().part(_open_stores)):
        opened[key] = stores.master_store(rank, timeout, one_host=stores.launched_on_one_host(size))
    return opened[key]


def _has_own_rank() -> bool:
    """Whether RANK is this process's. Some schedulers set it for each host that then spawns."""
    if "RANK" not in os.environ or current_rank().has_siblings:
        return False
    if dist.is_torchelastic_launched() or not xla.is_replica() or xr.local_process_count() == 1:
        return True
    return os.environ.get("WORLD_SIZE") != str(xr.process_count() // xr.local_process_count())


def _setting(name: str, given: int) -> int:
    if given != -1:
        return given
    if not os.environ.get(name, "").isdecimal():
        raise ValueError(
            f"init_process_group needs {name.lower()}= or the variable {name}, but it is "
            f"{os.environ.get(name)!r}; set both RANK and WORLD_SIZE, or launch with torchrun."
        )
    return int(os.environ[name])


def _share_out_chips(store: dist.Store, rank: int, size: int, timeout: float) -> None:
    """For workers that know only their ranks, as under `torch.multiprocessing.spawn`."""
    chosen = settings.integer("LOCAL_RANK", 0, default=0)
    card = addresses.host_identity(), chosen, xla.runtime_started()
    meeting = meet(dist.PrefixStore("chips", store), rank, range(size), timeout)
    hosts, choices, started = zip(
        *handshake.exchange(meeting, "card", rank, size, card), strict=True
    )
    if not any(started):
        chips.take_place(rank, hosts, choices)
    elif any(choices) or not all(started):  # Otherwise all have devices that they need not share.
        raise RuntimeError(
            f"{name_ranks([peer for peer in range(size) if started[peer]])} used the device before "
            "init_process_group, which gives each worker its chip. On a TPU that opens all chips "
            "of the host. Call init_process_group first."
        )


def rendezvous(
    url: str, rank: int, size: int, timeout: datetime.timedelta
) -> tuple[dist.Store, int, int]:
    current_rank().check_eager_mode()
    needs_chip = rank != -1 and size != 1 and not (chips.has_place() or xr.is_spmd())
    address = urllib.parse.urlparse(url)
    if needs_chip and address.scheme == "tcp" and address.hostname and address.port:
        os.environ.update(MASTER_ADDR=address.hostname, MASTER_PORT=str(address.port))
        url = "env://"
    if url not in ("env://", "xla://"):
        return next(dist.rendezvous(url, rank, size, timeout=timeout))

    chips.local_place()  # A rank with bad settings says so before it waits for the others.
    has_own_rank = _has_own_rank()
    if has_own_rank and url == "xla://":
        launched = _setting("RANK", -1), _setting("WORLD_SIZE", -1)
        store = _from_environment(*launched, timeout)
        start_runtime()
        return store, *(_identity() if xla.runtime_started() else launched)

    if has_own_rank or (url == "env://" and rank != -1):
        rank, size = _setting("RANK", rank), _setting("WORLD_SIZE", size)
        if not 0 <= rank < size:
            raise ValueError(f"The rank must be from 0 to {size - 1}, but is {rank}.")
        store = _from_environment(rank, size, timeout)
        if needs_chip and size > 1:
            _share_out_chips(store, rank, size, timeout.total_seconds())
        return store, rank, size

    rank, found = _identity()
    if size not in (-1, found) or (found == 1 and os.environ.get("WORLD_SIZE", "1") != "1"):
        raise ValueError(
            f"The world size is given as {size if size != -1 else os.environ['WORLD_SIZE']}, but "
            f"RANK is not set and the XLA runtime has {found}; set RANK, or launch with torchrun."
        )
    if found == 1:
        return dist.HashStore(), 0, 1
    if () not in (opened := current_rank().part(_open_stores)):
        opened[()] = _store_through_device(rank, found, timeout)
    return opened[()], rank, found
