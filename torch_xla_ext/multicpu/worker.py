"""The thread that runs one of the bridge's queues on an XLA:CPU client of jaxlib."""

import threading
from typing import Any

import numpy as np

from torch_xla_ext.multicpu import _bridge, dtypes
from torch_xla_ext.multicpu.cluster import Cluster
from torch_xla_ext.multicpu.layout import Layout
from torch_xla_ext.multicpu.program import Placed
from torch_xla_ext.multicpu.strict import Referee, RuleError


class Launch:
    """A job that the worker has taken up."""

    def __init__(self, job: _bridge.Job, program: Placed) -> None:
        self.job, self.program = job, program
        self._finished = threading.Lock()

    def claim(self) -> bool:
        """The right to finish the job, which only one thread gets."""
        return self._finished.acquire(blocking=False)


class Worker:
    """Owns every jaxlib array of its client. Other threads only add to `programs`."""

    def __init__(self, client: Any, place: Layout, cluster: Cluster | None) -> None:
        self.programs: dict[int, Placed] = {}
        self.executing: Launch | None = None  # Set while jaxlib runs a program with collectives.
        self.ended = threading.Event()
        self.client, self.place, self.cluster = client, place, cluster
        self._devices = dict(enumerate(client.local_devices(), start=place.core))
        self._referee = Referee(cluster) if cluster and place.strict else None
        self._arrays: dict[int, Any] = {}

    def serve(self) -> None:
        """Run the queue until it closes, or until another thread has taken over."""
        self.executing = None
        errands = _bridge.next_errands(self.place.core)
        while errands:
            for buffer in errands.released_buffers:
                self._arrays.pop(buffer, None)
            for program in errands.released_programs:
                del self.programs[program]
            failure = None
            if job := errands.job:
                launch = Launch(job, self.programs[job.program])
                failure = self._attempt(launch)
                if not launch.claim():
                    return
            # In one call, so as not to take the GIL from the thread that awaits the job.
            errands = _bridge.next_errands(self.place.core, job, failure)
        self.ended.set()

    def _attempt(self, launch: Launch) -> str | None:
        cluster = self.cluster if launch.program.cliques else None
        failure = launch.job.refusal
        if failure is None and cluster and cluster.severed:
            failure = cluster.severed
        if failure is None:
            try:
                self._launch(launch)
                return None
            except RuleError as error:
                failure = str(error)
            except Exception as error:
                failure = (cluster and cluster.severed) or f"MULTICPU execution failed: {error}"
        if cluster:  # The peers would wait for this process for good.
            cluster.sever(failure)
        return failure

    def _launch(self, launch: Launch) -> None:
        program, job = launch.program, launch.job
        executable = program.executable(job.devices)
        referee, conduct = self._referee, program.conduct
        if referee and conduct:
            referee.announce(conduct)
        try:
            for name, processes in program.cliques.items():
                if self.cluster:
                    self.cluster.meet(name, processes)
            if referee and conduct:
                referee.check()
            self.executing = launch if program.cliques else None
            self._execute(executable, job)
        except RuleError:
            raise
        except Exception:
            if referee:  # A peer may have broken off because the two launches differ.
                referee.check()
            raise
        finally:
            self.executing = None
        if referee and conduct:
            referee.conclude(conduct)

    def _upload(self, job: _bridge.Job, row: int, position: int) -> Any:
        memory, code, dims = job.upload(row, position)
        view = np.frombuffer(memory, dtypes.BY_CODE[code]).reshape(dims)
        return self.client.buffer_from_pyval(view, self._devices[job.devices[row]])

    def _execute(self, executable: Any, job: _bridge.Job) -> None:
        arrays = self._arrays
        rows = []
        for row, buffers in enumerate(job.arguments):
            for position, buffer in enumerate(buffers):
                if buffer not in arrays:
                    arrays[buffer] = self._upload(job, row, position)
            rows.append([arrays[buffer] for buffer in buffers])
        arguments = rows[0] if len(rows) == 1 else [list(s) for s in zip(*rows, strict=True)]
        results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
        for row, buffers in enumerate(job.outputs):
            outputs = [shards[row] for shards in results]
            if outputs:  # They are ready together, and each wait lets go of the GIL.
                outputs[0].block_until_ready()
            arrays.update(zip(buffers, outputs, strict=True))
            job.set_addresses(row, [output.unsafe_buffer_pointer() for output in outputs])
