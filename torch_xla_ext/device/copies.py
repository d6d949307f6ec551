"""Copies between the host and the device: they broadcast, and they keep complex128 whole."""

from collections.abc import Sequence
from typing import Any

import torch

from torch_xla_ext._compat import _executor, torch_2_8, xla
from torch_xla_ext._compat.dynamo import opaque
from torch_xla_ext.device import reads, when
from torch_xla_ext.device.index import on_own_device
from torch_xla_ext.device.operators.dtypes import exact_tensor
from torch_xla_ext.errors import CollectiveError
from torch_xla_ext.patching.installers import rebind
from torch_xla_ext.patching.kernels import first_kernel, xla_kernel
from torch_xla_ext.patching.registry import Original, patch
from torch_xla_ext.patching.shortcuts import ANY, NONE, TENSOR, with_shortcut
from torch_xla_ext.schedule.failures import Failures
from torch_xla_ext.schedule.rank import current_rank

_Tensors = Sequence[torch.Tensor]
_aten = torch.ops.aten
_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz)
_NOW = when.IMPORT_TORCH_XLA
_READS = "Keeps the imaginary part of complex128, and names the lost rank if the read fails"
_COPIES = f"{_READS}. Between the host and the device, the source is broadcast to the target"


def _loses_a_part(tensor: torch.Tensor | None) -> bool:
    """torch_xla converts complex128 to the host's type through its real part."""
    return tensor is not None and tensor.dtype == torch.complex128 and tensor.device.type == "xla"


def _download(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_conj():
        return _download(tensor.conj()).conj_physical()
    if _loses_a_part(tensor):
        return torch.view_as_complex(_download(torch.view_as_real_copy(tensor)))
    try:
        return reads.checked([tensor], _read, tensor)
    except RuntimeError as error:
        raise current_rank().failures.explain(error) from error.__cause__


def _read(tensor: torch.Tensor) -> torch.Tensor:
    if _executor.has_dropped() and not current_rank().failures.may_be_stuck:
        xla.sync_tensors([tensor], [], True, False)  # A copy then shows if its source is lost.
    return xla.read(tensor)


def _as_tensor(value: Any) -> torch.Tensor:
    """The dispatcher hands a kernel in Python a number in place of a wrapped scalar."""
    return value if isinstance(value, torch.Tensor) else exact_tensor(value)


def _beside(tensor: torch.Tensor, operand: Any) -> Any:
    """Python cannot wrap that number again, so it becomes a tensor of the dtype that it implies."""
    if not isinstance(operand, int | float | complex):
        return operand
    return exact_tensor(operand).to(torch.result_type(tensor, operand))


def _is_conversion(tensor: Any, options: dict[str, Any]) -> bool:
    stays = "device" not in options or options["device"].type == "xla"
    return stays and getattr(tensor, "is_xla", False)


@patch(
    "torch:ops.aten._to_copy.default",
    _NOW,
    f"{_READS}. `xla:LOCAL_RANK` means this process's device",
    "self dtype",
    how=with_shortcut(xla_kernel, (TENSOR, ANY, ANY, NONE)),  # With no device.
)
def _to_copy(previous: Original, tensor: Any, **options: Any) -> Any:
    if (
        "dtype" in options
        and Failures.ever_stuck
        and _is_conversion(tensor, options)
        and current_rank().failures.must_convert_on_host(tensor)
    ):
        return xla.upload(_download(tensor).to(options["dtype"]))  # So that it can be saved.
    if "device" not in options and isinstance(tensor, torch.Tensor):
        return previous(tensor, **options)
    tensor, device = _as_tensor(tensor), on_own_device(options).get("device")
    dtype = options.get("dtype") or tensor.dtype
    if device and device.type == "cpu":
        layout = options.get("memory_format") or torch.preserve_format
        return _download(tensor).to(dtype, memory_format=layout)
    if tensor.is_cpu:  # `previous` would hold the GIL for the whole upload.
        current_rank().steps.before_work()
        target = torch.empty(tensor.size(), dtype=dtype, device=device)
        _aten._copy_from.default(tensor, target)
        return target
    return previous(tensor, **options)


@patch(
    "torch:ops.aten.copy_.default",
    _NOW,
    _COPIES,
    "self src",
    how=with_shortcut(xla_kernel, (TENSOR, TENSOR)),
)
@patch("torch:ops.aten.copy.default", _NOW, _COPIES, "self src", how=xla_kernel)
def _copy(previous: Original, target: Any, source: Any, *args: Any) -> Any:
    if getattr(source, "is_xla", False) and target.is_xla and torch_2_8.CALLS_REPLACED_KERNELS:
        return previous(target, source, *args)
    _aten._copy_from.default(_as_tensor(source), target)
    return target


@patch("torch:ops.aten._copy_from.default", _NOW, _COPIES, "self dst", how=first_kernel)
def _copy_from(previous: Original, source: Any, target: torch.Tensor, *args: Any) -> Any:
    source = _as_tensor(source)
    if target.is_cpu and source.is_xla:
        return target.copy_(_download(source))
    if source.is_cpu and source.size() != target.size() and target.device.type == "xla":
        source = source.to(target.device, target.dtype)
    elif source.is_cpu and target.dtype in _FLOAT8 and not target.dim() and xla.holds(target):
        source = source.to(target.dtype).to(target.device, torch.float32)  # torch cannot hash it.
    try:
        return previous(source, target, *args)
    except (RuntimeError, ValueError) as error:
        raise current_rank().failures.explain(error) from None


# An operator with no XLA kernel copies its inputs with `_to_cpu`. `item()` and `bool()` do too.
@patch("torch:ops.aten._to_cpu.default", _NOW, _READS, "tensors", how=first_kernel)
@patch("torch_xla:_XLAC._xla_get_cpu_tensors", _NOW, _READS, how=rebind)
@opaque
def _download_all(original: Original, tensors: Any) -> Any:
    on_device = [x for x in tensors if getattr(x, "is_xla", False)]
    if not on_device:
        return original(tensors)
    tensors = [_beside(on_device[0], x) for x in tensors]
    # After a failed launch, only a read of one tensor can tell whether that one is lost.
    if not (_executor.has_dropped() or any(map(_loses_a_part, on_device))):
        try:
            return reads.checked(on_device, original, tensors)
        except (RuntimeError, ValueError) as error:
            if isinstance(error, torch.OutOfMemoryError | CollectiveError):
                raise
            if not _executor.has_dropped():
                raise current_rank().failures.explain(error) from None
    return [_download(x.detach()) if x is not None and x.is_xla else x for x in tensors]
