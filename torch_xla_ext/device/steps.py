"""The end of a step, and the other places where the host meets a failed or stuck device."""

from typing import Any

from torch_xla_ext._compat import xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.device.precision import precision
from torch_xla_ext.device.random import follower
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.schedule.rank import current_rank

_NOW = when.IMPORT_TORCH_XLA
_REPORTS = "Raises the error of a launch that the device refused"


@patch(
    "torch_xla:_XLAC._xla_step_marker",
    _NOW,
    f"{_REPORTS}. Keeps track of the seed, and of the fused collectives that are now in flight",
    how=rebind,
)
@opaque
def _end_step(original: Original, *args: Any, **kwargs: Any) -> None:
    scheduler, seeds = (rank := current_rank()).scheduler, rank.seeds
    next_seed = rank.steps.begin_end()
    if rank.steps.is_ending:  # A seed that is set just before a batch is fetched is that batch's.
        next_seed = seeds.just_given()
    follower().before_use()
    seeds.restore_base()
    token = scheduler.launch(original, *args, **kwargs)
    if next_seed is not None:
        xla.set_seed(next_seed, "")
    seeds.note_new_base()
    precision.end_step()
    scheduler.note_launch(token)
    scheduler.end_step()
    if not scheduler.recording:
        rank.steps.after_end()


@patch(
    "torch_xla:_XLAC._xla_wait_device_ops",
    _NOW,
    f"{_REPORTS}, and does not wait for a stuck device. Notes that the collectives have ended",
    how=rebind,
)
@opaque
def _wait_for_device(original: Original, devices: Any) -> None:
    (rank := current_rank()).failures.require_free_device()
    original(devices or [xla.real_device()] if rank.has_siblings else devices)
    rank.failures.raise_unreported()
    rank.in_flight.merge_ended()


@patch(
    "torch_xla:_XLAC._run_cached_graph",
    _NOW,
    f"{_REPORTS}. Keeps a `torch.compile` graph from overtaking the collectives that are pending",
    how=rebind,
)
@opaque
def _replay(original: Original, *args: Any) -> Any:
    scheduler, failures = (rank := current_rank()).scheduler, rank.failures
    scheduler.flush_collectives()
    failures.raise_unreported()
    failures.require_free_device()
    try:
        results = original(*args)
    except RuntimeError as error:
        raise failures.explain(error) from None
    scheduler.note_replay()
    rank.steps.note_replay()
    return results


@patch(
    "torch_xla:_XLAC._xla_tensors_from_aten", _NOW, "Raises `torch.OutOfMemoryError`", how=rebind
)
@opaque
def _upload(original: Original, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except RuntimeError as error:
        raise current_rank().failures.explain(error) from None


@patch("torch_xla:_XLAC._prepare_to_exit", _NOW, _REPORTS, how=rebind)
def _exit(original: Original) -> None:
    original()
    current_rank().failures.raise_unreported()
