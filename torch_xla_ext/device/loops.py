"""The places in a training loop that tell the rank where its steps end."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import run_once
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank


@patch(
    "torch.optim.optimizer:Optimizer.__init__",
    when.IMPORT_TORCH_XLA,  # An optimizer may be older than the job.
    "Notes the optimizer, since a step ends by itself only when all have stepped",
)
def _make_optimizer(original: Original, self: Optimizer, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    current_rank().steps.add_optimizer(self)


@opaque
def _before_optimizer(optimizer: Optimizer, *_: Any) -> None:
    current_rank().steps.before_optimizer(optimizer)


@opaque
def _after_optimizer(optimizer: Optimizer, *_: Any) -> None:
    current_rank().steps.after_optimizer(optimizer)


@patch(
    "torch.optim.optimizer:Optimizer",
    when.XLAX_JOB,
    "Adds step hooks, so that a step ends after the optimizers of XLA parameters have stepped",
    how=run_once,
)
def _add_hooks(_target: str) -> None:
    register_optimizer_step_pre_hook(_before_optimizer)
    register_optimizer_step_post_hook(_after_optimizer)


@patch(
    "torch.amp.grad_scaler:GradScaler._maybe_opt_step",
    when.XLAX_JOB,
    "A step also ends if the scaler skips the optimizer",
    "self optimizer",
)
def _scaled_step(original: Original, self: Any, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    _before_optimizer(optimizer)
    result = original(self, optimizer, *args, **kwargs)
    _after_optimizer(optimizer)
    return result


@patch(
    "torch.utils.data.dataloader:_BaseDataLoaderIter.__next__",
    when.XLAX_JOB,
    "Ends a step between two batches, if XLA work was traced and nothing else has ended it",
    names="_next_data",
)
@opaque
def _next_batch(original: Original, batches: Any) -> Any:
    return current_rank().steps.next_batch(batches, original)


@patch(
    "torch_xla.debug.profiler:get_tracer_marked_step",
    when.XLAX_JOB,
    "Leaves the ends of steps to `MpDeviceLoader` and `ShardedDeviceLoader`, which call this",
)
def _device_loader_asks(original: Original) -> Any:
    current_rank().steps.leave_to_caller()
    return original()


@contextlib.contextmanager
def _held(make_block: Callable[[], Any]) -> Iterator[None]:
    with make_block(), current_rank().steps.held():
        yield


@patch(
    "torch_xla.torch_xla:compile",
    when.IMPORT_TORCH_XLA,  # A decorator may be older than the job.
    "No step ends by itself inside its `with` block or a function that it decorates",
    "f",
)
def _compile(original: Original, f: Any = None, *args: Any, **kwargs: Any) -> Any:
    made = original(f, *args, **kwargs)
    return _held(made._recreate_cm) if f is None else made
