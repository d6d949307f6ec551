"""Copies between the host and the device, and copies that share a buffer on the device."""

import io
import random

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as met

from harness import compiles, on_shared_ranks, same

pytestmark = pytest.mark.quick
alone = on_shared_ranks(1, backend=None)


@pytest.mark.parametrize("shape", [(), (1,), (3,), (2, 1)])
@pytest.mark.parametrize("devices", [("cpu", "xla"), ("xla", "cpu"), ("xla", "xla")], ids="-".join)
@alone
def test_a_copy_broadcasts_its_source(rank, world, shape, devices):
    def copies(source_device, target_device):
        source = (torch.arange(torch.Size(shape).numel()).view(shape) + 2.5).to(source_device)
        whole, part = (torch.zeros(size).to(target_device) for size in [(2, 3), (4, 3)])
        part[1:3] = source
        return whole.copy_(source), whole.long().copy_(source), part

    for got, expected in zip(copies(*devices), copies("cpu", "cpu"), strict=True):
        assert (got.dtype, got.device.type) == (expected.dtype, devices[1])
        same(got, expected)


@pytest.mark.parametrize("devices", [("cpu", "xla"), ("xla", "cpu")], ids="-".join)
@alone
def test_a_source_that_does_not_fit_is_refused(rank, world, devices):
    source, target = torch.ones(4).to(devices[0]), torch.zeros(3).to(devices[1])
    with pytest.raises(RuntimeError):
        target.copy_(source)
    same(target, [0, 0, 0])


def saved(save, x):
    save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue())).cpu()


READS = {
    "cpu": lambda x: x.cpu(),
    "cast": lambda x: x.to("cpu", torch.complex64),
    "conj": lambda x: x.conj().cpu().resolve_conj(),
    "conj copy_": lambda x: torch.empty(2, dtype=x.dtype).copy_(x.conj()),
    "item": lambda x: x[1].item(),
    "tolist": lambda x: x.tolist(),
    "copy_": lambda x: torch.empty(2, dtype=x.dtype).copy_(x),
    "add_": lambda x: torch.zeros((), dtype=x.dtype).add_(x[0]),
    "fallback": lambda x: torch.fft.fft(x).cpu(),
    "torch.save": lambda x: saved(torch.save, x),
    "xm.save": lambda x: saved(lambda *args: xm.save(*args, master_only=False), x),
}


@pytest.mark.parametrize("read", READS)
@alone
def test_a_read_of_complex128_keeps_the_imaginary_part(rank, world, read):
    x = torch.tensor([1 + 2j, 1 / 3 - 4j], dtype=torch.complex128)
    torch.testing.assert_close(READS[read](x.to("xla") * 2), READS[read](x * 2), rtol=0, atol=0)


def assigned(x):
    other = torch.zeros_like(x)
    other.data = x.clone()
    return other


# Each gives a tensor that may hold the buffer of its argument.
SHARERS = [
    lambda x: torch.empty_like(x).copy_(x),
    lambda x: x.to(x.dtype, copy=True),
    lambda x: x.clone(),
    lambda x: x.detach(),
    lambda x: x.data,
    lambda x: x.view(2, 2).view(4),
    lambda x: x.expand(4).clone(),
    lambda x: torch.cat([x]),
    lambda x: x.repeat(1),
    assigned,
]


@pytest.mark.parametrize("seed", range(8))
@alone
def test_random_copies_writes_and_launches_leave_every_tensor_readable(rank, world, seed):
    def program(device):
        draw, tensors = random.Random(seed), [torch.arange(4.0).to(device)]
        for _ in range(14):
            x, action = draw.choice(tensors), draw.random()
            if action < 0.4:
                tensors.append(draw.choice(SHARERS)(x))
            elif action < 0.5:
                x.copy_(draw.choice(tensors))
            else:
                x.add_(2)
            if draw.random() < 0.6:
                torch_xla.sync()
        return tensors

    for got, expected in zip(program("xla"), program("cpu"), strict=True):
        same(got, expected)


@alone
def test_a_copy_and_its_source_outlive_a_write_to_either(rank, world):
    for written in range(2):
        source = torch.tensor([1.0, 2.0]).to("xla")
        pair = [source, torch.empty_like(source).copy_(source)]
        torch_xla.sync()
        pair[written].mul_(2)
        torch_xla.sync()
        same(pair[written], [2, 4])
        same(pair[1 - written], [1, 2])


@alone
def test_launching_some_tensors_spares_what_the_others_need(rank, world):
    weights = torch.tensor([1.0, 2.0]).to("xla")
    before = weights + 5
    weights.mul_(2)
    xm.save(weights, io.BytesIO(), master_only=False)
    same(before, [6, 7])


@alone
def test_a_training_step_still_donates_its_state_and_compiles_once(rank, world):
    """Also when the weights pass a launch unchanged, as under gradient accumulation."""
    model, x = torch.nn.Linear(5, 7).to("xla"), torch.ones(5).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step():
        model(x).square().sum().backward()
        torch_xla.sync()
        met.clear_metrics()
        optimizer.step()
        optimizer.zero_grad()
        torch_xla.sync()

    step()
    step()
    assert met.metric_data("InputOutputAliasCount")[1] == 4  # Two weights and their momenta.
    step()
    assert compiles() == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
@alone
def test_an_operator_that_falls_back_to_the_cpu_takes_a_number(rank, world, dtype):
    for x in (torch.tensor([1, 3], dtype=dtype), torch.tensor(2, dtype=dtype)):
        for call in (lambda x: x.copysign(-1), lambda x: torch.special.xlog1py(x, 0.1)):
            torch.testing.assert_close(call(x.to("xla")).cpu(), call(x))
