"""What becomes of a launch that the device refuses, and of a device that is stuck.

A chip that is out of memory refuses a launch, and the tensors that it was to compute are lost. A
chip whose collective has lost a member never ends that program, and nothing can cancel it.
csrc/device/failures.h keeps torch_xla from crashing on either.
"""

import contextlib
import re
import threading
import time
from collections.abc import Callable, Iterator, Sequence

import torch

from torch_xla_ext._compat import _executor, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.errors import CollectiveError, afresh

_OUT_OF_MEMORY = "RESOURCE_EXHAUSTED"
# How long a device that seems stuck gets to end its program, as it may once a peer has died.
_GRACE_SECONDS = 3.0
_READY_SECONDS = 0.2
_UPLOAD_BYTES_PER_SECOND = 1e9  # At the least.


def _as_error(text: str) -> RuntimeError:
    if _OUT_OF_MEMORY not in text:
        return RuntimeError(f"The XLA device refused a program, whose results are lost. {text}")
    return torch.OutOfMemoryError(
        "XLA out of memory. The results of the step are lost, and so are the tensors that it wrote "
        f"in place. Use a smaller batch or model, and make those tensors again. {text}"
    )


def _is_computed(tensor: torch.Tensor) -> bool:
    if xla.is_pending(tensor):
        return False
    ready = threading.Event()
    try:
        xla.when_ready(tensor, ready.set)
    except RuntimeError as error:
        if re.search(xla.NO_BUFFER, str(error)):
            return False
        # A copy or an upload, which does not hold its buffer directly.
        return all(map(_is_computed, xla.graph_parameters([tensor])[1]))
    return ready.wait(_READY_SECONDS + tensor.nbytes / _UPLOAD_BYTES_PER_SECOND)


class Failures:
    """Any thread may use it. Only the user's threads count as having reported a failure."""

    ever_stuck = False  # Of any rank's device. A frequent call asks this before it finds its rank.

    def __init__(self, on_refusal: Callable[[int, Exception], None]) -> None:
        """`on_refusal` gets a refused launch's number and error, before later ones run again."""
        self._on_refusal = on_refusal
        self.may_be_stuck = False
        self._loss: CollectiveError | None = None  # Why the device is stuck, or last was.
        self._freed = threading.Event()
        self._grace_ends = 0.0

    def error(self) -> Exception:
        """Why the last launch that was dropped did not run."""
        text = _executor.failure()
        if self._loss and text == str(self._loss):
            return afresh(self._loss)
        return _as_error(text)

    def tell_peers(self) -> None:
        if number := _executor.unreported_launch():
            self._on_refusal(number, self.error())

    def report(self) -> Exception:
        """The error, which the caller must raise or log."""
        if not _executor.is_helper_thread():
            _executor.settle()
            self.tell_peers()
            _executor.report()
        return self.error()

    @opaque
    def raise_unreported(self, *, settle: bool = False) -> None:
        if settle:
            _executor.settle()
        if _executor.unreported_launch() and not _executor.is_helper_thread():
            raise self.report()

    @contextlib.contextmanager
    def leaving_unreported(self) -> Iterator[None]:
        """For a block that only logs its errors. A later read, or the exit, still raises."""
        _executor.settle()
        self.tell_peers()
        _executor.mark_helper_thread(True)
        try:
            yield
        finally:
            _executor.mark_helper_thread(False)

    def explain(self, error: Exception) -> Exception:
        """The error to raise in the place of one from torch_xla's runtime. It may be that one."""
        if isinstance(error, CollectiveError | torch.OutOfMemoryError):
            return error
        text = str(error)
        failure = _executor.has_dropped() and _executor.failure()
        if failure and (failure in text or re.search(xla.NO_BUFFER, text)):
            return self.report()
        if _OUT_OF_MEMORY in text:  # From the compiler, or from an upload.
            return torch.OutOfMemoryError(f"XLA out of memory. {text}")
        return error

    def stick(self, error: CollectiveError) -> None:
        """The device may never end its program. Until `unstick`, launches are dropped."""
        self._loss = CollectiveError(
            f"{error}\nThe XLA device is stuck in that collective, and can compute nothing more. "
            "Tensors that were computed before it can still be read and saved.",
            error.culprits,
        )
        Failures.ever_stuck = True
        _executor.close_shortcuts()  # Conversions must now reach device/copies.py.
        self._freed.clear()
        self._grace_ends, self.may_be_stuck = time.monotonic() + _GRACE_SECONDS, True
        _executor.drop_launches(str(self._loss))

    def unstick(self) -> None:
        _executor.drop_launches("")
        self.may_be_stuck = False
        self._freed.set()

    def is_stuck(self) -> bool:
        return self.may_be_stuck and not self._freed.wait(self._grace_ends - time.monotonic())

    def require_free_device(self, tensors: Sequence[torch.Tensor] | None = None) -> None:
        """Raise if the device is stuck, unless only these tensors are needed, and are computed."""
        if not self.may_be_stuck or (tensors is not None and all(map(_is_computed, tensors))):
            return
        if self.is_stuck() and self._loss:
            raise afresh(self._loss)

    def must_convert_on_host(self, tensor: torch.Tensor) -> bool:
        return self.is_stuck() and _is_computed(tensor)
