"""Runs at the start of every Python under `xlax run`, to act when other packages are imported.

It loads none of them, so a script can still set variables before its own imports.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

_INTEGRATIONS = {
    "accelerate": "accelerate",
    **dict.fromkeys(("lightning", "lightning_fabric", "pytorch_lightning"), "lightning"),
}


def _after_import(package: Any) -> None:
    if not package.__spec__.origin:  # A mere folder of that name.
        return
    if package.__name__ == "torch_xla":
        importlib.import_module("torch_xla_ext.bootstrap.chips").assign()
    else:
        importlib.import_module(f"torch_xla_ext.{_INTEGRATIONS[package.__name__]}")


def _run_hidden_sitecustomize() -> None:
    """Leave the path as it would be without `xlax run`, and run the module that this one hid."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec and spec.loader:
        module = sys.modules["sitecustomize"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    # The script may start a Python of another environment.
    if all(map(importlib.util.find_spec, ("torch_xla_ext", "wrapt"))):
        import wrapt

        for name in ("torch_xla", *_INTEGRATIONS):
            wrapt.register_post_import_hook(_after_import, name)
    _run_hidden_sitecustomize()
