"""A wrong setting is named, with its value and the fix."""

import pytest
import torch.distributed as dist

from torch_xla_ext import cli

from harness import run_ranks

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("MASTER_PORT", "http", "a whole number"),
        ("MASTER_PORT", "70000", "to 65535"),
        ("LOCAL_RANK", "", "a whole number"),
        ("LOCAL_RANK", "-1", "a whole number"),
        ("LOCAL_RANK", "2", "from 0 to 1"),
        ("LOCAL_WORLD_SIZE", "two", "a whole number"),
        ("LOCAL_WORLD_SIZE", "0", "at least 1"),
        ("PJRT_DEVICE", "multicpu", "one of .*MULTICPU"),
    ],
)
def test_a_wrong_variable(name, value, words):
    def main(rank, world):
        with pytest.raises(ValueError, match=words) as caught:
            dist.init_process_group("xlax")
        assert name in str(caught.value) and repr(value) in str(caught.value)

    run_ranks(main, 2, backend=None, env={name: value})


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--nnodes", "2:1"),
        ("--max-restarts", "-1"),
        ("--monitor-interval", "0"),
        ("--node-rank", "1"),
    ],
)
def test_a_wrong_number_for_xlax_run(flag, value, capsys):
    assert cli.main(["run", "-n", "2", flag, value, __file__]) == 2
    message = capsys.readouterr().err
    assert f"{flag} must" in message and value in message
