"""Lets `xla:LOCAL_RANK` name this process's device, which torch_xla knows only as `xla:0`."""

from collections.abc import Callable
from typing import Any

import torch

from torch_xla_ext.device.index import local_rank, naming, on_own_device, own_index
from torch_xla_ext.patching.registry import When, patch
from torch_xla_ext.patching.switch import Switch
from torch_xla_ext.utils import versions

_Original = Callable[..., Any]
WHY = (
    "`xla:LOCAL_RANK` means this process's device. The first collective takes these kernels out if "
    "the program has not used that name, and `torch.xla.set_device` puts them back"
)

kernels = Switch()


def switch_off_unless_named() -> None:
    if not naming.is_used:
        kernels.off()


def _factory(target: str, replacement: _Original) -> None:
    """On torch 2.8, a factory's replacement would have no way to make a tensor."""
    if local_rank() and not versions.is_torch_2_8():
        kernels.off()
        kernels.xla_kernel(target, replacement)
        kernels.on()
        naming.on_first_use = kernels.on


def _create(previous: _Original, *args: Any, **options: Any) -> Any:
    return previous(*args, **on_own_device(options))


# torch's other factories call these.
for _name in [
    "empty.memory_format",
    "empty_strided.default",
    "new_empty_strided.default",
    "full.default",
    "linspace.default",
]:
    patch(f"torch:ops.aten.{_name}", When.FIRST_USE, WHY, how=_factory)(_create)


@patch(
    "torch.distributed.utils:_recursive_to",
    When.FIRST_USE,
    "DDP with `device_ids=[LOCAL_RANK]` moves its inputs to this process's device, on no stream",
    "inputs target_device use_side_stream_for_tensor_copies",
)
def _move_inputs(
    original: _Original,
    inputs: Any,
    target_device: torch.device,
    use_side_stream_for_tensor_copies: bool,
) -> Any:
    if target_device.type != "xla":
        return original(inputs, target_device, use_side_stream_for_tensor_copies)
    return original(inputs, torch.device("xla", own_index(target_device.index) or 0), False)
