"""A module keeps its Parameters when it moves to XLA and back. The oracle stays on the CPU."""

import copy
import io
import pickle
import weakref

import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrizations

from harness import needs_dtensor, on_ranks, on_shared_ranks, same

alone = on_shared_ranks(1, backend=None)


def close(actual, expected):
    torch.testing.assert_close(actual.detach().cpu(), expected.detach(), rtol=1e-4, atol=1e-5)


def tied():
    model = nn.Sequential(nn.Linear(3, 3), nn.Tanh(), nn.Sequential(nn.Linear(3, 3)))
    model[2][0].weight = model[0].weight
    return model


MODELS = {
    "tied": tied,
    "lstm": lambda: nn.LSTM(3, 2),
    "gru": lambda: nn.modules.rnn.GRU(3, 2),
    "parametrized": lambda: parametrizations.weight_norm(nn.Linear(3, 2)),
    "hooked_weight_norm": lambda: nn.utils.weight_norm(nn.Linear(3, 2)),
}


def train(model, optimizer, device):
    optimizer.zero_grad()
    output = model(torch.linspace(-1, 1, 6).view(2, 3).to(device))
    (output[0] if isinstance(output, tuple) else output).square().sum().backward()
    optimizer.step()
    torch_xla.sync()


@pytest.mark.quick
@pytest.mark.parametrize("name", MODELS)
@alone
def test_an_earlier_optimizer_trains_the_model_there_and_back(rank, world, name):
    trained = []
    for devices in (["xla", "cpu", "xla"], ["cpu"] * 3):
        torch.manual_seed(0)
        model = MODELS[name]()
        before = [weakref.ref(parameter) for parameter in model.parameters()]
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for device in devices:
            train(model.to(device), optimizer, device)
            assert {parameter.device.type for parameter in model.parameters()} == {device}
        assert [id(ref()) for ref in before] == [id(p) for p in model.parameters()]
        trained.append(model.parameters())
    for actual, expected in zip(*trained, strict=True):
        close(actual, expected)


ROUTES = {
    "to": lambda model: model.to("xla"),
    "to_with_dtype": lambda model: model.to("xla", torch.bfloat16),
    "cast_there": lambda model: model.to("xla").half().float(),
    "to_empty": lambda model: model.to_empty(device="xla"),
    "child_first": lambda model: (model[2].to("xla"), model.to("xla")),
    "in_inference_mode": torch.inference_mode()(lambda model: model.to("xla")),
}


@pytest.mark.parametrize("route", ROUTES)
@alone
def test_every_route_keeps_the_objects(rank, world, route):
    model = tied()
    model(torch.ones(3)).sum().backward()
    weight, gradient = model[0].weight, model[0].weight.grad
    ROUTES[route](model)
    assert model[0].weight is model[2][0].weight is weight and weight.grad is gradient
    assert weight.is_xla and gradient.is_xla and weight.dtype == gradient.dtype
    assert weight.is_leaf and weight.requires_grad
    model.cpu()
    assert model[0].weight is model[2][0].weight is weight and weight.grad is gradient
    assert weight.is_cpu and gradient.is_cpu


class Tagged(nn.Parameter):
    __slots__ = ("slot",)


@alone
def test_hooks_attributes_classes_and_gradients_go_along(rank, world):
    model, seen = nn.Linear(2, 1), []
    weight = model.weight = Tagged(torch.ones(1, 2))
    weight.slot, weight.note = 1, 2
    model.bias.requires_grad_(False)
    doubling = weight.register_hook(lambda gradient: gradient * 2)
    weight.register_post_accumulate_grad_hook(lambda parameter: seen.append(parameter is weight))
    for device in ("xla", "xla", "cpu"):
        model.to(device)(torch.ones(2, device=device)).backward()
    doubling.remove()
    model.to("xla")(torch.ones(2, device="xla")).backward()
    same(weight.grad, [[7, 7]])
    assert seen == [True] * 4 and not model.bias.requires_grad
    assert (type(model.weight), model.weight.slot, model.weight.note) == (Tagged, 1, 2)


@alone
def test_a_function_reaches_each_tensor_once(rank, world):
    model = nn.BatchNorm1d(1)
    model.weight.grad = torch.ones(1)
    model._apply(lambda tensor: tensor.to("xla") * 2)
    for tensor in (model.weight, model.weight.grad, model.running_var):
        same(tensor, [2])


@alone
def test_a_lazy_module_takes_its_shape_on_the_device(rank, world):
    model = nn.Sequential(nn.LazyLinear(2), nn.LazyBatchNorm1d())
    weight = model[0].weight
    model.to("xla")(torch.rand(4, 3).to("xla")).sum().backward()
    assert model[0].weight is weight and type(weight) is nn.Parameter
    assert weight.is_xla and weight.shape == weight.grad.shape == (2, 3)
    assert model[1].running_mean.is_xla


@alone
def test_a_view_a_graph_or_autocast_does_not_hold_a_parameter_back(rank, world):
    model = nn.Linear(2, 1, bias=False)
    weight, values = model.weight, model.weight.tolist()
    view, loss = weight.view(2), model(torch.ones(2, requires_grad=True))
    with torch.autocast("cpu"):
        model(torch.ones(2))
        model.to("xla")
    assert model.weight is weight and weight.is_xla and [view.tolist()] == values
    with pytest.raises(RuntimeError, match="has since moved to xla"):
        loss.backward(retain_graph=True)
    model.cpu()
    loss.backward()
    same(weight.grad, [[1, 1]])


@alone
def test_a_moved_parameter_can_be_freed(rank, world):
    model = nn.Linear(2, 1)
    loss = model(torch.ones(2))
    weight = weakref.ref(model.to("xla").weight)
    assert weight().is_xla
    del model, loss
    assert weight() is None


@alone
def test_copies_of_a_moved_model_keep_its_ties(rank, world):
    model, file = tied().to("xla"), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        assert other[0].weight is other[2][0].weight is not model[0].weight
        same(other.cpu()[0].weight, model[0].weight)
    assert model[0].weight.is_xla


@alone
def test_assigning_to_data_moves_a_parameter(rank, world):
    weight = nn.Parameter(torch.ones(2))
    weight.sum().backward()
    for device in ("xla", "cpu", "xla"):
        weight.data = weight.data.to(device)
        weight.grad.data = weight.grad.data.to(device)
        weight.sum().backward()
        assert weight.device.type == weight.grad.device.type == device
    with pytest.raises(RuntimeError, match=r"gradient's shape \[2\]"):
        weight.data = torch.empty(0)
    same(weight, [1, 1])
    same(weight.grad, [4, 4])


class Opaque(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        device = (kwargs or {}).get("device") or args[0].device
        return torch.Tensor._make_wrapper_subclass(cls, args[0].shape, device=device)


@alone
def test_a_parameter_that_cannot_be_kept_raises(rank, world):
    model = nn.Linear(1, 1)
    weight = model.weight = nn.Parameter(torch.Tensor._make_wrapper_subclass(Opaque, (1, 1)))
    with pytest.raises(TypeError, match="Cannot move a Opaque from cpu to xla"):
        model.to("xla")
    assert model.weight is weight and weight.is_cpu


@alone
def test_the_meta_device_and_torchs_flags_act_as_with_a_gpu(rank, world):
    for device in ("cpu", "xla"):
        model = tied().to(device)
        weight = model[0].weight
        assert model.to("meta")[0].weight is not weight
        weight = model[0].weight
        assert model.to_empty(device=device)[0].weight is not weight
    future = torch.__future__
    for switch, keeps in [
        (future.set_overwrite_module_params_on_conversion, False),
        (future.set_swap_module_params_on_conversion, True),
    ]:
        model = tied()
        weight = model[0].weight
        switch(True)
        try:
            assert (model.to("xla")[0].weight is weight) == keeps and model[0].weight.is_xla
        finally:
            switch(False)


@alone
def test_a_compiled_model_follows_its_parameters(rank, world):
    model = tied()
    compiled, weight = torch.compile(model, backend="eager"), model[0].weight
    expected = compiled(torch.ones(3))
    close(compiled.to("xla")(torch.ones(3).to("xla")), expected)
    assert model[0].weight is weight


@on_ranks(1, backend=None)
def test_a_moved_parameter_can_be_sharded_under_spmd(rank, world):
    xr.use_spmd()
    model, expected = tied(), tied()
    expected.load_state_dict(model.state_dict())
    weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters(), 0.1)
    xs.mark_sharding(model.to("xla")[0].weight, xs.get_1d_mesh("x"), ("x", None))
    train(model, optimizer, "xla")
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), "cpu")
    assert model.cpu()[2][0].weight is weight
    close(weight, expected[0].weight)


@on_shared_ranks(2)
def test_ddp_still_averages_after_a_visit_to_the_cpu(rank, world):
    model = DistributedDataParallel(nn.Linear(1, 1).to("xla"))
    for _ in range(3):
        model.zero_grad()
        model(torch.tensor([rank + 1.0]).to("xla")).backward()
        same(model.module.weight.grad, [[1.5]])
        model.cpu().to("xla")


@needs_dtensor
@on_shared_ranks(2)
def test_fully_shard_moves_a_model_and_its_shards_stay(rank, world):
    torch.manual_seed(0)
    model = tied()
    model.register_buffer("scale", scale := torch.ones(1))
    expected = copy.deepcopy(model)
    loss = model(torch.ones(3))  # Its graph holds the parameters.
    fully_shard(model)
    assert model.scale is scale and scale.is_xla and loss.is_cpu
    weight, optimizer = model[0].weight, torch.optim.SGD(model.parameters(), 0.1)
    assert model.to("xla")[0].weight is model[2][0].weight is weight
    train(model, optimizer, "xla")
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), "cpu")
    close(weight.full_tensor(), expected[0].weight)
    shard = weight.to_local().cpu()
    assert model.cpu()[0].weight is weight and weight.to_local().is_cpu
    assert model.to("xla")[0].weight is weight
    same(weight.to_local(), shard)
    train(model, optimizer, "xla")
    train(expected, torch.optim.SGD(expected.parameters(), 0.1), "cpu")
    close(weight.full_tensor(), expected[0].weight)
