"""A short cut for an optimizer's arithmetic, which is most of an FSDP2 step's work on DTensors.

If all operands are sharded alike, the result is too, and there is nothing to propagate or record.
"""

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from torch_xla_ext._compat import autograd
from torch_xla_ext.integrations.dtensor import alike

_aten = torch.ops.aten
OPERATORS = {
    *(_aten.add.Tensor, _aten.add_.Tensor, _aten.mul.Tensor, _aten.mul_.Tensor),
    *(_aten.div.Tensor, _aten.div_.Tensor, _aten.lerp_.Scalar),
    *(_aten.addcmul_.default, _aten.addcdiv_.default),
}


def shards(args: tuple[Any, ...]) -> list[Any] | None:
    """The operands on this rank, or None if the call needs autograd, a mode or DTensor's rules."""
    first = args[0]
    if type(first) is not DTensor or torch.is_grad_enabled() or autograd.count_dispatch_modes():
        return None
    spec = first._spec
    found: list[Any] = []
    for operand in args:
        if type(operand) is DTensor and (operand._spec is spec or operand._spec == spec):
            found.append(operand._local_tensor)
        elif type(operand) is float or type(operand) is int:
            found.append(operand)
        else:
            return None
    # Then the result has the dtype and the strides of the operands.
    if not (first.is_floating_point() and first.is_contiguous()):
        return None
    if spec.mesh.get_coordinate() is None or any(each.is_partial() for each in spec.placements):
        return None
    alike.require_even(spec)
    return found


def joined(first: DTensor, local: torch.Tensor) -> DTensor:
    if local is not first._local_tensor:
        return DTensor(local, first._spec, requires_grad=False)
    torch.autograd.graph.increment_version(first)
    return first
