"""Lightning comes as two sets of packages with the same code. This reaches whichever is in use."""

import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

from torch_xla_ext.patching import registry

F = TypeVar("F", bound=Any)
ON_IMPORT = registry.Moment("On `import torch_xla_ext.lightning`")

# For each name of the Trainer's package, that of the Fabric package on which it is built.
_PAIRS = {"lightning.pytorch": "lightning.fabric", "pytorch_lightning": "lightning_fabric"}


def _fill(target: str) -> list[str]:
    return [target.format(trainer=trainer, fabric=fabric) for trainer, fabric in _PAIRS.items()]


def patch(target: str, *fields: str, feature: str = "", **more: Any) -> Callable[[F], F]:
    """Declare a patch for both sets. Its names start with `{trainer}` or `{fabric}`.

    If it does not fit the installed version, a call of `feature` raises, or else one of the target.
    A replacement of None only checks the target.
    """

    def declare(replacement: F) -> F:
        for each, needed in zip(_fill(target), _fill(feature or target), strict=True):
            registry.patch(each, ON_IMPORT, *fields, on_import=True, feature=needed, **more)(
                replacement
            )
        return replacement

    return declare


def resolve(target: str, beside: object) -> Any:
    """The target in the set of packages from which `beside` has its class."""
    for kind in type(beside).__mro__:
        for trainer, fabric in _PAIRS.items():
            if kind.__module__.startswith((f"{trainer}.", f"{fabric}.")):
                return pkgutil.resolve_name(target.format(trainer=trainer, fabric=fabric))
    raise TypeError(f"Expected an object of Lightning, got {type(beside).__name__}.")


@functools.cache
def extended(base: Any, mixin: Any) -> Any:
    """A subclass of a class of Lightning or of the script, in which `mixin` comes first."""

    def reduce(self: Any) -> tuple[Any, ...]:
        """`ddp_spawn` pickles the Trainer, and this class cannot be found by its name."""
        return _blank, (base, mixin), self.__getstate__()

    members = {"__module__": mixin.__module__, "__reduce__": reduce}
    return type(f"Xlax{base.__name__.lstrip('_')}", (mixin, base), members)


def _blank(base: type, mixin: type) -> Any:
    return object.__new__(extended(base, mixin))
