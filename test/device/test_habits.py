"""What scripts written for CUDA do every day, against the CPU."""

import copy
import io
import pickle
import random

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as met
from torch import nn
from torch.utils.data import DataLoader

from harness import on_ranks, on_shared_ranks, same

alone, pair = on_shared_ranks(1), on_shared_ranks(2)


def near(got, expected, **tolerance):
    torch.testing.assert_close(got, expected, check_device=False, **tolerance)


def compiles():
    torch_xla.sync()
    return met.counter_value("UncachedCompile")


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return io.BytesIO(file.getvalue())


@pair
def test_inference_mode(rank, world):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Flatten()).eval()
    x = torch.randn(2, 3)
    expected = model(x).detach()
    model.to("xla")
    near(torch.inference_mode()(model)(x.to("xla")), expected)
    with torch.inference_mode():
        with torch.inference_mode():
            total = model(x.to("xla"))
        assert not model(x.to("xla")).requires_grad
        with torch.inference_mode(False):
            assert model(x.to("xla")).requires_grad
        dist.all_reduce(total[0])
    assert torch.is_grad_enabled()
    near(total + 1, expected * torch.tensor([[2], [1]]) + 1)


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("source", ["cpu", "xla"])
@pair
def test_map_location(rank, world, source, is_zip):
    def state(device):
        x = torch.arange(6.0).view(2, 3).to(device)
        others = [x.t()[1:], x.long()[0, 1], x.bfloat16(), x[:0]]
        others.append(
            x.to(torch.uint16 if is_zip else torch.int16)
        )  # A dtype with no storage class.
        return [nn.Parameter(x + 1), x, x.detach(), *others]

    file = saved(state(source), _use_new_zipfile_serialization=is_zip)
    origin = "xla:0" if source == "xla" else "cpu"
    for location, kind in [
        (None, source),
        ("xla", "xla"),
        (f"xla:{rank}", "xla"),
        (torch.device("xla", rank), "xla"),
        ({origin: f"xla:{rank}"}, "xla"),
        ({origin: "cpu"}, "cpu"),
        ("cpu", "cpu"),
        (lambda storage, _: storage, "cpu"),
    ]:
        file.seek(0)
        loaded = torch.load(file, map_location=location)
        assert {x.device.type for x in loaded} == {kind}
        assert [x.requires_grad for x in loaded] == [True] + [False] * 7
        assert type(loaded[0]) is nn.Parameter
        near(loaded, state("cpu"))
        if source == "cpu":
            loaded[1].add_(1)
            near(loaded[2], state("cpu")[2] + 1)
    with pytest.raises(ValueError, match="Expected this process's device"):
        torch.load(saved(torch.ones(1)), map_location="xla:2")


@alone
def test_map_location_keeps_the_dtypes_of_one_storage_apart(rank, world):
    small = torch.tensor([0.5, -3.0]).to(torch.float8_e4m3fn)
    views = [small, small.view(torch.uint8)]
    near([x.cpu() for x in torch.load(saved(views), map_location="xla")], views)


@pytest.mark.parametrize("workers", [0, 1])
@alone
def test_pinning(rank, world, workers):
    pinned = (x := torch.arange(4.0)).pin_memory()
    pinned += 1
    near(pinned.to("xla", non_blocking=True), x + 1)
    near(list(DataLoader(x, 2, pin_memory=True, num_workers=workers)), list(x.split(2)))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("name", ["Adam", "AdamW", "Adagrad", "SGD"])
@alone
def test_fused_optimizers(rank, world, name, scaled):
    def train(device):
        weight, counts = nn.Parameter(torch.tensor([1.0, -2.0, 3.0]).to(device)), []
        options = {"lr": 0.1, "weight_decay": 0.1, "fused": device == "xla"}
        options |= {"momentum": 0.9} if name == "SGD" else {}
        optimizer = getattr(torch.optim, name)([weight], **options)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        scaler = torch.amp.GradScaler(device, growth_interval=3, enabled=scaled)
        for step in range(9):
            factor = torch.tensor([torch.inf if scaled and step == 1 else 2.0]).to(device)
            optimizer.zero_grad()
            scaler.scale((weight.square() * factor).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()
            if step == 3:
                state = torch.load(saved(optimizer.state_dict()), map_location=device)
                assert state["param_groups"][0]["fused"] == options["fused"]
                optimizer.load_state_dict(state)
            counts.append(compiles())
        assert counts[-1] == counts[5]
        return weight, optimizer.state_dict()["state"], scaler.get_scale()

    near(got := train("xla"), train("cpu"))
    assert all(state["step"].is_cpu for state in got[1].values() if "step" in state)


DRAWS = [
    lambda x, g: torch.randn(64, device="xla", generator=g),
    lambda x, g: torch.rand(64, device="xla", generator=g),
    lambda x, g: torch.randint(99, (64,), device="xla", generator=g),
    lambda x, g: torch.randperm(64, device="xla", generator=g),
    lambda x, g: torch.bernoulli(x, generator=g),
    lambda x, g: torch.normal(x, x, generator=g),
    lambda x, g: torch.multinomial(x, 9, generator=g),
    lambda x, g: torch.poisson(x, g),
    lambda x, g: x.clone().exponential_(generator=g),
    lambda x, g: nn.init.trunc_normal_(x.clone(), generator=g),
]


@alone
def test_a_generator_on_the_device(rank, world):
    def draws(generator):
        return [draw(torch.full((64,), 0.5).to("xla"), generator).tolist() for draw in DRAWS]

    torch.manual_seed(1)
    expected = torch.rand(2, device="xla").tolist()
    torch.manual_seed(1)
    generator = torch.Generator(device="xla").manual_seed(3)
    assert isinstance(generator, torch.Generator)
    assert (generator.device, generator.initial_seed()) == (torch.device("xla:0"), 3)
    first, state = draws(generator), generator.get_state()
    twins = [pickle.loads(pickle.dumps(generator)), copy.copy(generator), generator.clone_state()]
    before, second = met.counter_value("UncachedCompile"), draws(generator)
    assert met.counter_value("UncachedCompile") == before
    assert all(a != b for a, b in zip(first, second, strict=True))
    assert torch.rand(2, device="xla").tolist() == expected
    assert draws(generator.manual_seed(3)) == first
    for twin in [*twins, torch.Generator("xla").set_state(state)]:
        assert draws(twin) == second


@pair
def test_a_local_rank_names_a_generators_device(rank, world):
    generators = (torch.Generator(device=each).manual_seed(3) for each in (rank, "xla"))
    same(*(torch.rand(3, device=each.device, generator=each) for each in generators))


def test_other_generators_are_torchs_own():
    class Own(torch.Generator):
        pass

    assert type(torch.Generator()) is type(torch.Generator("cpu")) is type(torch.default_generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert isinstance(Own(), Own)
    assert not isinstance(torch.Generator(), Own)
    assert "Generator" in str(torch.jit.script(nn.init._no_grad_uniform_).schema)


def alike(function, *inputs):
    """Results, and the gradients of the inputs, are the CPU's."""

    def evaluate(device):
        moved = [x.clone().to(device).requires_grad_(x.is_floating_point()) for x in inputs]
        torch.manual_seed(0)
        result = function(*moved)
        if result.requires_grad:
            result.sin().sum().backward()
        return result, [x.grad for x in moved]

    near(evaluate("xla"), evaluate("cpu"), equal_nan=True)


@on_ranks(1, backend=None)
def test_backward_and_inference_mode_before_the_runtime(rank, world):
    torch.ones(1, requires_grad=True).sum().backward()
    with torch.inference_mode():
        assert torch.ones(1).is_inference()
    dist.init_process_group("xlax")
    with torch.inference_mode():
        x = torch.ones(2).to("xla")
    with torch.inference_mode():
        near(x.add_(1), torch.full((2,), 2.0))
    alike(lambda x: x.square().cpu(), torch.arange(3.0))
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).to("xla"))
    model(x).sum().backward()
    near(model.module.weight.grad, x[None])


@alone
def test_slices_past_the_ends(rank, world):
    draw = random.Random(0)
    bounds = [None, *range(-6, 7)]
    slices = [slice(*draw.choices(bounds, k=2), draw.randint(1, 3)) for _ in range(40)]

    def read_and_write(x):
        parts = []
        for part in [*slices, slice(-9, -7), slice(-9, 9)]:
            (y := x.clone())[:, part] *= 2
            parts += [x[:, part], x[:, :0][:, part], y]
        return torch.cat(parts, 1)

    alike(read_and_write, torch.arange(8.0).view(2, 4))


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
@alone
def test_packed_batches(rank, world, kind):
    def run(x):
        layer = kind(3, 2, batch_first=True, bidirectional=True).to(x.device)
        packed = nn.utils.rnn.pack_padded_sequence(x, [2, 4, 1], True, enforce_sorted=False)
        padded, lengths = nn.utils.rnn.pad_packed_sequence(layer(packed)[0], True)
        assert lengths.tolist() == [2, 4, 1]
        return padded

    alike(run, torch.linspace(-1, 1, 45).view(3, 5, 3))


@alone
def test_operators_on_bool_and_on_odd_shapes(rank, world):
    names = "acos acosh asin asinh atan atanh cos cosh sin sinh tan tanh erf erfc erfinv exp expm1"
    functions = [getattr(torch, name) for name in f"{names} reciprocal rsqrt sqrt".split()]
    for x in (torch.tensor([True, False]), torch.tensor([1, 0])):
        alike(lambda x: torch.stack([function(x) for function in functions]), x)
        alike(torch.isnan, x)
    row, number, index = torch.arange(3.0), torch.tensor(5.0), torch.tensor([0, 0])
    alike(lambda x: x.repeat(2, 0), row)
    alike(lambda x: x.tile(0, 2), row)
    for x, places in [(row, index[0]), (number, index), (number, index[0]), (row[None], index[:0])]:
        alike(lambda x, places: x.gather(0, places), x, places)
        alike(lambda x, places: x.scatter(0, places, 2.0), x, places)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@alone
def test_float8_moves(rank, world, dtype):
    for x in (torch.linspace(-3, 3, 7).to(dtype), torch.tensor(1.5).to(dtype)):
        near(x.to("xla").float(), x.float())
        near(x.to("xla").cpu().float(), x.float())
        near(x.float().to("xla", dtype).cpu().float(), x.float())
        near(torch.load(saved(x), map_location="xla").cpu().float(), x.float())


@alone
def test_channels_last(rank, world):
    def run(x):
        model = nn.Sequential(nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.Flatten()).to(x.device)
        model.to(memory_format=torch.channels_last)
        torch_xla.sync()
        y = x.to(memory_format=torch.channels_last)
        return model(y) + model(x.contiguous(memory_format=torch.channels_last))

    alike(run, torch.linspace(0, 30, 96).sin().view(2, 3, 4, 4))


@pair
def test_the_default_backend_of_compile(rank, world):
    class Model(nn.Sequential):  # `Module.compile` skips the frames of torch's own layers.
        def forward(self, x):
            return self[1](self[0](x).tanh())

    torch.manual_seed(0)
    plain = Model(nn.Linear(3, 4), nn.Linear(4, 1))
    (model := copy.deepcopy(plain).xla(rank)).compile()
    parallel = nn.parallel.DistributedDataParallel(model, device_ids=[rank])
    for rows in (2, 2, 3):
        x = torch.randn(world, rows, 3)
        plain(x).square().mean().backward()
        parallel(x[rank].xla(rank, non_blocking=True)).square().mean().backward()
    near([p.grad for p in model.parameters()], [p.grad for p in plain.parameters()])
    assert met.counter_value("DynamoExtractCompiledGraph")
    made = torch.compile(lambda: torch.ones(2, device="xla") * 3, mode="reduce-overhead")()
    near(made, torch.full((2,), 3.0))


@alone
def test_a_compiled_operator_on_the_cpu_is_no_constant(rank, world):
    for x in torch.rand(2, 3) + 1:
        near(torch.compile(lambda x: (x * 2).lgamma() + 1)(x.xla()), (x * 2).lgamma() + 1)
    with pytest.raises(NotImplementedError, match="aten::lgamma runs on the CPU"):
        torch.compile(lambda x: x.lgamma() * len(x), dynamic=True)(x.xla())
    with pytest.raises(NotImplementedError, match="A random draw runs on the CPU"):
        torch.compile(lambda x: torch.poisson(x) * len(x), dynamic=True)(x.xla())


@pytest.mark.parametrize("order", [1, 2, "inf"])
@alone
def test_clipping_takes_foreach(rank, world, order):
    def clipped(x):
        weights = [nn.Parameter(x.detach() * scale) for scale in (1, 2)]
        torch.cat(weights).square().sum().backward()
        nn.utils.clip_grad_value_(weights, 7.0, foreach=True)
        norm = nn.utils.clip_grad_norm_(weights, 1.0, order, error_if_nonfinite=True, foreach=True)
        return torch.cat([norm[None], *(weight.grad for weight in weights)])

    alike(clipped, torch.tensor([-3.0, 0.25]))


@alone
def test_the_rest_of_torch_cuda(rank, world):
    from torch.xla.amp import GradScaler, autocast

    x = torch.ones(2, 2).xla()
    assert x.is_xla
    assert x.xla() is x
    with pytest.raises(ValueError, match="Expected this process's device"):
        x.xla(3)
    with autocast(), torch.xla.amp.autocast(dtype=torch.float16):
        assert (x @ x).dtype == torch.float16
    assert autocast()(torch.mm)(x, x).dtype == torch.bfloat16
    near(GradScaler(4.0).scale(x), x * 4)
    x.record_stream(torch.xla.current_stream())

    torch.manual_seed(7)
    with torch.random.fork_rng(devices=[x.device]):
        torch.xla.seed()
        seed, drawn = torch.xla.initial_seed(), torch.rand_like(x).cpu()
    assert torch.xla.initial_seed() == 7 != seed
    torch.xla.manual_seed(seed)
    near(torch.rand_like(x), drawn)

    assert f"{torch.xla.memory_allocated() / 2**20:,.1f} MiB now" in torch.xla.memory_summary()
    with torch.profiler.profile() as profile, torch.xla.nvtx.range("step {}", 1):
        assert torch.xla.nvtx.range_push("forward") == 0
        torch.xla.nvtx.mark("here")
        assert [torch.xla.nvtx.range_pop() for _ in range(2)] == [0, -1]
    assert [event.name for event in profile.events()] == ["step 1", "forward", "here"]

    torch.backends.xla.matmul.allow_tf32 = True
    torch_xla.sync()
    assert torch_xla._XLAC._xla_get_mat_mul_precision() == "high"
    torch.backends.xla.matmul.allow_tf32 = False


@on_ranks(1)
def test_a_saved_generator_goes_on_drawing(rank, world):
    generator = torch.Generator("xla").manual_seed(3)
    torch.save(generator, saved := io.BytesIO())
    assert b"torch_xla_ext" not in saved.getvalue()
    with torch.serialization.safe_globals([torch.Generator]):
        loaded = torch.load(io.BytesIO(saved.getvalue()))
    same(*(torch.rand(3, device="xla", generator=each) for each in (loaded, generator)))


@on_shared_ranks(2)
def test_ddp_takes_a_device_without_an_index(rank, world):
    device = torch.device("xla")
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 1).to(device), device_ids=[device])
    model(torch.full((2,), 2.0 * rank)).sum().backward()
    assert model.module.weight.grad.tolist() == [[1.0, 1.0]]
