"""`torch.multiprocessing.spawn` as a launcher. backend/rendezvous.py gives out the chips."""

import sys
from collections.abc import Callable
from typing import Any

from torch_xla_ext.device import when
from torch_xla_ext.patching.registry import patch


@patch(
    "torch.multiprocessing.spawn:_wrap",
    when.IMPORT_TORCH,
    "Leaves a worker's exception in `sys.last_value`, from where its xlax groups tell the others",
    "fn i args error_file",
)
def _run_worker(original: Callable[..., None], *args: Any) -> None:
    try:
        original(*args)
    except SystemExit as ending:  # torch has turned the exception into an exit code.
        if ending.code and ending.__context__:
            sys.last_value = ending.__context__
        raise
