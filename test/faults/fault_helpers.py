"""What the tests of faults share."""

import datetime
import os
import pickle
import re
import signal
import time

import pytest
import torch
import torch.distributed as dist

from torch_xla_ext import CollectiveError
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
