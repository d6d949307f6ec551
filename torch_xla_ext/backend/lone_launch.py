"""Finds out whether a subgroup's members can launch while the other devices stay idle."""

import torch

from torch_xla_ext import hlo
from torch_xla_ext._compat import xla
from torch_xla_ext.backend.engine import Engine
from torch_xla_ext.guard.calls import Call, call_site
from torch_xla_ext.hlo.lowering import ALL_REDUCE
from torch_xla_ext.schedule import programs
from torch_xla_ext.transport import routing
from torch_xla_ext.transport.device import DeviceFlight

# How long the members get to finish alone, once all have compiled and launched.
_PATIENCE_SECONDS = 5.0


def probe(engine: Engine) -> None:
    """If the group holds all replicas, let its first subgroup try a tiny all-reduce.

    The other ranks then launch the same program in any case. That releases members who were
    waiting for them, so the probe cannot hang.
    """
    route, guard = engine.router.route, engine.guard
    if not (route and len(route.groups) == 1 and engine.options.subgroups_on_device):
        return
    order = route.members
    size = next((n for n in range(2, len(order)) if len(order) % n == 0), None)
    if size is None:  # No subgroup would tile the replicas.
        return
    call, rank = Call("init_process_group", call_site(), "probe"), engine.members.rank
    if all(guard.share(call, engine.rank.launches_alone is not None)):
        return
    program = hlo.Collective(
        ALL_REDUCE, "s32", ((1,),), ((1,),), routing.tile(order[:size], order), "sum"
    )

    def launch() -> DeviceFlight:
        with guard.watching(call, local=True):
            one = xla.upload(torch.ones(1, dtype=torch.int32, device="cpu"))
            return DeviceFlight(engine.rank.completion, programs.run_once(program, [one]))

    flight = launch() if rank < size else None
    guard.agree(call)
    finished = guard.share(call, flight is None or flight.wait(_PATIENCE_SECONDS))
    engine.finish(call, flight or launch())
    engine.rank.launches_alone = all(finished)
