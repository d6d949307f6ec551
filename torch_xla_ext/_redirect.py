"""Replaces what a function does, also for code that has already imported it by name."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any


def _trampoline(*args: Any, _replacement: Callable[..., Any], **kwargs: Any) -> Any:
    return _replacement(*args, **kwargs)


def redirect(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """Make `function(...)` call `replacement(original, ...)`. Its decorators stay around it.

    The function object is changed in place, since a new one would not reach the names that are
    already bound to it. A second redirection of one function does nothing.
    """
    target = inspect.unwrap(function)
    if "_replacement" in (target.__kwdefaults__ or {}):
        return
    original = types.FunctionType(
        target.__code__,
        target.__globals__,
        target.__name__,
        target.__defaults__,
        target.__closure__,
    )
    original.__kwdefaults__ = target.__kwdefaults__
    target.__signature__ = inspect.signature(target)
    target.__code__ = _trampoline.__code__.replace(
        co_name=target.__name__, co_freevars=target.__code__.co_freevars
    )
    target.__defaults__ = None
    target.__kwdefaults__ = {"_replacement": functools.partial(replacement, original)}
