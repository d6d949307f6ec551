"""Linear algebra."""

from typing import Any

import torch
from torch import Tensor

from torch_xla_ext.device.operators.kernels import (
    correct,
    correct_with_gradient,
    lowered,
    run_on_cpu,
)

aten = torch.ops.aten

run_on_cpu("_linalg_svd", "Runs on the CPU, since torch_xla mixes up the matrices of a batch")
run_on_cpu(
    "linalg_inv_ex _linalg_slogdet",
    "Runs on the CPU, since torch_xla does not notice that a matrix is singular",
)
run_on_cpu("_pdist_forward", "Runs on the CPU, since torch_xla has the wrong norm for some `p`")


@correct("baddbmm", "Ignores the first operand if `beta` is 0, even where that is NaN")
def _add_products(x: Tensor, left: Tensor, right: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Any:
    x = torch.zeros_like(x) if beta == 0 else x
    return lowered(aten.baddbmm.default, x.dtype, x, left, right, beta=beta, alpha=alpha)


def _rank_into(x: Tensor, *args: Any, out: Tensor, **options: Any) -> Tensor:
    rank = torch.linalg.matrix_rank(x, *args, **options)
    return out.resize_(rank.shape).copy_(rank)


for _name in ("out", "out_tol_tensor", "atol_rtol_float_out", "atol_rtol_tensor_out"):
    correct_with_gradient(f"linalg_matrix_rank.{_name}", "Writes its result to `out`", "")(
        _rank_into
    )


def _grouped_product(
    left: Tensor, right: Tensor, offs: Tensor | None = None, bias: Any = None, out_dtype: Any = None
) -> Tensor:
    """The groups' sizes are not known while tracing, so each group takes all rows, under a mask."""
    if bias is not None or out_dtype not in (None, left.dtype):
        raise RuntimeError("_grouped_mm takes no bias, and no out_dtype but that of its operands")
    if (offs is None) != (left.dim() == right.dim() == 3):
        raise RuntimeError("_grouped_mm expects offs if, and only if, an operand is a matrix")
    if offs is None:
        return left @ right
    if left.dim() == 3:
        return _grouped_product(right.mT, left.mT, offs).mT
    places = torch.arange(len(left) if right.dim() == 3 else len(right), device=left.device)
    groups = (places >= offs[:, None]).sum(0)
    is_member = (groups == torch.arange(len(offs), device=left.device)[:, None])[..., None]
    if right.dim() == 2:  # The groups divide the dimension that is summed over.
        return torch.where(is_member.mT, left, 0) @ torch.where(is_member, right, 0)
    return torch.where(is_member, torch.where(is_member, left, 0) @ right, 0).sum(0)


correct_with_gradient(
    "_grouped_mm", "Runs on the device, as a mixture of experts needs", "self mat2 offs"
)(_grouped_product)
