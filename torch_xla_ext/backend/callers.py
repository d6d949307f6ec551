"""Refuses calls from where they would corrupt a group: a signal handler, or a forked process."""

import os
import threading

from torch_xla_ext.errors import NestedCallError
from torch_xla_ext.guard.calls import call_site


class _Thread(threading.local):
    call: str | None = None


_thread = _Thread()


class Calling(tuple[str, int, int]):
    """A context around the whole of one call: its name, the rank, and the pid of the group."""

    def __enter__(self) -> None:
        name, rank, pid = self
        if os.getpid() != pid:
            raise RuntimeError(
                f"{name} at {call_site()} was called in a process that rank {rank} forked, such as "
                "a DataLoader worker. Only the rank itself is in the group, so make the call there."
            )
        if _thread.call:
            raise NestedCallError(
                f"{name} at {call_site()} interrupted {_thread.call} on rank {rank}, as a signal "
                "handler would, and was not made. Set a flag in the handler, and let the ranks "
                "all_reduce it between steps.",
                [rank],
            )
        _thread.call = name

    def __exit__(self, *_: object) -> None:
        _thread.call = None
