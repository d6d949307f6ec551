"""Kernels that are in the dispatcher only while they are needed, so that they cost nothing else."""

from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat import autograd
from torch_xla_ext.patching.kernels import xla_kernel


class Switch:
    """Only the thread that traces may use it, as the dispatcher's table has no lock."""

    def __init__(self) -> None:
        self._kernels: list[tuple[Any, Callable[..., Any], str]] = []
        self._library: Any = None

    def xla_kernel(self, target: str, replacement: Callable[..., Any]) -> None:
        """For `Patch.how`."""
        xla_kernel(target, replacement, lambda *kernel: self._kernels.append(kernel))

    def on(self) -> None:
        if self._library is None:
            self._library = autograd.register_kernels("aten", self._kernels)

    def off(self) -> None:
        library, self._library = self._library, None
        if library:
            library.reset()
