"""Operators that need one dtype, under autocast on XLA, against the CPU in that dtype."""

import pytest
import torch
import torch.nn.functional as F

from harness import on_shared_ranks

HALF, FULL = torch.bfloat16, torch.float32
INDEX = torch.tensor([2, 0])
QKV = [(1, 2, 3, 4)] * 3

# The function, the shapes of its inputs, and the dtype in which a GPU runs it.
OPERATORS = {
    "attention": (F.scaled_dot_product_attention, QKV, HALF),
    "masked_attention": (F.scaled_dot_product_attention, [*QKV, (3, 3)], HALF),
    "causal_attention": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, scale=0.1), QKV, HALF
    ),
    "mv": (torch.mv, [(2, 3), (3,)], HALF),
    "addmv": (torch.addmv, [(2,), (2, 3), (3,)], HALF),
    "multi_dot": (lambda *all: torch.linalg.multi_dot(all), [(2, 2)] * 3, HALF),
    "vecdot": (torch.linalg.vecdot, [(3,)] * 2, HALF),
    "bilinear": (F.bilinear, [(2, 2), (2, 2), (3, 2, 2)], FULL),
    "cross": (lambda a, b: torch.cross(a, b, 0), [(3,)] * 2, FULL),
    "dot": (torch.dot, [(3,)] * 2, FULL),
    "index_put": (lambda a, b: a.index_put((INDEX.to(a.device),), b), [(3,), (2,)], FULL),
    "scatter_add": (lambda a, b: a.scatter_add(0, INDEX.to(a.device), b), [(3,), (2,)], FULL),
    "tensordot": (torch.tensordot, [(2, 2)] * 2, FULL),
}  # fmt: skip


@pytest.mark.parametrize("name", OPERATORS)
@on_shared_ranks(1)
def test_mixed_dtypes_give_the_values_and_gradients_of_a_gpus_dtype(rank, world, name):
    function, shapes, dtype = OPERATORS[name]
    torch.manual_seed(0)
    given = [torch.randn(shape).to(HALF if i == 1 else FULL) for i, shape in enumerate(shapes)]
    on_xla = [x.to("xla").requires_grad_() for x in given]
    with torch.autocast("xla", dtype=HALF):
        actual = function(*on_xla)
        assert torch.is_autocast_enabled("xla")
    expected = function(*(x.requires_grad_().to(dtype) for x in given))
    for result in (actual, expected):
        result.float().square().sum().backward()
    torch.testing.assert_close(
        [actual, *(x.grad for x in on_xla)],
        [expected, *(x.grad for x in given)],
        rtol=0.03,
        atol=0.03,
        check_device=False,
    )


@on_shared_ranks(1)
def test_float64_and_code_outside_autocast_keep_their_dtypes(rank, world):
    x = torch.ones(1, 1, 2, 2).to("xla")
    assert F.scaled_dot_product_attention(x, x, x).dtype == FULL
    with torch.autocast("xla", dtype=HALF):
        assert F.scaled_dot_product_attention(*[x.double()] * 3).dtype == torch.float64
        assert F.scaled_dot_product_attention(*[x.cpu()] * 3).dtype == FULL
