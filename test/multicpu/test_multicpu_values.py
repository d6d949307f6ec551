"""Values on PJRT_DEVICE=MULTICPU. The stock CPU device is the reference."""

import functools
import warnings

import pytest
import torch
import torch_xla

from harness import (
    run_ranks,
    to_cpu,
    to_xla,
)
from multicpu_helpers import alone

FLOAT8 = [torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
DTYPES += [torch.float16, torch.bfloat16, torch.float32, torch.float64]
DTYPES += [torch.complex64, torch.complex128]


@functools.cache
def on_stock_cpu(function):
    return alone(function, PJRT_DEVICE="CPU")


def every_dtype_and_shape():
    torch.manual_seed(0)
    results = {}
    for dtype in DTYPES:
        for shape in [(), (0,), (2, 0, 3), (3, 5)]:
            real = torch.rand(shape) * 10 - (0 if dtype == torch.uint8 else 5)
            host = (torch.complex(real, -2 * real) if dtype.is_complex else real).to(dtype)
            x = to_xla(host)
            results[f"{dtype} {shape}"] = [x, x * x, x + x, torch.stack([x, x]).transpose(0, -1)]
    results["strided"] = [torch.arange(24.0).view(2, 3, 4).permute(2, 0, 1)[::2].to("xla") + 1]
    results["special"] = [-torch.tensor([-0.0, 0.0, torch.inf, torch.nan]).to("xla")]
    torch_xla.sync()
    return {name: [to_cpu(t) for t in tensors] for name, tensors in results.items()}


def training_run():
    torch.manual_seed(0)
    nn = torch.nn
    layers = [nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.ReLU(), nn.Dropout(0.1), nn.Flatten()]
    model = nn.Sequential(*layers, nn.Linear(24, 3)).to("xla")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    inputs, labels = torch.randn(16, 2, 8).to("xla"), torch.randint(3, (16,)).to("xla")
    torch_xla.manual_seed(1)
    losses = []
    for _ in range(12):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        optimizer.step()
        torch_xla.sync()
        losses.append(loss.item())
    return torch.tensor(losses), {name: t.cpu() for name, t in model.state_dict().items()}


def random_draws():
    torch_xla.manual_seed(7)
    return [torch.randperm(9, device="xla").cpu(), torch.rand(5, device="xla").cpu()]


def test_dtypes_and_shapes_equal_the_stock_device():
    expected = on_stock_cpu(every_dtype_and_shape)
    actual = alone(every_dtype_and_shape)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert actual["special"][0].signbit().tolist()[:3] == [False, True, True]


@pytest.mark.parametrize("dtype", FLOAT8, ids=str)
def test_float8_goes_in_and_out_of_a_program(dtype):
    def double():
        x = to_xla(torch.tensor([0.5, -1.5, 4.0]).to(dtype))
        return (x.float() * 2).to(dtype).cpu().float().tolist()

    assert alone(double) == [1.0, -3.0, 8.0]


@pytest.mark.parametrize(
    "env",
    [{}, {"XLA_STABLEHLO_COMPILE": 1}, {"XLA_PARAMETER_WRAPPING_THREADSHOLD": 2}],
    ids=["default", "stablehlo", "tupled"],
)
def test_training_equals_the_stock_device(env):
    losses, state = alone(training_run, **env)
    assert losses[-1] < losses[0] / 2
    torch.testing.assert_close((losses, state), on_stock_cpu(training_run), rtol=1e-4, atol=1e-5)


def test_randperm_and_rand_equal_the_stock_device():
    permutation, uniform = alone(random_draws)
    assert sorted(permutation.tolist()) == list(range(9))
    torch.testing.assert_close([permutation, uniform], on_stock_cpu(random_draws), rtol=0, atol=0)


WITHOUT_REFERENCE = {
    "hash_tensor": "torch cannot unpickle its uint64 result",
    "nn.functional.nll_loss": "a sample crashes torch_xla on the stock device",
    "roll": "so does an empty tensor here",
}


def _opinfo_results(operators):
    """For each sample its outputs, or the error if the device refuses it."""
    from torch.utils._pytree import tree_leaves, tree_map_only

    warnings.simplefilter("ignore")
    results = {}
    for op in operators:
        for dtype in {torch.float32, torch.int64} & set(op.supported_dtypes("cpu")):
            torch.manual_seed(0)
            samples = list(op.sample_inputs("cpu", dtype))
            for index in sorted({0, len(samples) // 2, len(samples) - 1} if samples else ()):
                sample, name = samples[index], f"{op.full_name} {dtype} sample {index}"
                print(name, flush=True)  # Names the sample if the process aborts.
                torch_xla.manual_seed(0)
                try:
                    first, args, kwargs = tree_map_only(
                        torch.Tensor,
                        lambda t: t.to("xla"),
                        (sample.input, sample.args, sample.kwargs),
                    )
                    outputs = tree_leaves(op(first, *args, **kwargs))
                    # A factory's sample asks for the CPU, and that result cannot be pickled.
                    results[name] = [to_cpu(t) for t in outputs if getattr(t, "is_xla", False)]
                except Exception as error:
                    results[name] = str(error)[:300]
    return results


@pytest.mark.slow
@pytest.mark.parametrize("part", range(32))
def test_opinfo_samples_equal_the_stock_device(part):
    from torch.testing._internal.common_methods_invocations import op_db

    # The results of the `empty` family are undefined.
    operators = [op for op in op_db if "empty" not in op.name][part::32]
    operators = [op for op in operators if op.name not in WITHOUT_REFERENCE]
    expected, actual = (
        run_ranks(
            lambda *_: _opinfo_results(operators),
            1,
            backend=None,
            env={"PJRT_DEVICE": device},
            deadline=600,
        )[0]
        for device in ("CPU", "MULTICPU")
    )
    accepted = {name: outputs for name, outputs in expected.items() if isinstance(outputs, list)}
    assert len(accepted) > len(expected) / 2
    assert {name: actual[name] for name in accepted if isinstance(actual[name], str)} == {}
    torch.testing.assert_close(
        {name: actual[name] for name in accepted}, accepted, rtol=1e-4, atol=1e-4, equal_nan=True
    )
    print(f"{len(accepted)} samples of {len(operators)} operators are equal")
