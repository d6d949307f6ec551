"""Ranks that are threads of one process, as the two cores of a TPU v2 or v3 are.

What torch and torch_xla keep for the process is then kept for each device. Autograd's threads and
any thread that a rank starts have its device, and so find its state.
"""

import contextlib
import ctypes
import threading
from collections.abc import Callable
from typing import Any

import torch_xla.core.xla_model as xm

from torch_xla_ext._compat import _executor, autograd, c10d, xla
from torch_xla_ext.device import executor, index, when
from torch_xla_ext.device.random import follower
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import Rank, current_rank, give_thread_a_rank


def run_on_each_device(function: Callable[[], None]) -> None:
    """Call it on a thread for each device of the started runtime. It must not raise."""
    devices, running = xm.get_xla_supported_devices(), threading.Semaphore(0)
    executor.prove_keys_differ()  # Now, since it turns the process's eager mode off and on.
    xla.separate_devices(devices, _graph_name)
    index.threads_are_ranks = True
    when.THREADS.install()
    when.LOCAL_RANK.install()  # No kernel may be replaced while a sibling runs it.
    autograd.touch_engine()  # Or two first backward passes would each make it anew.

    def run(device: str) -> None:
        try:
            xla.set_default_device(device)
            _executor.mark_rank_thread()
            give_thread_a_rank()
            follower().adopt_thread()
            function()
        finally:
            running.release()

    threads = [threading.Thread(target=run, args=(x,), name=f"xlax-{x}") for x in devices]
    for thread in threads:
        thread.start()
    for _ in threads:
        while not _ends_uninterrupted(running):
            for thread in filter(threading.Thread.is_alive, threads):
                target, error = ctypes.c_ulong(thread.ident or 0), KeyboardInterrupt
                ctypes.pythonapi.PyThreadState_SetAsyncExc(target, ctypes.py_object(error))


def _ends_uninterrupted(running: threading.Semaphore) -> bool:
    """Only the main thread gets Ctrl-C. An interrupted `join` would take its thread for ended."""
    with contextlib.suppress(KeyboardInterrupt):
        return running.acquire()
    return False


@patch("threading:Thread.start", when.THREADS, "A thread gets the device of the one that starts it")
def _start(original: Original, self: Any) -> None:
    device, run = xla.default_device(), self.run

    def run_with_device() -> None:
        del self.run
        xla.set_default_device(device)
        run()

    self.run = run_with_device
    original(self)


_forking = threading.RLock()


@patch(
    "multiprocessing.popen_fork:os.fork",
    when.THREADS,
    "Ranks take turns to fork, as for a DataLoader's workers. filelock refuses two forks at once",
    how=rebind,
)
def _fork(original: Original) -> Any:
    with _forking:
        return original()


class _WorldOfDevice:
    def __getattr__(self, name: str) -> Any:
        return getattr(current_rank().part(c10d.World), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(current_rank().part(c10d.World), name, value)


patch(
    "torch.distributed.distributed_c10d:_world",
    when.THREADS,
    "Each device has its own process groups",
    how=lambda target, kind: c10d.replace_world(kind()),
)(_WorldOfDevice)


class _Step:
    def __init__(self, _rank: Rank) -> None:
        self.name = ""  # Set while `torch_xla.compile(f)` traces.


_OWN_NAME = "Each device has its own name for the step that `torch_xla.compile` is tracing"


@patch("torch_xla:_XLAC._get_current_graph_name", when.THREADS, _OWN_NAME, how=rebind)
def _graph_name(_original: Original | None = None) -> str:
    return current_rank().part(_Step).name


@patch("torch_xla:_XLAC._set_current_graph_name", when.THREADS, _OWN_NAME, how=rebind)
def _set_graph_name(_original: Original, name: str) -> None:
    current_rank().part(_Step).name = name
