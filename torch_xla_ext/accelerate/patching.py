"""Replaces functions of another library, after checking that they are the ones we know."""

import dataclasses
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable
from typing import Any

from torch_xla_ext._redirect import redirect

SUPPORTED = {"accelerate": "1.10 to 1.16", "transformers": "5.27", "torch_xla": "2.9"}


@dataclasses.dataclass(frozen=True)
class Patch:
    """`replacement(original, ...)` takes over `target`, which is written "module:name".

    The target's parameters must begin with `parameters`, and its code must use all of `names`.
    A patch without a replacement only checks that.
    """

    target: str
    replacement: Callable[..., Any] | None
    parameters: str
    names: str


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*nested)


def _fault(patch: Patch) -> str | None:
    try:
        function = inspect.unwrap(pkgutil.resolve_name(patch.target))
        names, found = _names(function.__code__), list(inspect.signature(function).parameters)
    except (AttributeError, ImportError):
        return "is missing"
    expected = patch.parameters.split()
    if found[: len(expected)] != expected:
        return f"takes ({', '.join(found)}) where ({', '.join(expected)}) was expected"
    if missing := sorted(set(patch.names.split()) - names):
        return f"does not use {', '.join(missing)}"
    return None


def apply(*patches: Patch) -> None:
    for patch in patches:
        if fault := _fault(patch):
            library = patch.target.partition(".")[0]
            raise ImportError(
                f"torch_xla_ext.accelerate supports {library} {SUPPORTED[library]}, but in "
                f"{library} {sys.modules[library].__version__} {patch.target.replace(':', '.')} "
                f"{fault}. Install a supported version, and let nothing else replace that function."
            )
    for patch in patches:
        if patch.replacement:
            redirect(pkgutil.resolve_name(patch.target), patch.replacement)
