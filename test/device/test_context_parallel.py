"""`context_parallel` against unsharded attention on the CPU."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import torch_xla
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.experimental import _attention as cp
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from torch_xla_ext import fused
from torch_xla_ext.patching.installers import replaced

from harness import compiles, needs_dtensor, on_shared_ranks


@functools.cache
def mesh_of(**sizes):
    return init_device_mesh("xla", tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def attention(*args, **kwargs):
    return F.scaled_dot_product_attention(*args, **kwargs)


def check(mesh, attend=attention, *, heads=4, mask=None, region=contextlib.nullcontext, **options):
    """Compare the result and the three gradients."""
    torch.manual_seed(0)
    shapes = [(2, 4, 8, 3), (2, heads, 8, 3), (2, heads, 8, 5), (2, 4, 8, 5)]
    *whole, upstream = (torch.randn(shape) for shape in shapes)
    masks = [] if mask is None else [mask]
    buffers = [tensor.to("xla") for tensor in (*whole, upstream, *masks)]
    result = attention(*(x.requires_grad_() for x in whole), *masks, **options)
    expected = [result.detach(), *torch.autograd.grad(result, whole, upstream)]

    dims = [buffer.dim() - 2 for buffer in buffers]
    with cp.context_parallel(mesh, buffers=buffers, buffer_seq_dims=dims):
        parts = [buffer.clone().requires_grad_() for buffer in buffers[:3]]
        assert parts[0].shape[2] == 8 // mesh.size()
        with region():
            result = attend(*parts, *buffers[4:], **options)
            result.backward(buffers[3])
    got = cp.context_parallel_unshard(mesh, [result, *(part.grad for part in parts)], [2] * 4)
    torch.testing.assert_close([x.cpu() for x in got], expected)
    torch.testing.assert_close(buffers[3].cpu(), upstream)  # It is whole again.
    torch_xla.sync()


CASES = {
    "causal": {"is_causal": True},
    "full": {"scale": 0.3},
    "grouped": {"is_causal": True, "heads": 2, "enable_gqa": True},
    "masked": {"mask": (torch.arange(64).view(8, 8) % 3 == 0)},
    "fused": {"is_causal": True, "region": fused},
    "recomputed": {
        "is_causal": True,
        "attend": functools.partial(checkpoint, attention, use_reentrant=False),
    },
}


@pytest.mark.parametrize("case", CASES)
@on_shared_ranks(2)
def test_values_and_gradients(rank, world, case):
    check(mesh_of(cp=world), **CASES[case])


@on_shared_ranks(2)
def test_without_load_balancing(rank, world):
    with replaced(cp._cp_options, "enable_load_balance", False):
        check(mesh_of(cp=world), is_causal=True)


@on_shared_ranks(2)
def test_a_steady_step_compiles_nothing(rank, world):
    check(mesh_of(cp=world), is_causal=True)
    before = compiles()
    check(mesh_of(cp=world), is_causal=True)
    assert compiles() == before


@on_shared_ranks(2)
def test_torch_function_mode_reaches_a_name_imported_earlier(rank, world):
    with replaced(cp, "_dispatch_mode", cp._DispatchMode.TORCH_FUNCTION):
        check(mesh_of(cp=world), scaled_dot_product_attention, is_causal=True)


@on_shared_ranks(2)
def test_a_mask_for_the_local_keys_is_refused_and_attention_is_restored(rank, world):
    x = torch.ones(1, 1, 8, 2).to("xla")
    context = cp.context_parallel(mesh_of(cp=world), buffers=[x], buffer_seq_dims=[2])
    with pytest.raises(ValueError, match="a column for each of the 8 keys"), context:
        attention(x, x, x, torch.ones(4, 4).to("xla"))
    assert F.scaled_dot_product_attention is scaled_dot_product_attention


@on_shared_ranks(2)
def test_buffers_may_be_views_of_one_batch(rank, world):
    tokens = torch.arange(9).to("xla")
    inputs, labels = tokens[:-1], tokens[1:]
    options = {"buffers": [inputs, labels], "buffer_seq_dims": [0, 0]}
    with cp.context_parallel(mesh_of(cp=world), **options, no_restore_buffers={labels}):
        torch_xla.sync()
        assert inputs.tolist() == [[0, 1, 6, 7], [2, 3, 4, 5]][rank]
    torch_xla.sync()
    assert labels.tolist() == [[1, 2, 7, 8], [3, 4, 5, 6]][rank]
    assert (inputs.tolist(), tokens.tolist()) == (list(range(8)), list(range(9)))


@on_shared_ranks(4)
def test_grouped_causal_attention_on_four_ranks(rank, world):
    check(mesh_of(cp=world), **CASES["grouped"])


@needs_dtensor
@on_shared_ranks(4)
def test_beside_tensor_parallel(rank, world):
    mesh = mesh_of(cp=2, tp=2)

    def by_head(*tensors, **options):
        heads = [
            DTensor.from_local(x, mesh["tp"]).redistribute(placements=[Shard(1)]) for x in tensors
        ]
        return attention(*heads, **options).full_tensor()

    check(mesh["cp"], by_head, **CASES["grouped"])


@needs_dtensor
@pytest.mark.parametrize("reentrant", [False, True])
@on_shared_ranks(2)
def test_a_recomputation_gets_the_same_dtensor(rank, world, reentrant):
    mesh, values = mesh_of(cp=dist.get_world_size()), torch.arange(4.0)
    x = distribute_tensor(values.to("xla"), mesh, [Shard(0)]).requires_grad_()
    codes = distribute_tensor(values.to("xla"), mesh, [Shard(0)])
    codes.scale = 3.0
    result = checkpoint(
        lambda a, more: a.sin() * (more[0] * more[0].scale), x, [codes], use_reentrant=reentrant
    )
    result.sum().backward()
    torch.testing.assert_close(x.grad.full_tensor().cpu(), 3 * values * values.cos())
