"""PyTorch's own CPU tests of torch.distributed, imported from the wheel and run on xlax."""

import datetime
import importlib
import inspect
import os
import re
import time
import traceback

import pytest
import torch.distributed as dist

from harness import run_ranks, shared_dir

WORLD = 4
EXCLUDED = {
    "monitored_barrier": "these match the wording of Gloo's errors; test_faults.py has ours",
    "batch_isend_irecv_op_err": "needs a GPU",
    "batch_isend_irecv_mixed_backend_err": "needs a GPU",
    "SyncBatchNorm_process_group": "needs torchvision, and makes no collective call",
}


def _cpu_tests(suite):
    """Without their decorators, which skip by the backend's name."""
    for name, test in vars(suite.DistributedTest._DistTestBase).items():
        if name.startswith("test_") and not any(word in name for word in EXCLUDED):
            test = inspect.unwrap(test)
            decorators = inspect.getsource(test).partition("def ")[0]
            if "cuda" not in name and not re.search(r"@\w*gpu", decorators):
                yield name, test


def _run_all(rank, world):
    folder = shared_dir()
    for name in ("barrier", "test_dir"):
        (folder / name).mkdir(exist_ok=True)
    os.environ.update(BACKEND="xlax", TEMP_DIR=str(folder))
    suite = importlib.import_module("torch.testing._internal.distributed.distributed_test")

    class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        pass

    # The suite polls its own file barrier every 0.1 s, which would be most of the time.
    suite.time = type(
        "Time", (), {"time": time.time, "sleep": lambda s: time.sleep(0.005 if s == 0.1 else s)}
    )
    failures, names = {}, []
    for name, test in _cpu_tests(suite):
        case = Case(name)
        case.rank, case.file_name = rank, str(folder / name)
        suite.INIT_METHOD = f"file://{folder / name}.again"
        timeout = datetime.timedelta(seconds=30)
        dist.init_process_group("xlax", case.init_method, timeout, world, rank)
        case._barrier(timeout=60)
        try:
            test(case)
        except Exception:
            failures[name] = traceback.format_exc()
        case._barrier(wait_for=world, timeout=60)
        dist.destroy_process_group()
        names.append(name)
    return names, failures


@pytest.mark.slow
@pytest.mark.ci
def test_pytorchs_cpu_collective_tests():
    results = run_ranks(_run_all, WORLD, backend=None, deadline=600)
    failures = {name: text for _, failed in results for name, text in failed.items()}
    assert not failures, "\n".join(f"{name}\n{text}" for name, text in failures.items())
    print(len(results[0][0]), "of PyTorch's tests pass")
    assert len(results[0][0]) >= 116
