"""`torch.Generator("xla")`.

torch's operators take only its own kinds of generator, so this is a CPU generator beneath. It gives
each operator a seed, from which the operator draws on the device.
"""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from torch_xla_ext._compat import tensors
from torch_xla_ext.device import when
from torch_xla_ext.device.index import own_index
from torch_xla_ext.device.seeding import state_kept
from torch_xla_ext.patching.installers import assign
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import current_rank

_Native = torch.Generator
# A kernel gets another Python object for the same C++ generator, so these go by its address.
_on_device: "weakref.WeakValueDictionary[int, XlaGenerator]" = weakref.WeakValueDictionary()


class XlaGenerator(_Native):
    @property
    def device(self) -> torch.device:  # type: ignore[override]
        return torch.device("xla", own_index(None) or 0)

    def __init__(self) -> None:
        _on_device[tensors.generator_address(self)] = self

    def __reduce__(self) -> Any:
        return Generator, ("xla",), super().__reduce__()[2]

    def clone_state(self) -> _Native:
        return XlaGenerator().set_state(self.get_state())


class _StandIn(type):
    """The class is immutable, so another takes its name. Other devices get torch's own objects."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        if cls is not Generator:  # A program's subclass.
            return super().__call__(*args, **kwargs)
        device = args[0] if args else kwargs.get("device")
        if isinstance(device, int | str | torch.device) and torch.device(device).type == "xla":
            own_index(torch.device(device).index)
            return XlaGenerator()
        return _Native(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Native) if cls is Generator else super().__instancecheck__(value)

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, _Native) if cls is Generator else super().__subclasscheck__(kind)


class Generator(_Native, metaclass=_StandIn):
    __doc__, __module__ = _Native.__doc__, "torch"  # Pickles then hold only a public name.


patch("torch:Generator", when.IMPORT_TORCH_XLA, "Takes the XLA device", how=assign)(Generator)


@patch(
    "torch._weights_only_unpickler:_get_user_allowed_globals",
    when.IMPORT_TORCH_XLA,
    "Keeps `safe_globals([torch.Generator])` valid for the generators of all devices",
)
def _allowed_globals(original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    if Generator in (allowed := original()).values():
        allowed |= {f"{kind.__module__}.{kind.__name__}": kind for kind in (_Native, XlaGenerator)}
    return allowed


def is_on_device(generator: torch.Generator) -> bool:
    return tensors.generator_address(generator) in _on_device


@contextlib.contextmanager
def drawing_from(generator: torch.Generator) -> Iterator[None]:
    """The device's own random state is as before afterwards."""
    seed = torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator)
    with state_kept():
        current_rank().seeds.seed(int(seed))
        yield
