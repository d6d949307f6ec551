"""The one list of changes to other packages, and the one way to install them.

A module adds to the list with `@patch(...)`. docs/patches.md is written from it.
"""

import contextlib
import dataclasses
import enum
import functools
import importlib
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import wrapt

from torch_xla_ext.utils import versions

F = TypeVar("F", bound=Callable[..., Any])

# The versions against which the forms of the targets were checked.
SUPPORTED = {
    "torch": "2.8 and 2.9",
    "torch_xla": "2.8 and 2.9",
    "accelerate": "1.10 to 1.16",
    "transformers": "4.57 and 5.27",
    "safetensors": "0.8",
    "lightning": "2.6",
    "lightning_fabric": "2.6",
    "pytorch_lightning": "2.6",
}


class When(enum.Enum):
    IMPORT_TORCH = "On `import torch`"
    IMPORT_TORCH_XLA = "On `import torch_xla`"
    FIRST_USE = "When `torch.xla` is first used, or the first xlax group is made"
    FIRST_GROUP = "When the first xlax group is made"
    FIRST_COLLECTIVE = "At the first collective on XLA tensors"
    ACCELERATE = "On `import torch_xla_ext.accelerate`"
    FIRST_MODEL = "When accelerate first prepares a model on several ranks"
    TRAINER = "When a `Trainer` is first made"
    LIGHTNING = "On `import torch_xla_ext.lightning`"


# Where a redirected function keeps the code that it came with, for a second patch to check.
_FIRST_CODE = "_xlax_first_code"


def _trampoline(*args: Any, _replacement: Callable[..., Any], **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


def redirect(target: str, replacement: Callable[..., Any]) -> None:
    """Make a Python function call `replacement(original, ...)`. Its decorators stay around it.

    The function object is changed in place, since a new one would not reach the code that has
    already imported it by name.
    """
    function = inspect.unwrap(pkgutil.resolve_name(target))
    code, name = function.__code__, function.__name__
    original = types.FunctionType(
        code, function.__globals__, name, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__
    function.__signature__ = inspect.signature(function)
    vars(function).setdefault(_FIRST_CODE, code)
    function.__code__ = _trampoline.__code__.replace(co_name=name, co_freevars=code.co_freevars)
    function.__defaults__ = None
    function.__kwdefaults__ = {"_replacement": functools.partial(replacement, original)}


def redirect_on_torch_2_8(target: str, replacement: Callable[..., Any]) -> None:
    if versions.is_torch_2_8():
        redirect(target, replacement)


def rebind(target: str, replacement: Callable[..., Any]) -> None:
    """Put `replacement(original, ...)` in the place of a C++ function of an extension module."""
    owner, _, name = target.rpartition(".")
    original = pkgutil.resolve_name(target)
    bound = functools.partial(replacement, original)
    setattr(pkgutil.resolve_name(owner), name, functools.update_wrapper(bound, original, (), ()))


def wrap(target: str, replacement: Callable[..., Any]) -> None:
    """The same with a plain function, which binds as a method and which dynamo can trace."""
    owner, _, name = target.rpartition(".")
    original = pkgutil.resolve_name(target)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(pkgutil.resolve_name(owner), name, wrapper)


def hook(target: str, replacement: Callable[..., Any]) -> None:
    """Hand `replacement` to a function that the package offers for registering hooks."""
    pkgutil.resolve_name(target)(replacement)


def run_once(_target: str, change: Callable[[], None]) -> None:
    """For a change that replaces no function."""
    change()


def add_getattr(target: str, replacement: Callable[..., Any]) -> None:
    """Give a class a `__getattr__`."""
    pkgutil.resolve_name(target).__getattr__ = replacement


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For a replacement that steers its original into another branch."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*nested)


def _always(*args: Any, **kwargs: Any) -> bool:
    return True


@dataclasses.dataclass
class Patch:
    """`how(target, replacement)` installs it. One without a replacement only checks its target.

    If the target has another form, installing raises, unless the patch serves a `feature`. Then the
    calls of that function raise instead, and a program that makes none runs on.
    """

    target: str  # "module:name"
    when: When
    why: str
    parameters: str = ""  # The target's parameters must begin with these.
    names: str = ""  # Its code must use all of these.
    how: Callable[[str, Any], None] = redirect
    on_import: bool = False  # After `when`, it also waits for the program to import its module.
    feature: str = ""  # "module:name" of the function through which a program needs the patch.
    concerns: Callable[..., bool] = _always  # Whether a call of the feature needs it.
    replacement: Callable[..., Any] | None = None
    installed: bool = False

    def __post_init__(self) -> None:
        # torch and torch_xla are pinned, but these packages come in versions that nobody checked.
        if self.when in (When.ACCELERATE, When.TRAINER):
            self.feature = self.feature or self.target

    def misfit(self) -> str | None:
        """The message of the error, if the target is not of the form that the patch expects."""
        if not (fault := self._fault()):
            return None
        package = self.target.partition(":")[0].partition(".")[0]
        found = getattr(importlib.import_module(package), "__version__", "of an unknown version")
        return (
            f"torch_xla_ext supports {package} {SUPPORTED[package]}, but in {package} {found} "
            f"{self.target.replace(':', '.')} {fault}. Install a supported version, and let "
            "nothing else replace that function."
        )

    def _fault(self) -> str | None:
        try:
            function = pkgutil.resolve_name(self.target)
            if not (expected := self.parameters.split()):
                return None
            if schema := getattr(function, "_schema", None):  # An operator of the dispatcher.
                names, found = set(), [argument.name for argument in schema.arguments]
            else:
                function = inspect.unwrap(function)
                names = _names(getattr(function, _FIRST_CODE, function.__code__))
                found = [*inspect.signature(function).parameters]
        except (AttributeError, ImportError):
            return "is missing"
        if found[: len(expected)] != expected:
            return f"takes ({', '.join(found)}) where ({', '.join(expected)}) was expected"
        missing = sorted(set(self.names.split()) - names)
        return f"does not use {', '.join(missing)}" if missing else None

    def apply(self) -> None:
        if self.replacement:
            self.how(self.target, self.replacement)

    def disable_feature(self, misfit: str) -> None:
        def guarded(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            if self.concerns(*args, **kwargs):
                raise ImportError(f"{self.feature.partition(':')[2]} cannot run on XLA. {misfit}")
            return original(*args, **kwargs)

        # A program cannot use a feature that this version of the package lacks.
        with contextlib.suppress(AttributeError, ImportError):
            redirect(self.feature, guarded)


PATCHES: list[Patch] = []
# The modules that declare a moment's patches, where importing them any sooner would cost too much.
DECLARED_IN: dict[When, list[str]] = {}


def patch(*fields: Any, **more: Any) -> Callable[[F], F]:
    """Declare the decorated function as a replacement. The arguments are those of `Patch`."""
    PATCHES.append(declared := Patch(*fields, **more))

    def replace_with(replacement: F) -> F:
        declared.replacement = replacement
        return replacement

    return replace_with


def _install_now(patches: list[Patch], _module: object = None) -> None:
    misfits = [(each, each.misfit()) for each in patches]
    for each, misfit in misfits:
        if misfit and not each.feature:
            raise ImportError(misfit)
    for each, misfit in misfits:
        if not misfit:
            each.apply()
    for each, misfit in misfits:
        if misfit:
            each.disable_feature(misfit)


def declare(when: When) -> None:
    for module in DECLARED_IN.get(when, ()):
        importlib.import_module(module)


def install(when: When) -> None:
    """Install all the patches that are due now, or raise and install none. Each is tried once."""
    declare(when)
    due = [each for each in PATCHES if each.when is when and not each.installed]
    _install_now([each for each in due if not each.on_import])
    for each in due:
        each.installed = True
        if each.on_import:
            module = each.target.partition(":")[0]
            wrapt.register_post_import_hook(functools.partial(_install_now, [each]), module)
