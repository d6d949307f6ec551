"""The one list of changes to other packages, and the one way to install them.

A module adds to the list with `@patch(...)`. docs/patches.md is written from it.
"""

import contextlib
import dataclasses
import functools
import importlib
import pkgutil
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import wrapt

from torch_xla_ext.patching import forms
from torch_xla_ext.patching.installers import redirect

F = TypeVar("F", bound=Callable[..., Any])
Original = Callable[..., Any]  # The function that a replacement stands in for.

# For each patched package, the versions against which the forms of the targets were checked.
SUPPORTED: dict[str, str] = {}
PATCHES: list["Patch"] = []
_installing = threading.RLock()  # Ranks that share a process come to a moment together.


def supports(versions: str, *packages: str) -> None:
    SUPPORTED.update(dict.fromkeys(packages, versions))


@dataclasses.dataclass(frozen=True)
class Moment:
    """The event at which some patches are installed."""

    description: str
    # For a package whose versions are not pinned: a patch that does not fit disables its target,
    # and a program that never calls it runs on.
    tolerant: bool = False

    def has_come(self) -> bool:
        return any(each.installed for each in PATCHES if each.when is self)

    def install(self) -> None:
        """Install all the patches that are due, or raise and install none. Each is tried once."""
        with _installing:
            self._install_due()

    def _install_due(self) -> None:
        due = [each for each in PATCHES if each.when is self and each.needed and not each.installed]
        _install([each for each in due if not each.on_import])
        for each in due:
            each.installed = True
            if each.on_import:
                module = each.target.partition(":")[0]
                _after_import(module, functools.partial(_install, [each]))


def _after_import(module: str, action: Callable[[object], None]) -> None:
    """wrapt alone would act at once on a half-loaded module, such as one that is importing us.

    Python has no hook for the end of an import that has begun, but it notes that end in the spec.
    """
    spec: Any = getattr(sys.modules.get(module), "__spec__", None)
    if not getattr(spec, "_initializing", False):
        return wrapt.register_post_import_hook(action, module)
    kind: Any = type(spec)

    def note(_spec: Any, name: str, value: Any) -> None:
        kind.__setattr__(spec, name, value)
        if name == "_initializing":
            _after_import(module, action)

    spec.__class__ = type(kind.__name__, (kind,), {"__setattr__": note})


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


@dataclasses.dataclass
class Patch:
    """`how(target, replacement)` installs it. One without a replacement only checks its target.

    If the target has another form, installing raises, unless the patch serves a `feature`. Then the
    calls of that function raise instead, and a program that makes none runs on.
    """

    target: str  # "module:name"
    when: Moment
    why: str
    # The target's parameters must begin with these. If none is given, the replacement must fit.
    parameters: str = ""
    names: str = ""  # The target's code must use all of these.
    how: Callable[[str, Any], None] = redirect
    on_import: bool = False  # After `when`, it also waits for the program to import its module.
    feature: str = ""  # "module:name" of the function through which a program needs the patch.
    concerns: Callable[..., bool] = _always  # Whether a call of the feature needs it.
    needed: bool = True  # False if only another version of the package needs it.
    taker: Callable[..., Any] | None = None  # What the replacement hands the arguments to.
    replacement: Callable[..., Any] | None = None
    installed: bool = False

    def __post_init__(self) -> None:
        if self.when.tolerant:
            self.feature = self.feature or self.target

    @property
    def slot(self) -> tuple[str, str]:
        """What it takes the place of. An operator has a kernel for each dispatch key."""
        return self.target, getattr(self.how, "dispatch_key", "")

    def misfit(self) -> str | None:
        """The message of the error, if the target is not of the form that the patch expects."""
        taker = self.taker
        if not taker and callable(self.replacement):
            taker = functools.partial(self.replacement, None)
        try:
            target = pkgutil.resolve_name(self.target)
        except (AttributeError, ImportError):
            fault: str | None = "is missing"
        else:
            fault = forms.fault(target, self.parameters, self.names, taker)
        if not fault:
            return None
        package = self.target.partition(":")[0].partition(".")[0]
        found = getattr(importlib.import_module(package), "__version__", "of an unknown version")
        return (
            f"torch_xla_ext supports {package} {SUPPORTED[package]}, but in {package} {found} "
            f"{self.target.replace(':', '.')} {fault}. Install a supported version, and let "
            "nothing else replace that function."
        )

    def disable_feature(self, misfit: str) -> None:
        def guarded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.concerns(*args, **kwargs):
                raise ImportError(f"{self.feature.partition(':')[2]} cannot run on XLA. {misfit}")
            return original(*args, **kwargs)

        # A program cannot use a feature that this version of the package lacks.
        with contextlib.suppress(AttributeError, ImportError):
            redirect(self.feature, guarded)


_taken: set[tuple[str, str]] = set()


def patch(*fields: Any, **more: Any) -> Callable[[F], F]:
    """Declare the decorated function as a replacement. The arguments are those of `Patch`."""
    declared = Patch(*fields, **more)
    if declared.needed:
        if declared.slot in _taken:
            raise ValueError(f"{declared.target} has a patch already. Add to that one.")
        _taken.add(declared.slot)
    PATCHES.append(declared)

    def replace_with(replacement: F) -> F:
        declared.replacement = replacement
        return replacement

    return replace_with


def _install(patches: list[Patch], _module: object = None) -> None:
    misfits = [(each, each.misfit()) for each in patches]
    for each, misfit in misfits:
        if misfit and not each.feature:
            raise ImportError(misfit)
    for each, misfit in misfits:
        if each.replacement and not misfit:
            each.how(each.target, each.replacement)
    for each, misfit in misfits:
        if misfit:
            each.disable_feature(misfit)
