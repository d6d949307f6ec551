"""Which process this is and how many devices it drives, from the launcher's variables."""

import dataclasses
import os

from torch_xla_ext.bootstrap import stores
from torch_xla_ext.utils import settings


@dataclasses.dataclass(frozen=True)
class Layout:
    rank: int  # As the launcher counts.
    process: int  # As the runtime counts, which orders the devices.
    processes: int
    devices_per_process: int
    one_host: bool
    # On one host, the same in all processes of a job and different in any other running job.
    job: str
    strict: bool
    # How many places share this one's process, and which of them it is.
    cores: int = 1
    core: int = 0

    def of_each_core(self) -> list["Layout"]:
        """A place for each device, as if it had a process to itself.

        A jaxlib client launches a collective on all its devices at once, so cores that launch on
        their own need a client each.
        """
        cores = self.devices_per_process
        return [
            dataclasses.replace(
                self,
                rank=self.rank * cores + core,
                process=self.process * cores + core,
                processes=self.processes * cores,
                devices_per_process=1,
                cores=cores,
                core=core,
            )
            for core in range(cores)
        ]


def _integer(name: str, default: int, minimum: int) -> int:
    return settings.integer(name, minimum, default=default)


def cores_per_chip() -> int:
    if (text := os.environ.get("MULTICPU_DEVICES_PER_PROCESS") or "1") not in ("1", "2"):
        raise ValueError(
            f"MULTICPU_DEVICES_PER_PROCESS must be 1, or 2 as on a TPU v2 or v3, but is {text!r}."
        )
    return int(text)


def host_device_count(default: int) -> int:
    if (devices := _integer("CPU_NUM_DEVICES", default, 1)) % cores_per_chip():
        raise ValueError(
            f"CPU_NUM_DEVICES must be even with MULTICPU_DEVICES_PER_PROCESS=2, but is {devices}."
        )
    return devices


def memory_limit() -> int:
    """In bytes for each device, or 0 for none."""
    return _integer("MULTICPU_MEMORY_LIMIT", 0, 0)


def take_over_cache() -> None:
    """Hide the folder from torch_xla, which would write entries and then fail to load them."""
    if folder := os.environ.pop("XLA_PERSISTENT_CACHE_PATH", None):
        os.environ["MULTICPU_CACHE_PATH"] = os.path.abspath(folder)


def cache_folder() -> tuple[str | None, bool]:
    """And whether it is only read."""
    folder = os.environ.get("XLA_PERSISTENT_CACHE_PATH") or os.environ.get("MULTICPU_CACHE_PATH")
    return folder, os.environ.get("XLA_PERSISTENT_CACHE_READ_ONLY", "0") not in ("", "0", "false")


def is_strict() -> bool:
    if (text := os.environ.get("MULTICPU_STRICT") or "0") not in ("0", "1"):
        raise ValueError(f"MULTICPU_STRICT must be 0 or 1, but is {text!r}.")
    return text == "1"


def require_assigned_chip(place: Layout) -> None:
    shares_host = _integer("LOCAL_WORLD_SIZE", 1, 1) > 1
    if place.strict and shares_host and "PJRT_LOCAL_PROCESS_RANK" not in os.environ:
        raise RuntimeError(
            f"MULTICPU_STRICT: rank {place.rank} used the device before it was assigned a chip. On "
            "a TPU it would open all chips of the host. Call init_process_group first, or launch "
            "with `xlax run`."
        )


def from_environment() -> Layout:
    # A scheduler may set WORLD_SIZE=1 for a host on which torch_xla.launch then starts processes.
    spawned = _integer("PJRT_LOCAL_PROCESS_COUNT", 1, 1)
    if "RANK" in os.environ and _integer("WORLD_SIZE", 0, 0) >= spawned:  # torchrun, or by hand
        rank, processes = _integer("RANK", 0, 0), _integer("WORLD_SIZE", 1, 1)
        one_host = stores.launched_on_one_host(processes)
        on_this_host = _integer("LOCAL_WORLD_SIZE", processes if one_host else 1, 1)
        port = os.environ.get("MASTER_PORT")
    else:  # torch_xla.launch, or no launcher
        rank = _integer("PJRT_LOCAL_PROCESS_RANK", 0, 0)
        processes = on_this_host = spawned
        one_host, port = True, None
    if rank >= processes:
        raise ValueError(f"RANK must be below WORLD_SIZE ({processes}), but is {rank}.")
    fewest = on_this_host * cores_per_chip()
    if (devices := host_device_count(default=fewest)) % fewest:
        raise ValueError(
            f"CPU_NUM_DEVICES is {devices}, which does not split evenly over this host's "
            f"{on_this_host} processes; set it to a multiple of {fewest}, or unset it."
        )
    job = f"port-{port}" if port else f"parent-{os.getppid()}-{os.environ.get('MASTER_PORT')}"
    if processes == 1:
        job = f"process-{os.getpid()}"
    # A TPU's runtime numbers the processes by where their chips lie, not as the launcher does.
    process = (rank + 1) % processes if (strict := is_strict()) else rank
    devices //= on_this_host
    return Layout(rank, process, processes, devices, one_host, f"{os.getuid()}-{job}", strict)
