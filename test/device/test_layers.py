"""The corrections to the operators behind `torch.nn`, against the CPU."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.debug.metrics as met
from torch import nn

from harness import compiles, executions, on_shared_ranks, same
from layer_helpers import run_compiled
from opinfo_helpers import HALVES, QUICK_COMPILES, outcome, tensors

alone = on_shared_ranks(1, backend=None, env={"XLA_FLAGS": QUICK_COMPILES})
partial = functools.partial
aten = torch.ops.aten


def noise(*shape, dtype=torch.float32, mean=0, deviation=1, seed=0):
    drawn = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    return (mean + deviation * drawn).to(dtype).requires_grad_()


def on_device(function, *args, **kwargs):
    """The outcome on XLA, which must come about with no launch and no work on the CPU."""
    torch.ones(1).to("xla")  # Autograd counts the devices at its first backward pass.
    before = executions()
    met.clear_counters()
    got = outcome(function, (args, kwargs), "xla")
    assert (executions(), met.executed_fallback_ops()) == (before, [])
    torch_xla.sync()
    return {part: [each.cpu() for each in values] for part, values in got.items()}


def agrees(function, *args, tolerance=1e-5, run=on_device, **kwargs):
    """Results, inputs afterwards and gradients. Half precision is the float32 value, rounded."""
    got = run(function, *args, **kwargs)
    expected = outcome(function, (args, kwargs), "cpu", widen=True)
    for part, references in expected.items():
        for actual, reference in zip(got[part], references, strict=True):
            rtol = 2 * torch.finfo(actual.dtype).eps if actual.dtype in HALVES else tolerance
            atol = rtol * reference.double().abs().nan_to_num(0, 0).mean().item() / 4
            atol = atol if actual.dtype in HALVES else tolerance
            actual = actual.cpu().to(reference.dtype)
            torch.testing.assert_close(actual, reference, rtol=rtol, atol=atol, equal_nan=True)
    return got


def anywhere(function, *args, **kwargs):
    torch.ones(1).to("xla")
    return outcome(function, (args, kwargs), "xla")


def batch_norm(x, weight, bias, training=True):
    mean, variance = torch.zeros_like(weight).detach(), torch.ones_like(weight).detach()
    return F.batch_norm(x, mean, variance, weight, bias, training, 0.3), mean, variance


NORMS = {
    "batch": batch_norm,
    "batch in evaluation": partial(batch_norm, training=False),
    "batch without statistics": lambda x, *rest: F.batch_norm(x, None, None, *rest, True),
    "instance": lambda x, *rest: F.instance_norm(x, None, None, *rest),
    "layer": lambda x, *rest: F.layer_norm(x, [6], *rest),
    "group": lambda x, *rest: F.group_norm(x, 2, *rest),
}


@pytest.mark.parametrize("name", NORMS)
@alone
def test_norms_of_values_far_from_zero(rank, world, name):
    x, weight, bias = noise(3, 6, 6, mean=1000), noise(6, seed=1), noise(6, seed=2)
    agrees(NORMS[name], x, weight, bias, tolerance=3e-3)


@pytest.mark.parametrize("name", [name for name in NORMS if name != "instance"])
@pytest.mark.parametrize(
    "dtypes", [(torch.bfloat16,) * 2, (torch.float16,) * 2, (torch.bfloat16, torch.float32)]
)
@alone
def test_norms_in_half_precision(rank, world, name, dtypes):
    x = noise(40, 6, 6, dtype=dtypes[0], mean=60, deviation=2)
    weight, bias = (noise(6, dtype=dtypes[1], seed=seed) for seed in (1, 2))
    got = agrees(NORMS[name], x, weight, bias, tolerance=2e-3)
    assert [each.dtype for each in (got["result"][0], *got["gradient"][:2])] == [x.dtype, *dtypes]


@pytest.mark.parametrize("name", ["batch", "layer", "group", "max_pool"])
@alone
def test_second_derivatives(rank, world, name):
    def pool(x, weight, bias):
        return F.max_pool2d(x * weight + bias, 2)

    def penalty(x, weight, bias):
        result = tensors(NORMS.get(name, pool)(x, weight, bias))[0]
        return torch.autograd.grad(result.sin().sum(), x, create_graph=True)[0].square()

    arguments = noise(3, 6, 6, mean=30), noise(6, seed=1), noise(6, seed=2)
    agrees(penalty, *arguments, tolerance=5e-3, run=anywhere)


@pytest.mark.parametrize("how", ["plain", "compiled", "inference"])
@alone
def test_batch_norm_tracks_the_unbiased_variance(rank, world, how):
    twin = nn.BatchNorm1d(3)
    layer = copy.deepcopy(twin).to("xla")
    state = layer.state_dict()  # Its tensors are aliases of the buffers.
    call = torch.compile(layer, backend="openxla") if how == "compiled" else layer
    for step in range(4):
        if step == 3:
            before = compiles()
        x = noise(2, 3, seed=step).detach()
        with torch.inference_mode(how == "inference"):
            twin(x), twin(2 * x)
            loss = (call(x.to("xla")) * call(2 * x.to("xla"))).sum()
        if loss.requires_grad:
            loss.backward()
        torch_xla.sync()
    assert compiles() == before
    for got in [layer.state_dict(), state][: 1 if how == "inference" else 2]:
        torch.testing.assert_close(got, twin.state_dict(), check_device=False)


@alone
def test_batch_norm_writes_to_views_and_to_out(rank, world):
    def into_views(x, flat):
        return F.batch_norm(x, flat[:3], flat[3:], training=True)

    def into_out(x, mean, variance):
        out = {name: x.new_empty(0) for name in ("out", "save_mean", "save_invstd")}
        return aten._native_batch_norm_legit(x, None, None, mean, variance, True, 0.1, 0.01, **out)

    agrees(into_views, noise(4, 3), torch.ones(6))
    agrees(into_out, noise(4, 3).detach(), torch.zeros(3), torch.ones(3))


@alone
def test_layer_norm_checks_its_shapes(rank, world):
    x = torch.ones(2, 3, device="xla")
    with pytest.raises(RuntimeError, match="normalized_shape"):
        F.layer_norm(x, [3], x[0, :1])
    with pytest.raises(RuntimeError, match="normalized_shape"):
        F.layer_norm(x, [2])


KINKS = torch.tensor([-7, -3, -1, -0.5, -1e-3, 0, 1e-3, 0.5, 1, 3, 6, 7], requires_grad=True)
ACTIVATIONS = {
    "elu": partial(F.elu, alpha=0.7),
    "selu": F.selu,
    "celu": partial(F.celu, alpha=2),
    "relu6": F.relu6,
    "hardtanh": F.hardtanh,
    "hardsigmoid": F.hardsigmoid,
    "hardswish": F.hardswish,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
@alone
def test_gradients_of_activations(rank, world, name):
    agrees(lambda x: [ACTIVATIONS[name](x + 0, inplace=each) for each in (False, True)], KINKS)


@alone
def test_a_setting_is_not_taken_from_an_earlier_program(rank, world):
    x = noise(1, 36, 2, 2).detach()
    for setting in (2, 3):
        agrees(F.celu, x, float(setting))
        agrees(F.avg_pool2d, x, 2, divisor_override=setting)
        agrees(F.pixel_shuffle, x, setting)


@alone
def test_activations_keep_nan(rank, world):
    x = torch.tensor([math.nan, -1, 2])
    agrees(F.threshold, x, 0.5, 9)
    agrees(F.softshrink, x)


SUMS = {
    **{
        name: (getattr(F, name), (64,), 5) for name in ["elu", "gelu", "silu", "mish", "logsigmoid"]
    },
    "gelu with tanh": (partial(F.gelu, approximate="tanh"), (256,), 50),
    "softplus": (F.softplus, (64,), 10),
    "mse_loss": (lambda x: F.mse_loss(x, torch.zeros_like(x)), (2048,), 10),
    "avg_pool2d": (lambda x: F.avg_pool2d(x.abs(), 20), (1, 20, 40), 1),
    "avg_pool3d": (lambda x: F.avg_pool3d(x.abs(), 7), (1, 7, 7, 14), 1),
    "adaptive_avg_pool2d": (lambda x: F.adaptive_avg_pool2d(x.abs(), 2), (1, 40, 40), 1),
    "adaptive_avg_pool3d": (lambda x: F.adaptive_avg_pool3d(x.abs(), 2), (1, 14, 14, 14), 1),
}


@pytest.mark.parametrize("name", SUMS)
@alone
def test_half_precision_is_computed_in_float32(rank, world, name):
    function, shape, deviation = SUMS[name]
    for dtype in HALVES:
        agrees(function, noise(*shape, dtype=dtype, deviation=deviation))


@pytest.mark.parametrize("name", ["_softmax", "_log_softmax"])
@alone
def test_softmax_in_half_precision(rank, world, name):
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward_data")
    x = noise(2, 70_000, dtype=torch.float16, deviation=0.01).detach()  # Its sum overflows float16.
    (result,) = on_device(forward, x, 1, False)["result"]
    torch.testing.assert_close(result, forward(x.float(), 1, False).half(), rtol=5e-3, atol=0)
    x = noise(2, 4096, dtype=torch.bfloat16).detach()
    agrees(backward, 1 + x.flip(1), forward(x, 1, False), 1, x.dtype)


@alone
def test_binary_cross_entropy_in_half_precision(rank, world):
    x = torch.tensor([0, 1e-3, 0.5] * 1000, dtype=torch.float16, requires_grad=True)
    agrees(F.binary_cross_entropy, x, torch.tensor([0, 0, 1] * 1000, dtype=x.dtype))
    agrees(F.binary_cross_entropy, x.detach(), torch.ones_like(x))


@alone
def test_a_convolutions_bias_in_half_precision(rank, world):
    ones = partial(torch.ones, dtype=torch.bfloat16)
    agrees(F.conv2d, ones(2, 1, 30, 30), ones(2, 1, 1, 1), ones(2, requires_grad=True))


@alone
def test_smooth_l1_loss_of_more_elements_than_float16_counts(rank, world):
    x = noise(70_000, dtype=torch.float16)
    agrees(lambda x: 1024 * F.smooth_l1_loss(x, torch.zeros_like(x)), x)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@alone
def test_cross_entropy(rank, world, reduction):
    loss = partial(F.cross_entropy, reduction=reduction)
    labels, weight = torch.tensor([[2, -100], [0, 1]]), torch.tensor([0.5, 2, 3])
    agrees(loss, noise(3), torch.tensor(1), weight)  # It crashed.
    agrees(loss, noise(2, 3, 2), labels, weight)
    agrees(loss, noise(4, 3), labels.flatten().clamp(min=1), ignore_index=1)
    agrees(loss, noise(2, 3), torch.tensor([-100, -100]))
    many = noise(3000, 3, dtype=torch.bfloat16, mean=-3)
    agrees(partial(F.nll_loss, reduction=reduction), many, torch.arange(3000) % 3)


@pytest.mark.parametrize("settings", [{}, {"label_smoothing": 0.1}, {"weight": torch.ones(3)}])
@alone
def test_a_label_out_of_range_gives_nan(rank, world, settings):
    for shape in [(4,), (4, 1)]:
        x, labels = noise(4, 3, *shape[1:]), torch.tensor([1, 3, -100, -1]).view(shape)
        each = on_device(F.cross_entropy, x, labels, reduction="none", **settings)
        assert each["result"][0].isnan().flatten().tolist() == [False, True, False, True]
    mean = on_device(F.cross_entropy, x, labels, **settings)
    assert mean["result"][0].isnan() and mean["gradient"][0][1].isnan().all()


@alone
def test_nll_loss_checks_its_arguments(rank, world):
    x, labels = torch.ones(2, 3, device="xla"), torch.tensor([0, 1]).to("xla")
    with pytest.raises(RuntimeError, match=r"labels of torch\.int64"):
        F.nll_loss(x, labels.float())
    with pytest.raises(RuntimeError, match="each of 3 classes"):
        F.nll_loss(x, labels, x[0, :1])


@alone
def test_a_token_out_of_range_gives_nan(rank, world):
    weight, tokens = noise(5, 2), torch.tensor([[4, 5], [-1, 0], [1, 2]])
    (rows,) = on_device(F.embedding, tokens, weight)["result"]
    same(rows, weight[tokens.clamp(0, 4)].where((tokens % 5 == tokens)[..., None], math.nan))
    for mode in ("sum", "mean", "max"):
        (bags,) = on_device(F.embedding_bag, tokens, weight.detach(), mode=mode)["result"]
        assert bags[:2].isnan().all()
    with pytest.raises((IndexError, RuntimeError)):  # With a gradient it runs on the CPU.
        anywhere(F.embedding_bag, tokens, weight)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@alone
def test_a_frozen_embedding_bag(rank, world, mode):
    weight, tokens = -1 - noise(9, 3).detach().abs(), torch.tensor([8, 2, 2, 5, 0, 6])
    bag = partial(F.embedding_bag, mode=mode)
    agrees(bag, tokens, weight, torch.tensor([0, 2, 2, 6]))
    agrees(bag, tokens, weight, torch.tensor([0, 1, 3, 6]), include_last_offset=True, padding_idx=2)
    agrees(bag, (torch.arange(1200, dtype=torch.int32) % 9).view(2, -1), weight.bfloat16())


RESIZINGS = [
    {"scale_factor": 1.7},
    {"scale_factor": (0.6, 1.1)},
    {"scale_factor": (2, 3)},
    {"size": (1, 13)},
]


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "corners"])
@alone
def test_resizing(rank, world, mode):
    settings = {"mode": "bilinear", "align_corners": True} if mode == "corners" else {"mode": mode}
    resize = partial(F.interpolate, **settings)
    agrees(lambda x: [resize(x, **each) for each in RESIZINGS], noise(2, 2, 5, 7))
    agrees(resize, noise(1, 1, 2, 400, dtype=torch.bfloat16), (3, 700))


@alone
def test_resizing_in_other_modes(rank, world):
    for mode, dims in [("linear", 1), ("bicubic", 2), ("trilinear", 3), ("nearest-exact", 2)]:
        x, scales = noise(1, 2, *[4] * dims), (1.1, 1.7, 0.6)[:dims]
        agrees(F.interpolate, x, scale_factor=scales, mode=mode, run=anywhere)


@pytest.mark.parametrize("dims", [2, 3])
@alone
def test_pooling(rank, world, dims):
    x = noise(1, 2, *[7] * dims)
    average, largest = (getattr(F, f"{name}_pool{dims}d") for name in ("avg", "max"))
    agrees(average, x, 3, 2, 1, True, False, 2, run=anywhere)
    agrees(average, (9 * x.detach()).long(), 2, ceil_mode=True, divisor_override=3)
    agrees(largest, x, 2, 2, dilation=2, run=anywhere)
    agrees(largest, x, 3, 2, 1)


@alone
def test_max_pool_computes_no_indices(rank, world):
    x = noise(1, 2, 7, 7).detach().to("xla").requires_grad_()
    result = F.max_pool2d(x, 3, 2)
    assert [each.dtype for each in result.grad_fn.saved_tensors] == [x.dtype]


@alone
def test_pixel_shuffle(rank, world):
    for shape in [(1, 9, 2, 2), (8, 3, 2), (2, 1, 4, 1, 2)]:
        agrees(F.pixel_shuffle, noise(*shape), 3 if 9 in shape else 2)


@alone
def test_pdist_counts_differences(rank, world):
    agrees(F.pdist, noise(4, 3).detach().round(), 0, run=anywhere)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@alone
def test_compiled_dropout(rank, world, dtype):
    drop = torch.compile(nn.Dropout(0.1), backend="openxla")
    masks = []
    for _ in range(2):
        x = torch.ones(100_000, dtype=dtype).to("xla").requires_grad_()
        result = drop(x)
        result.sum().backward()
        torch_xla.sync()
        same(result.cpu().unique(), [0, 1 / 0.9])
        same(x.grad, result)
        masks.append(result.cpu() == 0)
        assert masks[-1].float().mean() == pytest.approx(0.1, abs=0.004)
    assert not torch.equal(*masks)


@alone
def test_native_dropout_at_its_limits(rank, world):
    for p, train in [(0, True), (1, True), (1, None), (0.5, False)]:
        agrees(torch.native_dropout, noise(5), p, train)


@alone
def test_compiled_layers(rank, world):
    def layers(x, weight, bias, labels):
        x = F.interpolate(F.max_pool2d(F.elu(x), 2), scale_factor=1.7, mode="bilinear")
        x = F.group_norm(batch_norm(x + 100, weight, bias)[0], 2, weight, bias).mean([2, 3])
        return F.cross_entropy(F.layer_norm(x + 100, [6], weight, bias), labels)

    arguments = noise(3, 6, 6, 6), noise(6, seed=1), noise(6, seed=2), torch.tensor([5, -100, 0])
    agrees(partial(run_compiled, layers), *arguments, tolerance=1e-3, run=anywhere)


@alone
def test_gru_is_torchs_own(rank, world):
    twin = nn.GRU(2, 3, 1, True, False, 0.0, True)
    x = noise(2, 1, 2).detach()
    got = copy.deepcopy(twin).to("xla")(x.to("xla"))
    assert got[0].shape == (2, 1, 6)  # Both directions.
    torch.testing.assert_close(got, twin(x), check_device=False)


@pytest.mark.parametrize("order", [2, math.inf])
@alone
def test_clip_grad_norm_is_torchs_own(rank, world, order):
    def clip(*gradients):
        parameters = [nn.Parameter(torch.zeros_like(each)) for each in gradients]
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        return nn.utils.clip_grad_norm_(parameters, 1, order)

    agrees(clip, torch.tensor([3.0, 4]), torch.tensor([-12.0]))
    got = on_device(clip, torch.tensor([3.0, 4]), torch.tensor([math.nan]))
    assert all(each.isnan().all() for each in tensors(got))


@alone
def test_sigmoid_in_half_precision(rank, world):
    x = torch.tensor([-16, -11, 6], dtype=torch.float16)
    same(on_device(torch.sigmoid, x)["result"][0], x.sigmoid())


COMPILED = {
    "selu": F.selu,
    "selu_": lambda x: F.selu(x * 1, inplace=True),
    "kl_div": lambda x: F.kl_div(x, x.exp(), reduction="sum"),
    "std": lambda x: [aten.std(x), aten.std.dim(x, [0])],
    "cross": lambda x: torch.cross(x, x.t(), 0),
    "diag": torch.diag,
    "logdet": lambda x: torch.logdet(x @ x.t()),
    "inverse": torch.inverse,
    "qr": lambda x: torch.qr(x)[1].abs(),
    "svd": lambda x: torch.svd(x)[1],
    "max_pool2d": lambda x: F.max_pool2d(x[None], 2, return_indices=True),
}


@pytest.mark.parametrize("name", COMPILED)
@alone
def test_what_only_a_compiled_graph_got_wrong(rank, world, name):
    x = noise(3, 3)
    got = agrees(partial(run_compiled, COMPILED[name]), x, tolerance=1e-3, run=anywhere)
    assert [y.dtype for y in got["result"]] == [y.dtype for y in tensors(COMPILED[name](x))]


@alone
def test_max_pool_points_to_nan_and_into_a_window_of_minus_infinity(rank, world):
    x = torch.tensor([[[1, math.nan, -math.inf, -math.inf], [2, 3, -math.inf, -math.inf]]])
    agrees(F.max_pool2d, x, 2, return_indices=True)
    agrees(F.max_pool2d, x, 2, padding=1, return_indices=True)
