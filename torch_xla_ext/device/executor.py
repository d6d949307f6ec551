"""Installs the hooks of csrc/device into torch_xla's graph executor, and proves that they work."""

import functools

import _XLAC
from torch_xla.experimental.eager import eager_mode_context

from torch_xla_ext._compat import _executor, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import run_once
from torch_xla_ext.patching.registry import SUPPORTED, patch
from torch_xla_ext.schedule.rank import current_rank

_MISFIT = (
    "torch_xla_ext cannot correct this build of torch_xla, which would give wrong values: {}. "
    f"Install the released wheels of torch and torch_xla, in version {SUPPORTED['torch']}."
)


@opaque
def _raise_loss() -> None:
    raise current_rank().failures.report()


@patch(
    "torch_xla:_XLAC",
    when.IMPORT_TORCH_XLA,
    "Redirects some of its calls into other libraries. A graph's key then covers which operand "
    "each operator uses, no launch donates a buffer that a tensor holds, no read runs a fused "
    "collective on its own, and a refused launch crashes nothing",
    how=run_once,
)
def _install(_target: str) -> None:
    try:
        _executor.install(_XLAC.__file__)
    except RuntimeError as error:
        raise ImportError(_MISFIT.format(error)) from error
    _executor.on_lost_read(_raise_loss)


@functools.cache
def prove_keys_differ() -> None:
    """Needs the runtime, but compiles nothing."""
    with eager_mode_context(False):
        a, b = (xla.placeholder("f32", (2,)) for _ in range(2))
        keys = {xla.graph_hash([(a - b) / divisor]) for divisor in (a, b)}
    if len(keys) == 1:
        raise RuntimeError(_MISFIT.format("(a - b) / a and (a - b) / b have one graph key"))
