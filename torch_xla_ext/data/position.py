"""How far a loader has come: the content of its `state_dict`."""

import dataclasses
import json
from collections.abc import Iterable, Mapping
from typing import Any

from torch_xla_ext.data import digests, torch_loader
from torch_xla_ext.data.draws import Record

VERSION = 1


def follow(trail: bytes, marks: Iterable[bytes]) -> bytes:
    """A trail is a digest of the marks of all batches that a rank has had in this epoch."""
    for mark in marks:
        trail = digests.digest(trail + mark)
    return trail


def checksum(trails: list[bytes]) -> str:
    return digests.digest(b"/".join(trails)).hex()


def _epoch_counters(loader: Any) -> dict[str, Any]:
    return {
        str(number): part
        for number, part in enumerate(torch_loader.parts(loader))
        if hasattr(part, "set_epoch") and isinstance(getattr(part, "epoch", None), int)
    }


def save_set_epochs(loader: Any) -> str:
    """What was passed to `set_epoch`, as to that of a DistributedSampler."""
    return json.dumps({name: part.epoch for name, part in _epoch_counters(loader).items()})


def restore_set_epochs(loader: Any, text: str) -> None:
    saved = json.loads(text)
    for name, part in _epoch_counters(loader).items():
        if name in saved:
            part.set_epoch(saved[name])


@dataclasses.dataclass(frozen=True)
class Position:
    """It is equal on all ranks, so any one can save it for all.

    Its fields are numbers and strings, since `torch.distributed.checkpoint` loads only into a state
    with the same keys, and `torch.load` accepts only plain types.
    """

    ranks: int
    epoch: int = 0
    # The steps of the epoch that the loader has given out.
    step: int = 0
    # JSON with each rank's `Record`: from the epoch's start, or at step 0 from the last one's end.
    generators: str = "[]"
    set_epochs: str = "{}"
    checksum: str = ""
    sharded: bool = False
    # Whether StopIteration has made this step the last.
    stopped: bool = False

    def __str__(self) -> str:
        within = f" with checksum {self.checksum[:8]}" if self.step else ""
        return f"epoch {self.epoch}, step {self.step}{within}"

    def record(self, rank: int) -> Record:
        records = json.loads(self.generators)
        return records[rank] if len(records) == self.ranks else {}

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **dataclasses.asdict(self)}

    @classmethod
    def from_dict(cls, state: Any, ranks: int) -> "Position":
        advice = "pass what ShardedDeviceLoader.state_dict() returned."
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict expected a dict, got {type(state).__name__}; {advice}"
            )
        if state.get("version", VERSION) != VERSION:
            raise ValueError(
                f"load_state_dict expected a state of version {VERSION}, got version "
                f"{state['version']!r}; load it with the release of torch_xla_ext that saved it."
            )
        for name, usual in cls(ranks).to_dict().items():
            value = state.get(name)
            if type(value) is not type(usual) or (isinstance(value, int) and value < 0):
                kind = "a whole number" if type(usual) is int else f"a {type(usual).__name__}"
                got = f"{value!r:.40}" if name in state else f"only the keys {list(state)}"
                raise ValueError(
                    f"load_state_dict expected {kind} as the state's {name!r}, got {got}; {advice}"
                )
        found = cls(**{field.name: state[field.name] for field in dataclasses.fields(cls)})
        if found.step and found.ranks != ranks:
            raise ValueError(
                f"load_state_dict expected a state from a group of {ranks}, got one that a group "
                f"of {found.ranks} saved within an epoch. Resume on as many ranks as before, or "
                "from a state that was saved between two epochs."
            )
        return dataclasses.replace(found, ranks=ranks)
