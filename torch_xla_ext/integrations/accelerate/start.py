"""Sets a new `Accelerator` up as on GPUs, where "bf16" means autocast over float32 weights.

On a TPU accelerate sets XLA_USE_BF16 instead, under which torch_xla stores every float32 tensor as
bfloat16. A weight of 1.0 then ignores an update of 1e-3.
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

from accelerate import DistributedType

from torch_xla_ext.integrations.accelerate import checkpoints, fsdp, when
from torch_xla_ext.patching.installers import replaced
from torch_xla_ext.patching.registry import Original, patch

_VARIABLES = ("XLA_USE_BF16", "XLA_DOWNCAST_BF16")
_KEEPS = "Keeps `bf16` from making torch_xla store float32 tensors as bfloat16 on a TPU"


@patch(
    "accelerate.state:AcceleratorState.__init__",
    when.ACCELERATE,
    f"{_KEEPS}. Takes an FSDP2 plugin, and refuses one of version 1",
    "self mixed_precision",
    "XLA downcast_bfloat FSDP set_mixed_precision",
)
def _start(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    before = {name: os.environ.get(name) for name in _VARIABLES}
    try:
        fsdp.start_state(original, self, *args, **kwargs)
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
    if vars(self).get("downcast_bfloat"):
        self.downcast_bfloat = False


@patch(
    "accelerate.accelerator:Accelerator.__init__",
    when.ACCELERATE,
    "Turns autocast on for `bf16`, on a TPU too. Adds hooks that save and load the device's seeds",
    "self",
    "native_amp is_bf16_available",
)
def _create(original: Original, self: Any, *args: Any, **kwargs: Any) -> None:
    if hasattr(sys.modules.get("transformers.trainer"), "Trainer"):
        when.TRAINER.install()
    original(self, *args, **kwargs)
    if self.mixed_precision == "bf16" and self.device.type == "xla":
        self.native_amp = True
    self.register_save_state_pre_hook(checkpoints.save_seeds)
    self.register_load_state_pre_hook(checkpoints.load_seeds)


@patch("accelerate.utils.environment:patch_environment", when.ACCELERATE, _KEEPS, "kwargs")
def _for_launched_ranks(original: Original, **variables: Any) -> Iterator[None]:
    """`accelerate launch --tpu` tells its ranks of `--mixed_precision bf16` only in this way."""
    if any(variables.get(name) == "1" for name in _VARIABLES):
        variables = {name: value for name, value in variables.items() if name not in _VARIABLES}
        variables["ACCELERATE_MIXED_PRECISION"] = "bf16"
    yield from original(**variables)


@patch(
    "accelerate.parallelism_config:ParallelismConfig._validate_accelerator",
    when.ACCELERATE,
    "Takes a `ParallelismConfig` without FSDP, as on several GPUs",
    "self accelerator",
    "multi_device",
)
def _validate(original: Original, self: Any, accelerator: Any) -> None:
    kind = accelerator.distributed_type if fsdp.is_on() else DistributedType.MULTI_GPU
    with replaced(accelerator.state, "distributed_type", kind):
        original(self, accelerator)
