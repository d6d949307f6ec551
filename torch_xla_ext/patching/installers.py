"""The ways to put a replacement in the place of a function, for `Patch.how`."""

import contextlib
import functools
import inspect
import pkgutil
import types
from collections.abc import Callable, Iterator
from typing import Any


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
    function.__code__ = _trampoline.__code__.replace(co_name=name, co_freevars=code.co_freevars)
    function.__defaults__ = None
    function.__kwdefaults__ = {"_replacement": functools.partial(replacement, original)}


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


def assign(target: str, value: Any) -> None:
    """Put `value` itself in the place of a module's attribute."""
    owner, _, name = target.partition(":")
    setattr(pkgutil.resolve_name(owner), name, value)


def hook(target: str, replacement: Callable[..., Any]) -> None:
    """Hand `replacement` to a function that the package offers for registering hooks."""
    pkgutil.resolve_name(target)(replacement)


def run_once(target: str, change: Callable[[str], None]) -> None:
    """For a change that replaces no function."""
    change(target)


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """For a replacement that steers its original into another branch."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)
