"""Keeps the seed of DTensors' random values in a checkpoint, beside the rank's own seed.

On GPUs one generator serves both, and accelerate and Trainer save that.
"""

import json
from pathlib import Path

from torch_xla_ext.schedule.rank import current_rank

_VERSION = 1


def _path(folder: str, rank: int) -> Path:
    return Path(folder, f"dtensor_seed_{rank}.json")


def save(folder: str, rank: int) -> None:
    if (state := current_rank().seeds.state()).is_agreed:  # Otherwise no DTensor has drawn yet.
        _path(folder, rank).write_text(json.dumps({"version": _VERSION, "seed": state.shared}))


def load(folder: str, rank: int) -> None:
    if (path := _path(folder, rank)).exists():
        saved = json.loads(path.read_text())
        if saved.get("version") != _VERSION:
            raise ValueError(
                f"Expected version {_VERSION} in {path}, got {saved.get('version')!r}. Load the "
                "checkpoint with the torch_xla_ext that wrote it, or a newer one."
            )
        state = current_rank().seeds.state()
        current_rank().seeds.set_state(state._replace(shared=saved["seed"], is_agreed=True))
