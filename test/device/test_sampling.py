"""Each random operator follows the seed, and has the distribution that it has on the CPU."""

import pytest
import torch
import torch.nn.functional as F
import torch_xla

from harness import on_shared_ranks, same

alone = on_shared_ranks(1, backend=None)
N = 20_000
BF16 = torch.bfloat16


def full(device, value, *shape, dtype=torch.float32):
    return torch.full(shape or (N,), value, dtype=dtype).to(device)


def weights(device, *rows, dtype=torch.float32):
    return torch.tensor([1.0, 0, 3, 6], dtype=dtype).repeat(*rows, 1).to(device)


def attended(device):
    x = full(device, 1.0, N // 8, 1, 8, 1)
    return (F.scaled_dot_product_attention(x, x, x, dropout_p=0.3) * 5.6).round()


# Each takes a device and, if `generator` is among the keywords, passes that on.
DRAWS = {
    "rand": lambda d, **g: torch.rand(N, device=d, **g),
    "rand_out": lambda d, **g: torch.rand(N, out=full(d, 0.0), **g),
    "randn": lambda d, **g: torch.randn(N, device=d, **g),
    "randn_complex": lambda d, **g: torch.randn(N, device=d, dtype=torch.complex64, **g).imag,
    "randint": lambda d, **g: torch.randint(-3, 9, (N,), device=d, **g),
    "randperm": lambda d, **g: torch.randperm(N, device=d, **g).diff(),
    "randperm_int32": lambda d, **g: torch.randperm(N, device=d, dtype=torch.int32, **g),
    "uniform_": lambda d, **g: full(d, 0.0).uniform_(-2, 5, **g),
    "uniform_of_view": lambda d, **g: full(d, 0.0, 2, N)[1].uniform_(**g),
    "normal_": lambda d, **g: full(d, 0.0).normal_(3, 2, **g),
    "normal_means": lambda d, **g: torch.normal(full(d, 2.0), 3.0, **g),
    "normal_stds": lambda d, **g: torch.normal(2.0, full(d, 3.0), **g),
    "normal_broadcast": lambda d, **g: torch.normal(full(d, 2.0, 1), full(d, 3.0), **g),
    "random_": lambda d, **g: full(d, 0, dtype=torch.int8).random_(**g),
    "random_bool": lambda d, **g: full(d, 0, dtype=torch.bool).random_(**g),
    "random_from": lambda d, **g: full(d, 0, dtype=torch.uint8).random_(200, None, **g),
    "random_to": lambda d, **g: full(d, 0.0).random_(7, **g),
    "bernoulli": lambda d, **g: torch.bernoulli(full(d, 0.3), **g),
    "bernoulli_bool": lambda d, **g: full(d, 0, dtype=torch.bool).bernoulli_(0.3, **g),
    "bernoulli_int": lambda d, **g: full(d, 0, dtype=torch.int64).bernoulli_(0.3, **g),
    "bernoulli_broadcast": lambda d, **g: full(d, 0.0).bernoulli_(full(d, 0.3, 1), **g),
    "exponential_": lambda d, **g: full(d, 0.0).exponential_(3, **g),
    "cauchy_": lambda d, **g: full(d, 0.0).cauchy_(1, 2, **g),
    "log_normal_": lambda d, **g: full(d, 0.0).log_normal_(0.5, 0.7, **g),
    "geometric_": lambda d, **g: full(d, 0, dtype=torch.int32).geometric_(0.2, **g),
    "multinomial_one": lambda d, **g: torch.multinomial(weights(d, N), 1, **g),
    "multinomial_many": lambda d, **g: torch.multinomial(weights(d), N, True, **g),
    "multinomial_distinct": lambda d, **g: torch.multinomial(weights(d, N), 2, **g)[:, 1],
    "multinomial_bf16": lambda d, **g: torch.multinomial(weights(d, N, dtype=BF16), 1, **g),
    "poisson": lambda d, **g: torch.poisson(full(d, 4.0), **g),
    "binomial": lambda d, **g: torch.binomial(full(d, 9.0), full(d, 0.3), **g),
    "gamma": lambda d, **g: torch._standard_gamma(full(d, 0.7), **g),
    "dirichlet": lambda d, **g: torch._sample_dirichlet(full(d, 2.0, N, 3), **g)[:, 0],
    "rrelu": lambda d, **g: torch.rrelu(full(d, -1.0), training=True, **g),
    "trunc_normal_": lambda d, **g: torch.nn.init.trunc_normal_(full(d, 0.0), **g),
}
LAYERS = {
    "rand_like": lambda d: torch.rand_like(full(d, 0.0)),
    "randn_like": lambda d: torch.randn_like(full(d, 0), dtype=torch.float16),
    "randint_like": lambda d: torch.randint_like(full(d, 0.0), 5),
    "dropout": lambda d: F.dropout(full(d, 0.75), 0.25).round(),
    "dropout1d": lambda d: F.dropout1d(full(d, 1.0, N, 1)),
    "alpha_dropout": lambda d: F.alpha_dropout(full(d, 1.0), 0.3, True).sign(),
    "attention": attended,
    "gumbel_softmax": lambda d: F.gumbel_softmax(full(d, 1.0, N, 2))[:, 0],
}


def assert_same_distribution(actual, expected):
    """Kolmogorov and Smirnov's test, which like samples fail once in a million."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = (x.cpu().flatten().double().sort().values for x in (actual, expected))
    points = torch.cat([actual, expected])
    first, second = (torch.searchsorted(x, points, right=True) for x in (actual, expected))
    assert (first - second).abs().max() / len(actual) < 2.7 * (2 / len(actual)) ** 0.5


def assert_follows_the_seed(draw):
    def two_steps():
        draws = [draw("xla"), draw("xla")]
        torch_xla.sync()
        draws += [draw("xla"), draw("xla")]
        torch_xla.sync()
        return torch.stack([x.cpu() for x in draws])

    torch.manual_seed(1)
    state, on_cpu = torch.xla.get_rng_state(), torch.get_rng_state()
    draws = two_steps()
    assert len({*map(tuple, draws.flatten(1).tolist())}) == 4
    assert torch.equal(torch.get_rng_state(), on_cpu)
    torch.manual_seed(2)
    assert not torch.equal(two_steps()[0], draws[0])
    torch.xla.set_rng_state(state)
    same(two_steps(), draws)
    torch.manual_seed(1)
    same(two_steps(), draws)
    return draws[0]


@pytest.mark.parametrize("name", DRAWS | LAYERS)
@alone
def test_an_operator_follows_the_seed_and_has_the_cpus_distribution(rank, world, name):
    draw = (DRAWS | LAYERS)[name]
    assert_same_distribution(assert_follows_the_seed(draw), draw("cpu"))


@alone
def test_a_generator_gives_the_cpus_values_and_leaves_the_devices_seed(rank, world):
    state = torch.xla.get_rng_state()
    for name, draw in DRAWS.items():
        actual, expected = (
            draw(d, generator=torch.Generator().manual_seed(3)) for d in ("xla", "cpu")
        )
        assert actual.is_xla, name
        torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4, msg=name)
    same(torch.xla.get_rng_state(), state)


@pytest.mark.parametrize("name", ["rand", "randperm", "dropout", "multinomial_one", "poisson"])
@alone
def test_a_compiled_operator_follows_the_seed_from_its_first_call(rank, world, name):
    torch._dynamo.reset()
    function = {
        "rand": lambda x: torch.rand(N, device=x.device),
        "randperm": lambda x: torch.randperm(N, device=x.device) + x,
        "dropout": lambda x: F.dropout(x, 0.5),
        "multinomial_one": lambda x: torch.multinomial(x.view(-1, 2), 1),
        "poisson": lambda x: torch.poisson(x * 2) + 1,
    }[name]
    compiled = torch.compile(function, backend="openxla")
    drawn = assert_follows_the_seed(lambda device: compiled(full(device, 1.0)))
    assert_same_distribution(drawn, function(full("cpu", 1.0)))


@alone
def test_a_compiled_draw_repeats_no_other_draw_of_its_step(rank, world):
    compiled, x = torch.compile(torch.rand_like, backend="openxla"), full("xla", 0.0, 8)
    compiled(x)
    torch_xla.sync()
    draws = [function(x) for function in (torch.rand_like, compiled) * 2]
    assert len(torch.stack(draws).cpu().unique(dim=0)) == 4


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@alone
def test_16_bits_keep_bounds_and_small_probabilities(rank, world, dtype):
    torch.manual_seed(0)
    x = full("xla", 0.0, 10**6, dtype=dtype)
    assert torch.rand_like(x).cpu().max() < 1
    assert x.bernoulli_(0.001).cpu().float().sum().item() == pytest.approx(1000, abs=150)
    assert x.bernoulli_(0.999).cpu().eq(0).sum().item() == pytest.approx(1000, abs=150)


@alone
def test_the_exponential_has_its_tails(rank, world):
    torch.manual_seed(0)
    drawn = full("xla", 0.0, 2 * 10**6).exponential_().cpu()
    assert 0 < drawn.min() < 5e-6 and 12 < drawn.max() < 20


@alone
def test_rrelu_uses_its_slopes_backward(rank, world):
    for training in (True, False):
        x = torch.linspace(-2, 1, 8).to("xla").requires_grad_()
        (y := F.rrelu(x, training=training)).sum().backward()
        torch.testing.assert_close((x.grad * x).cpu(), y.cpu())
        assert (len(x.grad.cpu().unique()) > 2) == training


@alone
def test_short_permutations(rank, world):
    for n in (0, 1, 5):
        same(torch.randperm(n, device="xla").cpu().sort().values, torch.arange(n))
    same(torch.randperm(3, out=torch.arange(3).to("xla")).cpu().sort().values, [0, 1, 2])


@alone
def test_bad_arguments_raise_as_on_the_cpu(rank, world):
    for call in [
        lambda x: x.uniform_(2, 1),
        lambda x: x.normal_(0, -1),
        lambda x: x.long().normal_(),
        lambda x: x.bernoulli_(1.5),
        lambda x: x.exponential_(0),
        lambda x: x.cauchy_(0, 0),
        lambda x: x.log_normal_(0, 0),
        lambda x: x.geometric_(1),
        lambda x: x.multinomial(3),
        lambda x: x.multinomial(0),
        lambda x: torch.randperm(300, dtype=torch.uint8, device=x.device),
    ]:
        for device in ("cpu", "xla"):
            with pytest.raises(RuntimeError):
                call(full(device, 1.0, 2))


@alone
def test_weights_that_are_no_distribution_give_an_index_out_of_range(rank, world):
    rows = torch.tensor([[0, 1], [0, 0], [-1, 2], [torch.nan, 1], [torch.inf, 1]]).to("xla")
    for count in (1, 2):
        same(rows.multinomial(count, True)[:, 0], [1, 2, 2, 2, 2])


@alone
def test_a_like_factory_takes_another_device(rank, world):
    assert torch.rand_like(full("xla", 0.0, 2), device="cpu").is_cpu
    assert torch.rand_like(full("cpu", 0.0, 2), device="xla").is_xla
