"""Replaces the worker's thread when Gloo never lets it return.

When a connection breaks, Gloo fails the operations that are queued on it, but not the one that it
is transferring. That launch then waits for good, and no call can interrupt it.
"""

import time

from torch_xla_ext.multicpu.cluster import Cluster
from torch_xla_ext.multicpu.worker import Worker

_PERIOD_SECONDS = 1.0
_IDLE_CPU_SECONDS = 0.05  # In one period.


def stand_by(worker: Worker, cluster: Cluster) -> None:
    """Fail a launch that has lost a member and computes nothing, then run the queue from here.

    The loss alone proves nothing: a member may leave after its part, while this process still
    computes the rest of the program. Once is enough, since no collective runs after a failure.
    """
    while True:
        launch, used = worker.executing, time.process_time()
        time.sleep(_PERIOD_SECONDS)
        idle = time.process_time() - used < _IDLE_CPU_SECONDS
        if launch is None or launch is not worker.executing or not idle:
            continue
        peers = set().union(*launch.program.cliques.values()) - {cluster.process}
        lost = sorted(cluster.host_process(peer) for peer in peers if cluster.has_left(peer))
        if cluster.severed or lost:
            reason = cluster.severed or f"MULTICPU execution failed: process {lost[0]} has left"
            cluster.sever(reason)
            if launch.claim():
                launch.job.finish(reason)
                worker.serve()
                return
