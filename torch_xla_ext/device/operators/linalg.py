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
