"""safetensors with XLA tensors, in a job that has only an xlax group."""

import pytest
import torch
from safetensors.torch import load, load_file, load_model, save, save_file, save_model
from torch import nn

from harness import executions, on_shared_ranks, shared_dir


def tied(seed, device="cpu"):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)).to(device)
    model[1].weight = model[0].weight
    return model


def equal(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0, check_device=False)


@on_shared_ranks(1)
def test_pending_tensors_and_views_are_saved_after_one_launch(rank, world):
    def tensors(base):
        base = base * 2
        return {"base": base, "row": base[1], "turned": base.t(), "half": base.bfloat16()}

    base, path = torch.arange(6.0).view(2, 3), shared_dir() / "file"
    given, before = tensors(base.to("xla")), executions()
    save_file({**given, "cpu": base}, path)
    assert executions() == before + 1
    equal(load_file(path), {**tensors(base), "cpu": base})
    equal(load(save(given)), tensors(base))
    assert all(x.is_xla for x in load_file(path, device="xla").values())


@on_shared_ranks(1)
def test_tied_tensors_are_refused_as_on_a_gpu(rank, world):
    with pytest.raises(RuntimeError, match="share memory"):
        save_file(tied(0, "xla").state_dict(), shared_dir() / "file")


@pytest.mark.parametrize(("saver", "loader"), [("xla", "xla"), ("xla", "cpu"), ("cpu", "xla")])
@on_shared_ranks(1)
def test_a_tied_model_is_saved_once_and_loads(rank, world, saver, loader):
    path, model = shared_dir() / "file", tied(1, loader)
    save_model(tied(0, saver), path)
    assert set(load_file(path)) == {"0.weight", "0.bias", "1.bias"}
    assert load_model(model, path) == (set(), [])
    equal(model.state_dict(), tied(0).state_dict())
    assert model[0].weight is model[1].weight


@on_shared_ranks(1)
def test_a_file_that_does_not_fit_the_model(rank, world):
    path, model = shared_dir() / "file", tied(1, "xla")
    save_file({"0.weight": torch.ones(2, 2), "1.weight": torch.zeros(2, 2)}, path)
    with pytest.raises(RuntimeError, match=r"ties 0.weight and 1.weight, but .* different values"):
        load_model(model, path, strict=False)
    save_file({"1.weight": torch.ones(2, 2), "other": torch.ones(1)}, path)
    with pytest.raises(RuntimeError, match="Missing key"):
        load_model(model, path)
    assert load_model(model, path, strict=False) == ({"0.bias", "1.bias"}, ["other"])
