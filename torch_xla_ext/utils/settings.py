"""Environment variables, with errors that name the setting, its value and the fix."""

import importlib.metadata
import os
from collections.abc import Iterable

_BUILT_IN_DEVICES = "CPU", "LIBRARY"


def integer(name: str, low: int, high: int | None = None, default: int | None = None) -> int:
    """A variable that a launcher sets to a whole number from `low` to `high`."""
    text = os.environ.get(name, str(default))
    if not (text.strip().isdecimal() and low <= int(text) <= (int(text) if high is None else high)):
        bound = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise ValueError(
            f"{name} must be a whole number {bound}, but is {text!r}; correct it, or unset it and "
            "launch with `xlax run`."
        )
    return int(text)


def require_device(name: str, registered: Iterable[str] = ()) -> None:
    """Raise unless torch_xla, an installed plugin or a `registered` one provides this device."""
    installed = importlib.metadata.entry_points(group="torch_xla.plugins")
    plugins = sorted({*registered, *(plugin.name.upper() for plugin in installed)})
    if name not in (*plugins, *_BUILT_IN_DEVICES):
        raise ValueError(
            f"PJRT_DEVICE is {name!r}, which no plugin provides; set it to one of "
            f"{', '.join(plugins)}."
        )
