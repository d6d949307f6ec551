"""`torch.distributed.checkpoint` on XLA tensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils import _pytree as pytree

from torch_xla_ext._compat import xla
from torch_xla_ext.device import when
from torch_xla_ext.device.reads import READS_FIRST, require_readable
from torch_xla_ext.patching.registry import Original, patch


@patch(
    "torch.distributed.checkpoint._state_dict_stager:StateDictStager.deepcopy_with_tensor_offload",
    when.FIRST_GROUP,
    "Downloads an XLA tensor for `async_save`. torch would copy its storage, and it has none",
    "self x memo",
    "_keep_alive",
    on_import=True,
)
def _stage(
    original: Original, stager: Any, x: Any, memo: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if not (isinstance(x, torch.Tensor) and xla.holds(x)):
        return original(stager, x, memo, *args, **kwargs)
    memo = {} if memo is None else memo
    if id(x) not in memo:
        if isinstance(x, DTensor):
            memo[id(x)] = DTensor(x._local_tensor.detach().cpu(), x._spec, requires_grad=False)
        else:
            memo[id(x)] = x.detach().cpu()
        stager._keep_alive(x, memo)
    return memo[id(x)]


@patch(
    "torch.distributed._state_dict_utils:_create_cpu_state_dict",
    when.FIRST_GROUP,
    "Makes real CPU buffers for `async_save`. One that is made like an XLA tensor has no storage",
    "state_dict",
    on_import=True,
)
def _make_buffers(original: Original, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    def on_cpu(x: torch.Tensor) -> torch.Tensor:
        if isinstance(x, DTensor) or not xla.holds(x):
            return x
        return torch.empty(x.shape, dtype=x.dtype, device="cpu")

    return original(pytree.tree_map_only(torch.Tensor, on_cpu, state_dict), *args, **kwargs)


@patch(
    "torch.distributed.checkpoint.state_dict_saver:_save_state_dict",
    when.FIRST_GROUP,
    READS_FIRST,
    "state_dict",
    on_import=True,
)
def _save_checkpoint(
    original: Callable[..., Any], state_dict: Any, *args: Any, **kwargs: Any
) -> Any:
    require_readable(state_dict)
    return original(state_dict, *args, **kwargs)
