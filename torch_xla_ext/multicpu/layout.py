"""Which process this is and how many devices it drives, from the launcher's variables."""

import dataclasses
import os

from torch_xla_ext.bootstrap import stores


@dataclasses.dataclass(frozen=True)
class Layout:
    process: int
    processes: int
    devices_per_process: int
    one_host: bool
    # On one host, the same in all processes of a job and different in any other running job.
    job: str


def _integer(name: str, default: int, minimum: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal() or int(text) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, but is {text!r}.")
    return int(text)


def host_device_count(default: int) -> int:
    return _integer("CPU_NUM_DEVICES", default, 1)


def from_environment() -> Layout:
    # A scheduler may set WORLD_SIZE=1 for a host on which torch_xla.launch then starts processes.
    spawned = _integer("PJRT_LOCAL_PROCESS_COUNT", 1, 1)
    if "RANK" in os.environ and _integer("WORLD_SIZE", 0, 0) >= spawned:  # torchrun, or by hand
        process, processes = _integer("RANK", 0, 0), _integer("WORLD_SIZE", 1, 1)
        one_host = stores.launched_on_one_host(processes)
        on_this_host = _integer("LOCAL_WORLD_SIZE", processes if one_host else 1, 1)
        port = os.environ.get("MASTER_PORT")
    else:  # torch_xla.launch, or no launcher
        process = _integer("PJRT_LOCAL_PROCESS_RANK", 0, 0)
        processes = on_this_host = spawned
        one_host, port = True, None
    if process >= processes:
        raise ValueError(f"RANK must be below WORLD_SIZE ({processes}), but is {process}.")
    devices = host_device_count(default=on_this_host)
    if devices % on_this_host:
        raise ValueError(
            f"CPU_NUM_DEVICES is {devices}, which does not split evenly over this host's "
            f"{on_this_host} processes; set it to a multiple of {on_this_host}, or unset it."
        )
    job = f"port-{port}" if port else f"parent-{os.getppid()}"
    return Layout(process, processes, devices // on_this_host, one_host, f"{os.getuid()}-{job}")
