"""Ways to run code on PJRT_DEVICE=MULTICPU with no xlax group."""

import functools
import os

from torch_xla._internal import pjrt

from harness import (
    on_ranks,
    run_ranks,
)


def alone(function, **env):
    """The result of `function()` in a process of its own."""
    return run_ranks(lambda *_: function(), 1, backend=None, env=env)[0]


def replicas(world=2, **settings):
    """Like `on_ranks`, for replicas that have no process group."""

    def decorate(test):
        @functools.wraps(test)
        def replica(rank, world, **fixtures):
            pjrt.initialize_multiprocess(int(os.environ["LOCAL_RANK"]), world)
            test(rank, world, **fixtures)

        return on_ranks(world, backend=None, by_ordinal=True, **settings)(replica)

    return decorate
