"""What a TPU would be asked for: the precision of each float32 matmul and convolution."""

import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
import torch_xla.backends

from harness import compiles, on_ranks

pytestmark = pytest.mark.quick


@pytest.fixture(autouse=True)
def settable_flags():
    """Importing PyTorch's test library, as another module may have done, freezes them."""
    with torch.backends.__allow_nonbracketed_mutation():
        yield


def products():
    x = torch.ones(2, 2, 2).to("xla").requires_grad_()
    results = [
        *(x @ x, x[0] @ x[1], x[0].mv(x[0, 0]), x[0, 0].dot(x[0, 1]), x.baddbmm(x, x)),
        *(F.linear(x, x[0], x[0, 0]), torch.einsum("abc,acd->abd", x, x)),
        *(F.conv1d(x, x), F.conv_transpose2d(x[None], x[None].expand(2, 2, 2, 2))),
        F.scaled_dot_product_attention(x, x, x),
    ]
    return [*results, *torch.autograd.grad([each.sum() for each in results], x)]


def precisions(tensors=None):
    """The least of the matmuls and of the convolutions in the program that the device is given."""
    from jaxlib import _jax

    from torch_xla_ext.multicpu import runtime

    tensors = tensors or products()
    with mock.patch.object(runtime, "compile_program", wraps=runtime.compile_program) as spy:
        torch_xla._XLAC._xla_warm_up_cache(tensors, [])
    text = _jax.XlaComputation(spy.call_args.args[1]).as_hlo_text()
    found = []
    for opcode in ("dot", "convolution"):
        lines = re.findall(rf" {opcode}\(.*", text)
        assert len(lines) > 4
        names = {(re.findall(r"operand_precision=\{(\w+)", x) or ["default"])[0] for x in lines}
        found.append(min(names, key=["default", "high", "highest"].index))
    return found


def allow_tf32():
    torch.backends.cuda.matmul.allow_tf32 = True


@on_ranks(1, backend=None)
def test_a_job_has_full_precision_and_other_programs_keep_torch_xlas(rank, world):
    assert precisions() == ["default", "default"]
    dist.init_process_group("xlax")
    assert precisions() == ["highest", "high"]


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("allow", "matmuls"),
    [
        (allow_tf32, "high"),
        (lambda: torch.set_float32_matmul_precision("high"), "high"),
        (lambda: torch.set_float32_matmul_precision("medium"), "default"),
    ],
)
@on_ranks(1, backend=None)
def test_torchs_flags_lower_it(rank, world, allow, matmuls, when):
    if when == "before":
        allow()
    dist.init_process_group("xlax")
    if when == "after":
        allow()
    assert precisions() == [matmuls, "high"]
    torch.backends.cudnn.allow_tf32 = False
    assert precisions() == [matmuls, "highest"]


@on_ranks(1)
def test_a_block_with_full_precision_keeps_it_and_a_loop_settles(rank, world):
    allow_tf32()
    counts = []
    for _ in range(4):
        with torch.backends.cudnn.flags(allow_tf32=False):
            traced = products()
        assert counts or precisions(traced)[1] == "highest"
        torch_xla.sync()
        counts.append(compiles())
    assert counts[1] == counts[-1] and precisions() == ["high", "high"]


@pytest.mark.parametrize("when", ["before", "after"])
@on_ranks(1, backend=None)
def test_torch_xlas_own_setting_wins(rank, world, when):
    if when == "after":
        dist.init_process_group("xlax")
    torch_xla.backends.set_mat_mul_precision("default")
    if when == "before":
        dist.init_process_group("xlax")
    torch.set_float32_matmul_precision("highest")
    assert precisions() == ["default", "default"]
