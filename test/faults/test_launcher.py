"""`torch_xla.launch` and `notebook_launcher`: one rank's failure ends the job, and is named."""

import os
import signal
import sys
import threading
import time

import pytest
import torch.distributed as dist
import torch_xla

from torch_xla_ext import CollectiveError
from torch_xla_ext.device import launching

from fault_helpers import fails, ones, shorten, stop, works
from harness import ROOT, on_ranks, own_output, python, same, shared_dir

parent = on_ranks(1, backend=None, deadline=120)


def launch(function, how="launch"):
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        del os.environ[name]
    launching._GRACE_SECONDS = launching._TERMINATE_SECONDS = 5.0

    def main(*_):
        dist.init_process_group("xlax")
        (shared_dir() / f"pid{dist.get_rank()}").write_text(str(os.getpid()))
        works()
        function(dist.get_rank())

    try:
        if how == "launch":
            torch_xla.launch(main, start_method="fork")
        else:
            from accelerate import notebook_launcher

            os.environ.update(KAGGLE_KERNEL_RUN_TYPE="Interactive", PJRT_DEVICE="MULTICPU")
            os.environ["TPU_NAME"] = "local"
            notebook_launcher(main, num_processes=2)
    finally:
        for path in shared_dir().glob("pid*"):
            assert not os.path.exists(f"/proc/{path.read_text()}")


@pytest.mark.parametrize("how", ["launch", "notebook_launcher"])
@parent
def test_an_exception_reaches_the_peers_and_the_parent(rank, world, how):
    def main(rank):
        if rank == 1:
            raise KeyError("misspelt column")
        fails(works, [1], "rank 1 exited after it raised KeyError: 'misspelt column'")
        (shared_dir() / "rescued").touch()

    with pytest.raises(KeyError, match="misspelt column") as caught:
        launch(main, how)
    assert caught.value.__notes__ == ["Raised by rank 1."]
    assert ", in main" in str(caught.value.__cause__)
    assert "rank 1 failed, so the job ends" in own_output()
    assert (shared_dir() / "rescued").exists()


@pytest.mark.parametrize("how", ["absent", "frozen"])
@parent
def test_a_peer_that_makes_no_call_is_ended(rank, world, how):
    class Unpicklable(Exception):
        pass

    def main(rank):
        if rank == 0:
            stop(how)
        raise Unpicklable("bad batch")

    with pytest.raises(RuntimeError, match="Unpicklable: bad batch"):
        launch(main)


@parent
def test_a_rank_that_dies_is_named(rank, world):
    with pytest.raises(RuntimeError, match=r"rank 1 \(pid \d+\) died of SIGKILL"):
        launch(lambda rank: stop("killed") if rank == 1 else works())


@parent
def test_a_rank_that_has_returned_is_not_waited_for(rank, world):
    with pytest.raises(CollectiveError, match="rank 1 exited, was killed or destroyed the group"):
        launch(lambda rank: rank == 1 or dist.barrier())


@parent
def test_ranks_end_in_any_order_and_may_set_signal_handlers(rank, world):
    def main(rank):
        signal.signal(signal.SIGTERM, lambda *_: None)
        dist.all_reduce(x := ones())
        if rank == 0:
            sys.exit(0)
        time.sleep(launching._GRACE_SECONDS + 1)
        same(x, [2] * 4)
        (shared_dir() / "finished").touch()

    with pytest.raises(SystemExit):
        launch(main)
    assert (shared_dir() / "finished").exists()


@parent
def test_ranks_may_save_after_ctrl_c(rank, world):
    def main(rank):
        if rank == 0:
            os.kill(os.getppid(), signal.SIGINT)
        time.sleep(1)
        (shared_dir() / f"saved{rank}").touch()

    with pytest.raises(KeyboardInterrupt):
        launch(main)
    assert len(list(shared_dir().glob("saved*"))) == 2


@on_ranks(2, backend=None, victims=[1])
def test_the_stack_of_a_late_rank_is_that_of_its_own_thread(rank, world):
    errors = []

    def loads_its_data():
        dist.init_process_group("xlax")
        shorten()
        if rank == 1:
            time.sleep(600)
        errors.append(fails(dist.barrier, [1]))

    (thread := threading.Thread(target=loads_its_data)).start()
    thread.join()
    assert "in loads_its_data" in str(errors[0])


VALUES = [f"test/backend/test_{name}.py" for name in ("collectives", "objects", "schedule", "work")]
FAULTS = [
    f"test/faults/test_{name}.py"
    for name in ("faults", "in_flight", "out_of_memory", "saving", "stuck_device")
]


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param([*VALUES[:2], FAULTS[0], "-m", "quick and not slow"], id="a few"),
        pytest.param([*VALUES, "test/backend/test_random.py"], id="values", marks=pytest.mark.slow),
        pytest.param(FAULTS, id="faults", marks=pytest.mark.slow),
    ],
)
def test_the_other_tests_pass_under_this_launcher(arguments):
    env = {"TEST_LAUNCHER": "launch"}
    done = python("-m", "pytest", "-q", *arguments, env=env, cwd=ROOT, deadline=3000)
    assert " passed" in done.stdout
