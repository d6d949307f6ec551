"""Operators that torch defines by others, and for which it therefore has no gradient of its own.

torch_xla gives some of them a kernel, which hides that definition from autograd.
"""

from torch_xla_ext.device.operators.kernels import aten_overload, correct_with_gradient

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
    correct_with_gradient(_name, "It had no gradient under `torch.compile`", "self")(
        aten_overload(_name).decompose
    )
