"""Lets `xla:LOCAL_RANK` name this process's device, which torch_xla knows only as `xla:0`."""

from typing import Any

import torch

from torch_xla_ext._compat import torch_2_8
from torch_xla_ext.device import when
from torch_xla_ext.device.index import on_own_device, own_index
from torch_xla_ext.patching.kernels import xla_kernel
from torch_xla_ext.patching.registry import Original, patch


def _create(previous: Original, *args: Any, **options: Any) -> Any:
    return previous(*args, **on_own_device(options))


# torch's other factories call these.
for _name in [
    "empty.memory_format",
    "empty_strided.default",
    "new_empty_strided.default",
    "full.default",
]:
    patch(
        f"torch:ops.aten.{_name}",
        when.LOCAL_RANK,
        "`xla:LOCAL_RANK` means this process's device",
        how=xla_kernel,
        needed=torch_2_8.CALLS_REPLACED_KERNELS,  # Nothing else can make a tensor.
    )(_create)


@patch(
    "torch.distributed.utils:_recursive_to",
    when.IMPORT_TORCH_XLA,
    "DDP with `device_ids=[LOCAL_RANK]` moves its inputs to this process's device, on no stream",
    "inputs target_device use_side_stream_for_tensor_copies",
)
def _move_inputs(
    original: Original,
    inputs: Any,
    target_device: torch.device,
    use_side_stream_for_tensor_copies: bool,
) -> Any:
    if target_device.type != "xla":
        return original(inputs, target_device, use_side_stream_for_tensor_copies)
    return original(inputs, torch.device("xla", own_index(target_device.index) or 0), False)
