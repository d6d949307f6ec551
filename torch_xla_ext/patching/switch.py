"""Kernels that are in the dispatcher only while they are needed, so that they cost nothing else."""

import threading
from collections.abc import Callable
from typing import Any

from torch_xla_ext._compat import autograd
from torch_xla_ext.patching.kernels import xla_kernel

# How many calls pass between two looks at whether the kernels are still needed.
_CALLS_BETWEEN_LOOKS = 16


class Switch:
    """The thread that traces switches it on. It switches itself off once it `is_idle`."""

    def __init__(self, is_idle: Callable[[], bool]) -> None:
        self._is_idle = is_idle
        self._kernels: list[tuple[Any, Callable[..., Any], str]] = []
        self._library: Any = None
        self._calls = 0
        self._owner = threading.main_thread().ident
        self._is_shared = False

    def xla_kernel(self, target: str, replacement: Callable[..., Any]) -> None:
        """For `Patch.how`."""

        def counted(*args: Any, **kwargs: Any) -> Any:
            self._count()
            return replacement(*args, **kwargs)

        xla_kernel(target, counted, lambda *kernel: self._kernels.append(kernel))

    def on(self) -> None:
        self._calls = 0
        if self._library is None:
            if not autograd.in_backward():
                self._owner = threading.get_ident()
            self._library = autograd.register_kernels("aten", self._kernels)

    def off(self) -> None:
        library, self._library = self._library, None
        if library:
            library.reset()

    def _count(self) -> None:
        if threading.get_ident() != self._owner:
            # The dispatcher's table has no lock, so it must not change beside another thread.
            self._is_shared = self._is_shared or not autograd.in_backward()
            return
        self._calls += 1
        if self._calls % _CALLS_BETWEEN_LOOKS == 0 and not self._is_shared and self._is_idle():
            self.off()
