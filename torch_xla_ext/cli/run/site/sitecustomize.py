"""Runs at the start of every Python under `xlax run`, to act when other packages are imported.

It loads none of them, so a script can still set variables before its own imports.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_AFTER_IMPORT = {
    "torch_xla": lambda: importlib.import_module("torch_xla_ext.bootstrap.chips").assign(),
    "accelerate": lambda: importlib.import_module("torch_xla_ext.accelerate"),
    **dict.fromkeys(
        ("lightning", "lightning_fabric", "pytorch_lightning"),
        lambda: importlib.import_module("torch_xla_ext.lightning"),
    ),
}


class _AfterImport:
    """An import finder that lets the others find a package, and adds a step to its loading."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _AFTER_IMPORT:
            return None
        others = (finder for finder in sys.meta_path if not isinstance(finder, _AfterImport))
        spec: Any = next(filter(None, (f.find_spec(name, path, target) for f in others)), None)
        # The script may start a Python of another environment.
        if spec and spec.origin and importlib.util.find_spec("torch_xla_ext"):
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                if module.__name__ == name:
                    _AFTER_IMPORT[name]()

            spec.loader.exec_module = load_and_patch
        return spec


def _run_hidden_sitecustomize() -> None:
    """Leave the path as it would be without `xlax run`, and run the module that this one hid."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _AfterImport())
    _run_hidden_sitecustomize()
