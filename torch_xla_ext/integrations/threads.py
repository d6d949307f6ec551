"""What an xlax job refuses where its ranks are threads, as on TPU v2 and v3.

Each of these keeps state for the whole process, or is not tested there.
"""

import functools
from collections.abc import Callable
from typing import Any

from torch_xla_ext.device import when
from torch_xla_ext.patching.installers import rebind, redirect
from torch_xla_ext.patching.registry import patch
from torch_xla_ext.schedule.rank import EAGER, current_rank

_DIST, _XLAC = "torch.distributed", "torch_xla:_XLAC"
_REFUSED = {
    f"{_DIST}.device_mesh:DeviceMesh._init_process_groups": "A DeviceMesh, for DTensor or FSDP2,",
    f"{_DIST}.checkpoint.utils:_DistWrapper.__init__": "torch.distributed.checkpoint",
    f"{_DIST}.pipelining.stage:_PipelineStageBase.__init__": "A pipeline",
    f"{_DIST}.optim.zero_redundancy_optimizer:ZeroRedundancyOptimizer.__init__": "ZeRO",
    "torch._dynamo.backends.torchxla:xla_backend_helper": "torch.compile",
    "torch_xla.distributed.fsdp:XlaFullyShardedDataParallel.__init__": "torch_xla's FSDP",
    f"{_XLAC}._set_use_eager_mode": EAGER,
    f"{_XLAC}._set_allow_execution": "torch_xla.compile(full_graph=True)",
    f"{_XLAC}._dynamic_shape_detector_start_session": "torch_xla.compile(max_different_graphs=...)",
    "transformers.trainer:Trainer.create_accelerator_and_postprocess": "transformers' Trainer",
    "transformers.generation.utils:GenerationMixin._validate_model_kwargs": "generate()",
    "lm_eval.evaluator:evaluate": "lm_eval",
}
# A switch may be set to the value that it has by default.
_DEFAULTS = {f"{_XLAC}._set_use_eager_mode": (False,), f"{_XLAC}._set_allow_execution": (True,)}


def _refuse(target: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    is_default = target in _DEFAULTS and args == _DEFAULTS[target]
    if current_rank().scheduler.has_groups and not is_default:
        current_rank().require_own_process(_REFUSED[target])
    return original(*args, **kwargs)


for _target in _REFUSED:
    patch(
        _target,
        when.THREADS,
        "Raises `NotImplementedError` once the rank has made an xlax group",
        how=rebind if _target.startswith(_XLAC) else redirect,
        on_import=True,
        feature=_target,
    )(functools.partial(_refuse, _target))
