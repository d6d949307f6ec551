"""What the tests of faults share."""

import contextlib
import ctypes
import datetime
import io
import json
import os
import pickle
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

from torch_xla_ext import CollectiveError, cli
from torch_xla_ext.transport.device import Device

from harness import same, shared_dir

SHORT = 4  # A timeout to wait out.
LONG = 600  # One that the test's own deadline comes before.


CAN_CANCEL = {"MULTICPU_STRICT": 0}  # A TPU, like the strict device, cannot.


def fails(call, culprits, *patterns):
    with pytest.raises(CollectiveError) as caught:
        call()
    for pattern in patterns:
        assert re.search(pattern, str(caught.value)), f"no {pattern!r} in: {caught.value}"
    assert caught.value.culprits == culprits, str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).culprits == culprits
    return caught.value


def ones(size=4, device="xla", dtype=torch.float32):
    return torch.ones(size, dtype=dtype).to(device)


def works(group=None):
    x = ones()
    dist.all_reduce(x, group=group)
    same(x, [dist.get_world_size(group)] * 4)


def shorten(seconds=SHORT):
    """Start-up and the first compile may take longer than the timeout under test."""
    works()
    dist.group.WORLD.set_timeout(datetime.timedelta(seconds=seconds))


def stop(how):
    if how == "absent":
        time.sleep(600)
    os.kill(os.getpid(), {"frozen": signal.SIGSTOP, "killed": signal.SIGKILL}[how])


def hold_launch(until):
    """This rank agrees to its next call, but launches it only once `until` returns."""
    start = Device.start

    def held(*args):
        Device.start = start
        until()
        return start(*args)

    Device.start = held


def can_be_saved(weights, value, how):
    """A frozen peer leaves the device stuck for good. MULTICPU notices a dead one."""
    same(weights, [value] * 4)
    same(weights.detach().clone().half(), [value] * 4)
    if how == "killed":
        same(weights + 1, [value + 1] * 4)
    else:
        fails((weights + 1).cpu, [1], "is stuck in that collective")


def wait_for(name):
    while not (shared_dir() / name).exists():
        time.sleep(0.02)


OWN_FILES = {"XLAX_RUNTIME_DIR": "{dir}"}


def status(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert cli.main(["status", *map(str, arguments)]) == 0
    return output.getvalue()


def status_once(holds, *arguments):
    """The ranks of the only job, as soon as `holds` of them."""
    for _ in range(100):
        [job] = json.loads(status("--json", *arguments))["jobs"]
        if holds(job["ranks"]):
            return job["ranks"]
        time.sleep(0.2)
    pytest.fail(f"the status stays {job}")


def states(*expected):
    return lambda rows: tuple(row["state"] for row in rows) == expected


def hold_the_gil():
    ctypes.PyDLL(None).sleep(600)
