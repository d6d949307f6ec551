"""Decides whether a list in a result holds one entry for each sample, or several columns.

Two tensors of two rows each, in a step of two samples, can be either. The same call in another
step, or on another rank, often shows which.
"""

import dataclasses
from typing import Any

from torch_xla_ext.data import columns
from torch_xla_ext.data.columns import Layout

# The number of the call in its step, the path, the kind of the parts, and the length of a list of
# columns or None for a list of samples.
Sighting = tuple[int, str, str, int | None]


def _kind(node: Any) -> str:
    """What the samples of one list have in common."""
    if isinstance(node, columns.Array):
        return f"{node.dtype} in {node.ndim} dimensions"
    first = list((columns.children(node) or {}).values())[:1]
    return " of ".join([type(node).__name__, *map(_kind, first)])


class Reader:
    """Reads the lists of one call's argument, and adds the clear ones to `seen`."""

    def __init__(self, layout: Layout, call: int, seen: set[Sighting]) -> None:
        self._layout, self._call, self._seen = layout, call, seen
        self.doubts = False

    def _settle(self, node: Any, name: str, as_samples: bool, as_columns: bool) -> bool:
        if as_samples != as_columns:
            return as_samples
        usual = self._layout.is_column(node)
        is_explicit = usual or isinstance(node, tuple) or len(set(map(_kind, node))) > 1
        if is_explicit and not as_samples:
            return usual
        raise ValueError(
            f"gather cannot tell whether {name} holds one entry for each of the step's samples or "
            f"{len(node)} columns, since its parts have as many rows as it has parts. Pass columns "
            "in a dict or a tuple, and samples as one tensor (torch.stack) or as plain lists."
        )

    def read(self, value: Any, *, settle: bool) -> Layout:
        """Unless it is to `settle` the unclear lists, it only notes them in `doubts`."""
        layout, known = self._layout, {}

        def visit(node: Any, path: tuple[Any, ...]) -> None:
            if isinstance(node, list | tuple):
                name = columns.name("x", path)
                samples = (self._call, name, _kind(node), None)
                group = (*samples[:3], len(node))
                is_column = layout.is_column(node)
                if not layout.is_unclear(node):
                    self._seen.add(samples if is_column else group)
                elif settle:
                    is_column = self._settle(node, name, samples in self._seen, group in self._seen)
                else:
                    self.doubts = True
                known[id(node)] = is_column
                if is_column:
                    return
            for key, part in (columns.children(node) or {}).items():
                visit(part, (*path, key))

        visit(value, ())
        return dataclasses.replace(layout, known=known)
