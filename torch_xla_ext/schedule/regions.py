"""The regions in which tensor collectives join the traced graph. Each flushes when it ends."""

import contextlib
from collections.abc import Iterator

from torch_xla_ext._compat import c10d, xla
from torch_xla_ext.schedule import graph

# Not thread-local: a backward pass runs on the autograd engine's thread.
_depth = 0
_flushing_pass: int | None = None


@contextlib.contextmanager
def fused() -> Iterator[None]:
    """Make the tensor collectives in this block part of one graph with the work around them.

    The graph is launched when the outermost block ends, so any rank may read results after it.
    """
    global _depth
    _depth += 1
    try:
        yield
    finally:
        _depth -= 1
        if not _in_outer_region():
            graph.flush_collectives()


def _in_outer_region() -> bool:
    return _depth > 0 or xla.in_compiled_step()


def _end_backward() -> None:
    global _flushing_pass
    _flushing_pass = None
    graph.flush_collectives()


def enter() -> bool:
    """Whether a collective made now may join the graph. If so, its region will launch it."""
    global _flushing_pass
    if xla.is_eager():
        return False
    if _in_outer_region():
        return True
    backward = c10d.backward_pass()
    if backward is not None and backward != _flushing_pass:
        _flushing_pass = backward
        # Queued from a queued callback, so that it follows DDP's, which writes the gradients.
        c10d.after_backward(lambda: c10d.after_backward(_end_backward))
    return backward is not None
