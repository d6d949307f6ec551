"""Checks that the target of a patch has the form that the patch was written for."""

import inspect
import re
import types
from collections.abc import Callable
from typing import Any, NamedTuple


class Form(NamedTuple):
    positional: list[str]
    keyword_only: list[str]
    names: set[str]  # The globals and attributes that its code uses.


def _names(code: types.CodeType) -> set[str]:
    nested = (_names(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return set(code.co_names).union(*nested)


def form_of(target: Any) -> Form | None:
    """None for what tells nothing about its parameters, such as a class or a plain C function."""
    if schema := getattr(target, "_schema", None):  # An operator of the dispatcher.
        positional = [each.name for each in schema.arguments if not each.kwarg_only]
        return Form(positional, [each.name for each in schema.arguments if each.kwarg_only], set())
    if hasattr(function := inspect.unwrap(target), "__code__"):
        parameters = inspect.signature(function).parameters
        keywords = [name for name, each in parameters.items() if each.kind >= each.KEYWORD_ONLY]
        positional = [name for name in parameters if name not in keywords]
        return Form(positional, keywords, _names(function.__code__))
    # pybind11 starts a docstring with the signature.
    if bound := re.match(r"\w+\((.*)\) -> ", function.__doc__ or ""):
        return Form(re.findall(r"(\w+): ", bound[1]), [], set())
    return None


def fault(target: Any, parameters: str, names: str, taker: Callable[..., Any] | None) -> str | None:
    """How the target differs from what is expected. See `Patch` for the arguments."""
    expected = parameters.split()
    if (form := form_of(target)) is None:
        return "is not a function" if expected or names else None
    found = form.positional + form.keyword_only
    if found[: len(expected)] != expected:
        return f"takes ({', '.join(found)}) where ({', '.join(expected)}) was expected"
    if missing := sorted(set(names.split()) - form.names):
        return f"does not use {', '.join(missing)}"
    if taker and not expected:
        try:
            inspect.signature(taker).bind(*form.positional, **dict.fromkeys(form.keyword_only))
        except TypeError as error:
            return f"takes ({', '.join(found)}), which its replacement does not: {error}"
    return None
