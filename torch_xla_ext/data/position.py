"""How far a loader has come: the content of its `state_dict`."""

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch_xla_ext.data import digests

VERSION = 1


def follow(trail: bytes, marks: Iterable[bytes]) -> bytes:
    """A trail is a digest of the marks of all batches that a rank has had in this epoch."""
    for mark in marks:
        trail = digests.digest(trail + mark)
    return trail


def checksum(trails: Iterable[bytes]) -> str:
    return digests.digest(b"/".join(trails)).hex()


class Position(NamedTuple):
    """It is equal on all ranks, so any one can save it for all.

    Its fields are numbers and strings, since `torch.distributed.checkpoint` loads only into a state
    with the same keys, and `torch.load` accepts only plain types.
    """

    ranks: int
    epoch: int = 0
    step: int = 0
    # JSON with each rank's generators: from the epoch's start, or at step 0 from the last's end.
    generators: str = "[]"
    # JSON with what was passed to `set_epoch`, as to that of a DistributedSampler.
    set_epochs: str = "{}"
    checksum: str = ""
    sharded: bool = False  # Whether each rank has read its own part under its own seed.
    stopped: bool = False  # Whether StopIteration has made this step the last.

    def record(self, rank: int) -> dict[str, str]:
        records = json.loads(self.generators)
        return records[rank] if len(records) == self.ranks else {}

    def to_dict(self) -> dict[str, Any]:
        return {"version": VERSION, **self._asdict()}

    @classmethod
    def from_dict(cls, state: Any, ranks: int) -> "Position":
        advice = "pass what ShardedDeviceLoader.state_dict() returned."
        if not isinstance(state, Mapping):
            raise TypeError(
                f"load_state_dict expected a dict, got {type(state).__name__}; {advice}"
            )
        if state.get("version", VERSION) != VERSION:
            raise ValueError(
                f"Expected a state of version {VERSION}, got version {state['version']!r}; load it "
                "with the release of torch_xla_ext that saved it."
            )
        for name, usual in cls(ranks).to_dict().items():
            value = state.get(name)
            if type(value) is not type(usual) or (isinstance(value, int) and value < 0):
                kind = "a whole number" if type(usual) is int else f"a {type(usual).__name__}"
                got = f"{value!r:.40}" if name in state else f"only the keys {list(state)}"
                raise ValueError(f"Expected {kind} as the state's {name!r}, got {got}; {advice}")
        if state["step"] and state["ranks"] != ranks:
            raise ValueError(
                f"Expected a state from a group of {ranks}, got one that a group of "
                f"{state['ranks']} saved within an epoch. Resume on as many ranks as before, or "
                "from a state that was saved between two epochs."
            )
        return cls(*(state[name] for name in cls._fields))._replace(ranks=ranks)
