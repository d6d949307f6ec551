"""Keeps the seed of DTensors' random values in a checkpoint, beside the rank's own seed.

On GPUs one generator serves both, and accelerate and Trainer save that.
"""

from pathlib import Path

from torch_xla_ext.schedule.scheduler import scheduler


def _path(folder: str, rank: int) -> Path:
    return Path(folder, f"dtensor_seed_{rank}.txt")


def save(folder: str, rank: int) -> None:
    if (state := scheduler.seeds.state()).is_agreed:  # Otherwise no DTensor has drawn yet.
        _path(folder, rank).write_text(f"{state.shared}\n")


def load(folder: str, rank: int) -> None:
    if (path := _path(folder, rank)).exists():
        state = scheduler.seeds.state()
        scheduler.seeds.set_state(state._replace(shared=int(path.read_text()), is_agreed=True))
