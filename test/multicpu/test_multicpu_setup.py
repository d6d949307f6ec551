"""The device count and the profiler on MULTICPU."""

import pytest
import torch
import torch_xla.core.xla_model as xm
import torch_xla.debug.profiler as xp
import torch_xla.distributed.xla_multiprocessing as xmp

from harness import (
    on_ranks,
    own_output,
    run_ranks,
    same,
    shared_dir,
)

pytestmark = pytest.mark.quick


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": 3})
def test_several_devices_in_one_process(rank, world):
    assert xm.get_xla_supported_devices() == ["xla:0", "xla:1", "xla:2"]
    for index in (2, 0, 1):
        x = torch.arange(3.0).to(f"xla:{index}") * index
        assert x.device.index == index
        same(x.to(f"xla:{(index + 1) % 3}") + 1, [1, index + 1, 2 * index + 1])


@pytest.mark.parametrize(
    ("count", "message"),
    [
        ("0", "at least 1, but is '0'"),
        ("two", "at least 1, but is 'two'"),
        ("3", "set it to a multiple of 2"),
    ],
)
def test_a_bad_device_count_is_an_exception(count, message):
    def start(rank, world):
        with pytest.raises(RuntimeError, match=f"CPU_NUM_DEVICES.*{message}"):
            torch.ones(1, device="xla")

    run_ranks(start, backend=None, env={"CPU_NUM_DEVICES": count})


@on_ranks(1, backend=None, env={"CPU_NUM_DEVICES": -1})
def test_spawn_refuses_a_bad_device_count(rank, world):
    with pytest.raises(ValueError, match=r"CPU_NUM_DEVICES.*but is '-1'"):
        xmp.spawn(print)


@on_ranks(1, backend=None)
def test_the_profiler_writes_a_trace(rank, world):
    x = torch.ones(2, device="xla")
    xp.start_trace(str(shared_dir() / "trace"))
    with xp.Trace("our_step"):
        same(x + 1, [2, 2])
    xp.stop_trace()
    (trace,) = (shared_dir() / "trace").rglob("*.xplane.pb")
    assert b"our_step" in trace.read_bytes()
    assert "Profiler API not found" not in own_output()
