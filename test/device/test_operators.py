"""Each corrected operator gives the CPU's values, for arguments that torch_xla gets wrong."""

import pytest
import torch
import torch_xla
import torch_xla.debug.metrics as met
from torch import bfloat16, float16, inf, int8, int32, nan, tensor, uint8
from torch.utils._pytree import tree_map_only

from harness import compiles, on_shared_ranks

aten = torch.ops.aten
on_device = on_shared_ranks(1, backend=None)


def rand(*shape, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def in_turn(call):
    """Two programs that differ only in `dim`."""
    return lambda x, index: [call(x, dim, index, x + 1).cpu() for dim in (0, 1)]


def gradient(function):
    return lambda x: torch.autograd.grad(function(x.requires_grad_()).sum(), x)


def doubled_in(view):
    return lambda x: (view(x).mul_(2), x)[1]


TENTHS, MASK = tensor([0.1, 0.3]), tensor([True, False])
LARGE, SIGNED = tensor([2**24 + 1, 2**40 + 3, -7]), tensor([-5, 5, -1])
BYTES, BIG_HALVES = tensor([200, 200], dtype=uint8), tensor([300.0], dtype=float16)
MANY_HALVES = rand(70_000, dtype=float16)
WITH_NAN, MASKED_ROW = tensor([[1, nan, 3, nan, -inf]]), tensor([[-inf, -inf], [inf, inf]])
NEGATIVE_NAN = tensor([1, -nan, 3, -inf])
SINGULAR = torch.ones(2, 2)

# Each is a function and its arguments.
CASES = {
    **{
        f"{name} with a number": (lambda x, name=name: getattr(x, name)(0.1), TENTHS)
        for name in ("eq", "ne", "le", "gt")
    },
    **{
        f"{name} with a number": (lambda x, name=name: getattr(x, name)(0.7), tensor([0.7]))
        for name in ("lt", "ge")
    },
    **{
        f"{name} of two signs": (getattr(torch, name), BYTES, tensor([-1, -56], dtype=int8))
        for name in ("eq", "ne", "lt", "le", "gt", "ge", "maximum", "minimum")
    },
    **{
        f"{name} of {kind}": (lambda x, y, name=name: getattr(torch, name)(x, y).float(), x, y)
        for name in ("add", "sub", "rsub", "fmod")
        for kind, x, y in [
            ("bytes of two signs", tensor([-100, -7], dtype=int8), BYTES),
            ("bytes and a wider scalar tensor", BYTES, tensor(100)),
        ]
    },
    "add to a number": (lambda x: torch.add(100, x, alpha=2).float(), BYTES),
    "subtract a scaled number": (lambda x: x.sub(0.3, alpha=2), SIGNED),
    **{
        f"{name} of two widths": (getattr(torch, name), SIGNED.int(), LARGE)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "remainder")
    },
    **{
        f"{name} with a scalar tensor": (getattr(torch, name), SIGNED.int(), tensor(2))
        for name in ("bitwise_left_shift", "bitwise_right_shift", "clamp_min", "clamp_max", "clamp")
    },
    "asin of a mask": (torch.asin, MASK),
    "atan2 of two dtypes": (torch.atan2, TENTHS.bfloat16(), tensor([1, 3])),
    "xlogy of two dtypes": (torch.xlogy, TENTHS.bfloat16(), tensor([1, 3])),
    "where of two dtypes": (torch.where, MASK, tensor([1, 2]), TENTHS),
    "addcmul beyond float16": (lambda x: x.addcmul(x, x, value=1e-3), BIG_HALVES),
    "addcdiv beyond float16": (lambda x: x.addcdiv(x, 1 / x, value=1e-3), BIG_HALVES),
    "clamp keeps inf": (lambda x: [x.clamp(min=0), x.clamp(max=0)], tensor([inf, -inf, nan])),
    "clamp_min to a fraction": (lambda x: x.clamp_min(0.5), SIGNED),
    "clamp_max to a fraction": (lambda x: x.clamp_max(0.5), SIGNED),
    "relu keeps NaN": (torch.relu, WITH_NAN),
    "bytes over 256": (lambda x: x / 256, BYTES),
    "float16 over a loss scale": (lambda x: x / 2.0**16, BIG_HALVES),
    "complex over a scalar": (lambda x: aten.div.Scalar(x, 2), tensor([1 + 1j])),
    "floor division": (lambda x: [x // 3, x // -3, 2**50 // x], LARGE),
    "floor division in place": (lambda x: x.floor_divide_(3), LARGE),
    "truncating division": (lambda x: x.div(3, rounding_mode="trunc"), LARGE),
    "floor division of floats": (torch.floor_divide, tensor([1.0, -1, 1]), tensor([0.1, inf, 0])),
    "remainder of a fraction": (lambda x: x % 1.5, SIGNED),
    "right shift": (lambda x: x >> 1, SIGNED),
    "right shift in place": (lambda x: x.__irshift__(1), SIGNED),
    "right shift by a tensor": (lambda x, y: x >> y, SIGNED, tensor([1, 1, 63])),
    "left shift by a tensor": (lambda x, y: x << y, SIGNED, tensor([64, 1, 2])),
    "integer powers": (torch.pow, tensor([-1, -1, 0, 2, 3]), tensor([-1, -2, 64, -1, 39])),
    **{
        f"powers that wrap around in {dtype}": (
            torch.pow,
            tensor([[-3], [-1], [0], [2], [3], [6]]).to(dtype),
            tensor([0, 63, 64, 101, torch.iinfo(dtype).max // 5, torch.iinfo(dtype).max]).to(dtype),
        )
        for dtype in (uint8, int8, torch.int16, int32, torch.int64)
    },
    "a number's power wraps around": (lambda x: 3**x, BYTES),
    "a power by a number wraps around": (lambda x: [x**200, x**2, x.pow_(64)], SIGNED),
    "powers of minus one": (lambda x: (-1) ** x, SIGNED),
    "log2 of powers of two": (lambda x: x.log2().floor(), 2.0 ** torch.arange(-30, 30)),
    "logit with eps": (lambda x: x.logit(0.1), tensor([0, 1, -1, 2, 0.5, nan])),
    "nan_to_num of bfloat16": (torch.nan_to_num, WITH_NAN.bfloat16()),
    "abs of complex numbers": (torch.abs, tensor([1 + 1j])),
    "isneginf of a mask": (torch.isneginf, MASK),
    "cumsum of a mask": (lambda x: x.cumsum(0), tensor([True, True, False])),
    "cumsum of bytes": (lambda x: x.cumsum(0), BYTES),
    "cumprod of bfloat16": (lambda x: x.cumprod(0), torch.full((99,), 1.01, dtype=bfloat16)),
    "sum of no dims": (lambda x: x.sum(()), rand(2, 3)),
    "mean of no dims": (lambda x: x.mean(()), rand(2, 3)),
    **{
        f"{name} of many halves": (getattr(torch, name), MANY_HALVES)
        for name in ("mean", "var", "std", "var_mean", "std_mean")
    },
    "norm of large halves": (torch.linalg.vector_norm, BIG_HALVES),
    "norm with p=inf": (lambda x: [aten.norm(x, inf), aten.norm(x, -inf, [0])], rand(2, 3)),
    "logsumexp of infinities": (lambda x: x.logsumexp(1), MASKED_ROW),
    "count_nonzero of a mask": (torch.count_nonzero, tensor([True, True])),
    "count_nonzero along a dim": (lambda x: x.count_nonzero((0,)), rand(2, 3)),
    "trace of bytes": (torch.trace, BYTES.diag()),
    "amax of all": (torch.amax, rand(2, 3)),
    "amin of all": (torch.amin, torch.arange(3)),
    "amax of infinities": (lambda x: [x.amax(1), x.amin(1, True)], MASKED_ROW),
    "max of infinities": (lambda x: [x[0].max(), x[1].min()], MASKED_ROW),
    "max along infinities": (lambda x: [*x.max(1), *x.min(1, True)], MASKED_ROW),
    "max with NaN": (lambda x: [x.max(), *x.max(1), *x.min(1)], WITH_NAN),
    "argmax with NaN": (lambda x: [x.argmax(), x.argmin(1, True)], WITH_NAN),
    "cummax of equals": (lambda x: x.cummax(0), tensor([1, 1, 0, 2, 2])),
    "cummax with NaN": (lambda x: x.cummax(1), WITH_NAN),
    "sort with NaN": (torch.sort, NEGATIVE_NAN),
    "topk with NaN": (lambda x: x.topk(2), NEGATIVE_NAN),
    "kthvalue with NaN": (lambda x: x.kthvalue(2), NEGATIVE_NAN),
    "stable sort of zeros": (lambda x: x.sort(stable=True), tensor([0.0, -0.0, -nan, 0.0])),
    "index_add along each dim": (in_turn(torch.index_add), rand(3, 3), tensor([2, 0, 1])),
    "index_copy along each dim": (in_turn(torch.index_copy), rand(3, 3), tensor([2, 0, 1])),
    "index_fill from the end": (lambda x, i: x.index_fill_(0, i, 7), rand(3), tensor([-1])),
    "diagonal of a cube": (lambda x: x.diagonal(1, 0, 1), rand(3, 3, 3)),
    "write to a cube's diagonal": (doubled_in(lambda x: x.diagonal(1, 0, 1)), rand(3, 3, 3)),
    "strides with gaps": (lambda x: x.as_strided((2, 4), (5, 1)), rand(4, 4)),
    "copy by strides": (lambda x: torch.as_strided_copy(x, (4,), (1,)), rand(4, 4)),
    "strides of a slice": (lambda x: x[1:].as_strided((2, 2), (1, 2)), rand(4, 4)),
    "write by strides": (doubled_in(lambda x: x.as_strided((3, 4), (6, 1), 2)), rand(4, 6)),
    "write by rising strides": (doubled_in(lambda x: x.as_strided((2, 2), (1, 2), 1)), rand(6)),
    "roll of nothing": (lambda x: x.roll(1), rand(0)),
    "chunk_cat": (lambda x: torch._chunk_cat([x, x], 0, 2), rand(3, 2)),
    "svd of a batch": (lambda x: torch.linalg.svd(x).Vh.abs(), rand(2, 3, 3)),
    "gradient of singular values": (gradient(torch.linalg.svdvals), rand(2, 5, 2)),
    "inverse of a singular matrix": (lambda x: torch.linalg.inv_ex(x).info, SINGULAR),
    "slogdet of a singular matrix": (torch.linalg.slogdet, SINGULAR),
    "matrix_rank into out": (
        lambda x, out: (torch.linalg.matrix_rank(x, out=out), out),
        *(torch.eye(3), tensor(0)),
    ),
    "baddbmm with beta=0": (lambda x: (x * nan).baddbmm(x, x, beta=0), rand(1, 2, 2)),
    "linspace of integers": (
        lambda x: torch.linspace(0, 10, 4, dtype=int32, device=x.device) * x,
        TENTHS[0],
    ),
    "arange in tenths": (lambda x: torch.arange(0, 1, 0.1, device=x.device), TENTHS),
}


def on(device, function, *arguments):
    results = function(*[x.clone().to(device) for x in arguments])
    return tree_map_only(torch.Tensor, lambda x: x.detach().cpu(), results)


@pytest.mark.parametrize("name", CASES)
@on_device
def test_an_operator_gives_the_cpus_values(rank, world, name):
    torch.testing.assert_close(on("xla", *CASES[name]), on("cpu", *CASES[name]), equal_nan=True)


@pytest.mark.parametrize(
    "shapes", [[(8, 4), (3, 4, 4)], [(3, 4, 4), (4, 8)], [(4, 8), (8, 4)], [(3, 4, 8), (3, 8, 4)]]
)
@on_device
def test_a_grouped_product_equals_a_loop_over_its_groups(rank, world, shapes):
    dims, ends = tuple(map(len, shapes)), [3, 3, 8]

    def loop(a, b):
        cuts = list(enumerate(map(slice, [0, *ends], ends)))
        if dims == (2, 2):
            return torch.stack([a[:, cut] @ b[cut] for _, cut in cuts])
        if dims == (2, 3):
            return torch.cat([a[cut] @ b[group] for group, cut in cuts])
        return a @ b if b.dim() == 3 else torch.cat([a[g] @ b[:, cut] for g, cut in cuts], 1)

    def grouped(a, b):
        return torch._grouped_mm(a, b, tensor(ends, dtype=int32).to("xla") if 2 in dims else None)

    def with_gradients(product):
        def run(*operands):
            result = product(*[x.requires_grad_() for x in operands])
            return result, *torch.autograd.grad(result.square().sum(), operands)

        return run

    a, b = (rand(*shape) for shape in shapes)
    expected = on("cpu", with_gradients(loop), a.clone(), b.clone())
    torch.testing.assert_close(on("xla", with_gradients(grouped), a, b), expected)


@pytest.mark.parametrize("bounds", [(4, 0, 3), (3, -2, 7), (5, 0, 0)])
@on_device
def test_a_histogram_of_integers_equals_that_of_floats(rank, world, bounds):
    x = tensor([[0, 3, 3, 4], [-1, 1, 7, -3]], dtype=int32)
    for values in (x, x.float()):
        expected = x.float().histc(*bounds).to(values.dtype)
        torch.testing.assert_close(values.to("xla").histc(*bounds).cpu(), expected)


INDEXING = {
    "gather": lambda x, i: x.gather(0, i),
    "index_select": lambda x, i: x.index_select(0, i),
    "take": lambda x, i: x.take(i),
    "index": lambda x, i: x[None][:, i],
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "put": lambda x, i: x.put(i, x[:2]),
    "scatter": lambda x, i: x.scatter(0, i, x),
    "scatter a number": lambda x, i: x.scatter(0, i, 2.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i, x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i, x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy_(0, i, x[:2].clone()),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
}


@pytest.mark.parametrize("name", INDEXING)
@on_device
def test_an_index_out_of_range_gives_nan_with_no_read(rank, world, name):
    inside = INDEXING[name], rand(3), tensor([2, 0])
    torch.testing.assert_close(on("xla", *inside), on("cpu", *inside))
    for outside in (3, -4):
        x, index = rand(3).to("xla"), tensor([0, outside]).to("xla")
        met.clear_all()
        result = INDEXING[name](x, index)
        assert met.metric_data("TransferFromDeviceTime") is None
        assert result.cpu().isnan().any()


@on_device
def test_an_index_on_the_cpu_raises_if_it_is_out_of_range(rank, world):
    with pytest.raises(IndexError, match="out of bounds for a dimension with size 3"):
        torch.arange(3).to("xla")[tensor([3])]


@on_device
def test_the_inverse_of_a_singular_matrix_raises(rank, world):
    with pytest.raises(torch.linalg.LinAlgError, match="singular"):
        torch.linalg.inv(SINGULAR.to("xla"))


def busy_step(x, index, step):
    picked = x[index].clamp(max=step / 7 + 2) / (step + 11)
    ranks = (picked > step / 1000 + 0.03).cumsum(1) + index[:, None] // (step + 11)
    return [picked.amax(), *picked.max(1), picked.var(), ranks, x.index_add(0, index, picked)]


@on_device
def test_corrections_add_no_compile_and_no_read_to_a_steady_step(rank, world):
    for step in range(4):
        arguments = rand(4, 3) + step, tensor([step, 1])
        met.clear_all()
        results = busy_step(*[x.to("xla") for x in arguments], step)
        torch_xla.sync()
        assert step == 0 or compiles() == 0
        assert met.metric_data("TransferFromDeviceTime") is None
        torch.testing.assert_close([x.cpu() for x in results], busy_step(*arguments, step))


@on_device
def test_compiled_functions_get_the_corrections_for_each_new_input(rank, world):
    def function(x, index):
        steps = torch.arange(0, 1, 0.1, device=x.device)
        return *busy_step(x, index, 1), torch.linalg.svdvals(x * 2) + 1, steps * x[0, 0]

    compiled = torch.compile(function, backend="openxla")
    for step in range(2):
        arguments = rand(4, 3) + step, tensor([step, 3])
        torch.testing.assert_close(on("xla", compiled, *arguments), function(*arguments))


@pytest.mark.parametrize("mode", ["autocast", "inference_mode"])
@on_device
def test_corrections_hold_in_each_mode(rank, world, mode):
    arguments = rand(4, 3), tensor([0, 3])
    with torch.autocast("xla", bfloat16) if mode == "autocast" else torch.inference_mode():
        results = on("xla", lambda *given: busy_step(*given, 1), *arguments)
    torch.testing.assert_close(results, busy_step(*arguments, 1))
