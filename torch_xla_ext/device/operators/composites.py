"""Operators that torch defines by others, and for which it therefore has no gradient of its own.

torch_xla gives some of them a kernel, which hides that definition from autograd.
"""

import torch

from torch_xla_ext.device.operators.kernels import correct_with_gradient

for _name in [
    "cross",
    "diag",
    "inverse",
    "kl_div",
    "logdet",
    "qr",
    "selu",
    "selu_",
    "std",
    "std.dim",
    "svd",
]:
    _packet, _, _overload = _name.partition(".")
    _operator = getattr(getattr(torch.ops.aten, _packet), _overload or "default")
    correct_with_gradient(_name, "It had no gradient under `torch.compile`", "self")(
        _operator.decompose
    )
