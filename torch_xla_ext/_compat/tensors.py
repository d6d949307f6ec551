"""The private names with which a Python tensor is given another C++ tensor."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

# Unlike `torch.utils.swap_tensors`, it leaves classes and attributes, and allows other references.
swap_contents = torch._C._swap_tensor_impl
without_torch_function = torch._C.DisableTorchFunctionSubclass


def leaf(data: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """A plain tensor that shares this data and has no history."""
    return torch.Tensor._make_subclass(torch.Tensor, data, requires_grad)


def revive(tensor: torch.Tensor) -> None:
    """For a tensor that comes from a weak reference, and that only C++ may have been holding."""
    tensor._fix_weakref()  # type: ignore[attr-defined]


def set_hooks(tensor: torch.Tensor, hooks: Any) -> None:
    """Replace all those of `register_hook`."""
    tensor._backward_hooks = hooks


def reattach_hooks(tensor: torch.Tensor) -> None:
    """The Python object lists its hooks, but new contents run them only once they are set."""
    tensor._backward_hooks = tensor._backward_hooks
    tensor._post_accumulate_grad_hooks = tensor._post_accumulate_grad_hooks


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    """Whether its class has a `__torch_dispatch__`."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def torch_swaps(parameter: torch.Tensor, data: torch.Tensor) -> bool:
    """Whether `Module._apply` keeps this parameter by itself on any device, as with a DTensor."""
    return is_traceable_wrapper_subclass(data) or isinstance(parameter, FakeTensor)


def float32_precisions() -> tuple[str, str]:
    """What torch's settings promise for matmuls and for convolutions, in its words for matmuls."""
    # From torch 2.9, whose older getters raise once both kinds of setter have been used.
    if get := getattr(torch._C, "_get_fp32_precision_getter", None):
        allows = [get("cuda", operator) == "tf32" for operator in ("matmul", "conv")]
        lowered = "medium" if get("mkldnn", "matmul") == "bf16" else "high"
    else:
        allows = [torch._C._get_cublas_allow_tf32(), torch._C._get_cudnn_allow_tf32()]
        lowered = torch.get_float32_matmul_precision()
    return lowered if allows[0] else "highest", "high" if allows[1] else "highest"


def map_location() -> Any:
    """That of the `torch.load` which is reading a zip file on this thread."""
    return torch.serialization._serialization_tls.map_location


def generator_address(generator: Any) -> int:
    return generator._cdata
