"""Reads a patch file, and applies its edits to source text. README.md describes the format."""

import ast
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_DIRECTIVE = re.compile(r"^# -- (\w+) ?(.*)\n", re.MULTILINE)
_DEFINITIONS = (ast.FunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)
_VERBS = ("create", "replace", "before", "append", "decorate", "unimport")


class EditError(Exception):
    pass


@dataclass(frozen=True)
class Edit:
    file: str
    verb: str
    target: str
    code: str


def read_patch(path: Path) -> tuple[str, list[Edit]]:
    """The commit message and the edits."""
    head, *parts = _DIRECTIVE.split(path.read_text("utf-8"))
    edits, file = [], ""
    for verb, target, code in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if verb == "file":
            file = target
        elif verb in _VERBS and file:
            edits.append(Edit(file, verb, target, code.strip("\n") + "\n"))
        else:
            raise EditError(f"expected `file`, then any of {_VERBS}, but got `{verb} {target}`")
    message = ast.get_docstring(ast.parse(head))
    if not message:
        raise EditError("expected a docstring to serve as the commit message, but found none")
    return message, edits


def _defines(node: ast.AST, name: str) -> bool:
    if isinstance(node, _IMPORTS):
        return any(alias.name == name for alias in node.names)
    return isinstance(node, _DEFINITIONS) and node.name == name


def _users(node: ast.AST, name: str, statement: ast.AST) -> Iterator[ast.AST]:
    """The innermost statement around each use of `name` as a variable or an attribute."""
    if name in (getattr(node, "id", None), getattr(node, "attr", None)):
        yield statement
    for child in ast.iter_child_nodes(node):
        yield from _users(child, name, child if isinstance(child, ast.stmt) else statement)


def _only(nodes: set[ast.AST], name: str, target: str) -> ast.stmt:
    if len(nodes) != 1:
        raise EditError(f"expected one match for `{name}` of `{target}`, but found {len(nodes)}")
    (node,) = nodes
    assert isinstance(node, ast.stmt)
    return node


def _find(source: str, target: str) -> ast.stmt:
    path, _, used = target.partition(":")
    scope: ast.AST = ast.parse(source)
    for name in path.split("."):
        scope = found = _only({n for n in ast.walk(scope) if _defines(n, name)}, name, target)
    return _only(set(_users(found, used, found)), used, target) if used else found


def apply(edit: Edit, source: str) -> str:
    if edit.verb == "create":
        return edit.code
    node, code = _find(source, edit.target), edit.code
    lines = source.splitlines(keepends=True)
    start, end, indent = node.lineno - 1, node.end_lineno, node.col_offset
    if edit.verb == "unimport" and isinstance(node, _IMPORTS):
        node.names = [alias for alias in node.names if alias.name != edit.target]
        code = ast.unparse(node) + "\n" if node.names else ""
    elif edit.verb == "decorate":
        end, code = start, "@" + code
    elif edit.verb == "before":
        start = end = min(n.lineno for n in [node, *getattr(node, "decorator_list", [])]) - 1
        if isinstance(node, _DEFINITIONS):
            code += "\n" if indent else "\n\n"
    elif edit.verb == "append" and isinstance(node, _DEFINITIONS):
        start, indent = end or 0, node.body[-1].col_offset
        if isinstance(node, ast.ClassDef):
            code = "\n" + code
    elif edit.verb != "replace":
        raise EditError(f"cannot {edit.verb} `{edit.target}`, a {type(node).__name__}")
    if indent:  # Nested definitions are one blank line apart, not two.
        code = code.replace("\n\n\n", "\n\n")
    lines[start:end] = [textwrap.indent(code, " " * indent)]
    return "".join(lines)
