"""Embeddings. A token out of range gives NaN, since an error would need a read."""

import math

import torch

from torch_xla_ext.device.layers.precision import wide
from torch_xla_ext.device.operators.kernels import correct, lowered

_SUM, _MEAN, _MAX = range(3)  # aten's modes.


@correct("embedding", "A token out of range gives NaN, where it gave the first or last row")
def _embedding(weight: torch.Tensor, tokens: torch.Tensor, *_: object) -> torch.Tensor:
    rows = lowered(torch.ops.aten.embedding.default, weight.dtype, weight, tokens)
    if not (weight.is_floating_point() or weight.is_complex()):
        return rows
    outside = (tokens < 0).logical_or(tokens > len(weight) - 1)
    return rows.masked_fill(torch.unsqueeze_copy(outside, tokens.dim()), math.nan)


@correct(
    "_embedding_bag_forward_only",
    "A bag's maximum was at least 0, and a token out of range gives NaN",
)
def _embedding_bag(
    weight: torch.Tensor,
    tokens: torch.Tensor,
    offsets: torch.Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    per_sample_weights: torch.Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int = -1,
) -> tuple[torch.Tensor, ...]:
    rows = wide(_embedding(weight, tokens))
    if per_sample_weights is not None:
        if mode != _SUM or per_sample_weights.shape != tokens.shape:
            raise RuntimeError(
                'embedding_bag takes per_sample_weights only with mode="sum", and one for each '
                f"of the {len(tokens)} tokens. Got {list(per_sample_weights.shape)}."
            )
        rows = rows * torch.unsqueeze_copy(wide(per_sample_weights), 1)
    # A token's bag follows from the offsets up to its place. One more bag takes the padding.
    count = len(offsets) - include_last_offset
    starts = torch.zeros(len(tokens) + 1, dtype=torch.int32, device=weight.device)
    starts = starts.index_add(0, offsets, torch.ones_like(offsets, dtype=torch.int32))
    bags = torch.slice_copy(starts, 0, 0, len(tokens)).cumsum(0, dtype=torch.int32).long() - 1
    if padding_idx >= 0:
        bags = bags.masked_fill(tokens == padding_idx, count)
    sizes = rows.new_zeros(count + 1, 1).index_add(0, bags, rows.new_ones(len(tokens), 1))
    result = rows.new_full((count + 1, rows.shape[1]), -math.inf if mode == _MAX else 0)
    if mode == _MAX:
        places = torch.expand_copy(torch.unsqueeze_copy(bags, 1), rows.shape)
        result = result.scatter_reduce(0, places, rows, "amax").masked_fill(sizes == 0, 0)
    else:
        result = result.index_add(0, bags, rows)
        result = result / sizes.clamp(min=1) if mode == _MEAN else result
    # The other three results serve only a backward pass.
    unused = (offsets.new_zeros(0) for _ in range(3))
    return torch.slice_copy(result, 0, 0, count).to(weight.dtype), *unused
