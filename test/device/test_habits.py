"""What scripts written for CUDA do every day, against the CPU."""

import copy
import io
import pickle

import pytest
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.debug.metrics as met
from torch import nn
from torch.utils.data import DataLoader

from harness import on_shared_ranks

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


def test_other_generators_are_torchs_own():
    class Own(torch.Generator):
        pass

    assert type(torch.Generator()) is type(torch.Generator("cpu")) is type(torch.default_generator)
    assert isinstance(torch.default_generator, torch.Generator)
    assert isinstance(Own(), Own)
    assert not isinstance(torch.Generator(), Own)
    assert "Generator" in str(torch.jit.script(nn.init._no_grad_uniform_).schema)
